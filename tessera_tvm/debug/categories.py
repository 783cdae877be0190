"""Sorts a failure into one of eight categories, each with advice on whether to fix or skip it."""

import re
from collections.abc import Iterator

from tessera_tvm.base.errors import TesseraError

ADVICE = {
    "environment": "Fix the installation, or the file that is missing or damaged.",
    "assertion": "Fix it: either the expectation is wrong, or the code that broke it is.",
    "unsupported_op": "Add a converter or rewrite the line. Otherwise skip, and name the operator.",
    "numerical_mismatch": "Fix it, and never skip it.",
    "device_mismatch": "Fix it: put the model and every input on the target's device.",
    "dtype_mismatch": "Fix it with a cast. If the dtype is unsupported, skip, and name the dtype.",
    "native_error": "Unless a pass or a kernel of your own is at fault, report it, with a dump.",
    "timeout": "Fix the loop that never ends, or give the model less work or more time.",
}

_BY_CODE = {
    "environment": "E_TOOLCHAIN E_OOM E_ARTIFACT_IO E_ARTIFACT_INVALID E_ARTIFACT_WRONG_MACHINE",
    "assertion": "E_ASSERTION_FAILED E_SHAPE_MISMATCH E_LAUNCH_INVALID_SHAPE E_LAUNCH_BAD_LAYOUT "
    "E_LAUNCH_INVALID_ARGUMENT",
    "device_mismatch": "E_LAUNCH_DEVICE_MISMATCH",
    "dtype_mismatch": "E_LAUNCH_INVALID_DTYPE",
    "native_error": "E_CRASH E_ILLEGAL_ADDRESS E_MISALIGNED_ACCESS E_DIVISION_BY_ZERO",
    "numerical_mismatch": "E_NAN_INF",
    "timeout": "E_TIMEOUT",
    "unsupported_op": "E_UNSUPPORTED_OP",
}

_BY_TEXT = {
    "device_mismatch": r"same device|different devices|expected device|device propagation",
    "dtype_mismatch": r"\bdtypes?\b|datatype|scalar type|bools|of one type|input type|"
    r"mismatched types|not implemented for '|is \w+\d, but|is (\w+)\[.* takes (?!\1)",
    "unsupported_op": r"data-dependent|not supported|unsupported|not a known type|cannot be traced|"
    r"TorchScript",
}

_BAD_FILE = (
    r"cannot (be )?read|missing$|no file|not exist|truncated|damaged|empty|not an? (ONNX|file|exp)"
)


def _causes(error: BaseException) -> Iterator[BaseException]:
    while error.__cause__ is not None:
        error = error.__cause__
        yield error


def categorize(error: TesseraError) -> str:
    """Picks a category by the error's code, or else its message, or else its causes."""
    for category, codes in _BY_CODE.items():
        if error.code in codes.split():
            return category
    causes = [cause for cause in _causes(error) if not isinstance(cause, TesseraError)]
    if any(isinstance(cause, ImportError | OSError | MemoryError) for cause in causes):
        return "environment"
    if error.phase == "export" and not causes and re.search(_BAD_FILE, error.message):
        return "environment"
    text = re.sub(r"'[^' ]*'", "''", error.message)  # the user's own names must not match
    for category, pattern in _BY_TEXT.items():
        if re.search(pattern, text, re.IGNORECASE):
            return category
    if error.code == "E_VERIFY_MISMATCH":
        return "numerical_mismatch"
    if any(isinstance(cause, NotImplementedError) for cause in causes):
        return "unsupported_op"
    if any(isinstance(cause, AssertionError) for cause in causes):
        return "assertion"
    if error.blame == "inputs" and not any(isinstance(cause, IndexError) for cause in causes):
        return "assertion"
    native = RuntimeError, IndexError  # the checks in PyTorch's and TVM's native code raise these
    return "native_error" if any(isinstance(cause, native) for cause in causes) else "assertion"
