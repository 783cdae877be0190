"""Turns an exception from a pass into an error that names the pass and the user's source line."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import ir

from tessera_tvm.base.errors import CompileError, Location, TesseraError
from tessera_tvm.base.user_code import raising_line
from tessera_tvm.ir.location import location

# Each entry is (fragments of TVM's or LLVM's message, what it means, what to do about it).
_KNOWN_ERRORS = (
    (
        ("Cannot decide min_value", "Cannot decide max_value"),
        "TVM cannot take the maximum or minimum of bools",
        "cast the tensor to uint8 first, or leave the operator to Tessera's sanitizers",
    ),
    (
        ("must have the same datatype", "x->dtype == y->dtype", "mismatched types"),
        "an operator was given operands of different dtypes",
        "Relax never promotes: cast one operand with R.astype",
    ),
    (
        ("Invalid operand types for FCmp", "Floating-point arithmetic operators only work"),
        "TVM treated bools as floats",
        "cast them to an integer dtype first, or leave the operator to Tessera's sanitizers",
    ),
    (
        ("Cannot infer shape", "not broadcastable", "cannot be broadcast"),
        "TVM could not work out the shape of a result",
        "give every tensor a full shape, and use one variable for sizes that are equal",
    ),
)


def internal_error(
    what: str,
    cause: BaseException,
    span: ir.Span | None = None,
    optional: str | None = None,
    code: str = "E_GRAPH_INVALID",
) -> CompileError:
    """Returns the error for a failure of `what`. `optional` names it in `disabled_passes`."""
    hint = (
        f'try disabled_passes=["{optional}"]'
        if optional
        else "tessera.bisect looks for a way around"
    )
    return _error(what, cause, location(span) if span else what, hint, code)


def user_pass_error(name: str, cause: Exception) -> TesseraError:
    """Returns the error for an exception from a user's pass, placed at the line that raised it."""
    what, line = f"the pass {name}", raising_line(cause)
    if isinstance(error := cause, TesseraError):
        error.place(line or what)
    else:
        hint = "the pass is one of your extra_passes: " + (
            "fix this line, or leave the pass out" if line else "leave it out, or move it"
        )
        error = _error(what, cause, line or what, hint, "E_GRAPH_INVALID")
        error.__cause__ = cause
    error.blame = "pass"
    return error


@contextmanager
def blame_user_pass() -> Iterator[None]:
    """Marks an error inside as caused by a user's pass, which leaves nothing to bisect."""
    try:
        yield
    except TesseraError as error:
        error.blame = "pass"
        hints = [hint for hint in error.hints if "bisect" not in hint]
        error.hints = hints or ["check the IR that the pass returns"]
        raise


def _error(
    what: str, cause: BaseException, where: Location | str, last_hint: str, code: str
) -> CompileError:
    text = str(cause)
    if isinstance(cause, KeyError) and text.startswith("\"'"):  # TVM quotes a key a second time
        text = cause.args[0]
    detail = next((line.strip() for line in text.splitlines() if line.strip()), "")
    message = f"{what} failed with {type(cause).__name__}: {detail[:400]}"
    hints = [last_hint]
    for fragments, meaning, hint in _KNOWN_ERRORS:
        if any(fragment in str(cause) for fragment in fragments):
            message, hints = f"{meaning}: {message}", [hint, *hints]
            break
    code = "E_OOM" if isinstance(cause, MemoryError) else code
    return CompileError(message, code=code, where=where, hints=hints)
