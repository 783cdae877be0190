"""Checks the words of edited Graph IR, so that an error names the line and the word at fault."""

import ast
import inspect
import itertools
import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from tvm import ir, relax

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.ir.edited_text import EditedText, did_you_mean
from tessera_tvm.ir.printer import type_text
from tessera_tvm.ir.types import DTYPES, Value

_SYNTAX_HINT = "write one operator to a line, such as `y = nn.relu(x)`, and end with a return"
_OPERATOR_DUMP = r'ir\.Op\(.*? name="(?:relax\.)?([\w.]+)".*?support_level=\d+.*?\)'


class Mistake(ValueError):
    """A mistake in one expression, which may be on a later line than its statement."""

    def __init__(self, message: str, node: ast.expr | ast.keyword, *hints: str) -> None:
        super().__init__(message)
        self.line, self.hints = node.lineno, hints


def placed(error: Exception, edited: EditedText, statement: ast.stmt) -> TesseraError:
    """Converts any error to one that points at the user's line."""
    if isinstance(error, TesseraError):
        error.place(edited.at(statement.lineno))
        return error
    line, hints = (
        (error.line, error.hints) if isinstance(error, Mistake) else (statement.lineno, ())
    )
    return edited.error(_last_line(error), line, *(hints or [_SYNTAX_HINT]))


def _last_line(error: Exception) -> str:
    lines = re.sub(_OPERATOR_DUMP, r"\1", str(error)).strip().splitlines()
    return lines[-1][:400] if lines else type(error).__name__


def parse_main(edited: EditedText, original: str) -> ast.FunctionDef:
    """Returns `main`, after checking that nothing but its body differs from the `original`."""
    try:
        statements = ast.parse(edited.text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        line = getattr(error, "lineno", None) or edited.text.split("\0")[0].count("\n") + 1
        rest = (getattr(error, "text", "") or "")[max(getattr(error, "offset", 0) or 0, 1) - 1 :]
        word = "".join(f" at `{x}`" for x in re.findall(r"[\w.]+|\S", rest)[:1])
        message = f"the text does not parse{word}: {getattr(error, 'msg', error)}"
        raise edited.error(message, line, _SYNTAX_HINT) from None
    if not statements or not isinstance(main := statements[0], ast.FunctionDef):
        line = statements[0].lineno if statements else 1
        hint = "edit the listing's text. TVMScript goes in as a module, which tvm.script parses"
        raise edited.error("the text must start with `def main(`", line, hint)
    before = ast.parse(original).body
    assert isinstance(before[0], ast.FunctionDef)
    if main.name != "main" or main.decorator_list or main.returns:
        message = f"the first function must be a plain `def main(...):`, and is {main.name}"
        raise edited.error(message, main.lineno, "keep that line as it was")
    if ast.dump(main.args) != ast.dump(before[0].args):
        line, words = _first_difference(main.args.args, before[0].args.args, main.lineno)
        hint = "keep them as they are, and convert inside the function"
        raise edited.error(f"the parameters of main cannot change{words}", line, hint)
    if list(map(ast.dump, statements[1:])) != list(map(ast.dump, before[1:])):
        line, words = _first_difference(statements[1:], before[1:], main.end_lineno or 1)
        hint = "keep the functions after main as they are, or transform the listing's module"
        raise edited.error(f"only the body of main can be edited{words}", line, hint)
    return main


def _first_difference(new: Sequence[ast.AST], old: Sequence[ast.AST], line: int) -> tuple[int, str]:
    """Returns the line of the smallest part that differs, and a clause that quotes it."""
    for a, b in itertools.zip_longest(new, old):
        if a is None:
            return line, f", but `{_quoted(b)}` is missing"
        line = getattr(a, "lineno", line)
        if b is None:
            return line, f", but `{_quoted(a)}` is new"
        if ast.dump(a) != ast.dump(b):
            parts = [list(ast.iter_child_nodes(x)) for x in (a, b)]
            if type(a) is type(b) and (inner := _first_difference(parts[0], parts[1], line))[1]:
                return inner
            return line, f", but the text has `{_quoted(a)}` in place of `{_quoted(b)}`"
    return line, ""


def _quoted(node: ast.AST) -> str:
    return (ast.unparse(node) or type(node).__name__).split("\n")[0][:80]


def relax_operator(call: ast.Call, own: Iterable[str]) -> Callable[..., Value]:
    """Returns the function of `tvm.relax.op` that builds a call. `own` names Tessera's."""
    name, registered = ast.unparse(call.func), set(map(str, ir.Op.list_op_names()))
    if f"relax.{name}" in registered and (build := _builder_of(name)):
        return build
    if name in registered or f"relax.{name}" in registered:
        message = f"there is no operator {name} for these operands and attributes"
        raise Mistake(message, call, f"a call of {name} can be kept or moved, but not changed")
    names = (x.removeprefix("relax.") for x in registered if x.startswith("relax."))
    known = [*filter(_builder_of, names), *own, *DTYPES]
    same = [f"did you mean {x}?" for x in known if x.split(".")[-1] == name.split(".")[-1]]
    hints = same[:1] or did_you_mean(name, known)
    raise Mistake(f"there is no operator {name}", call, *hints, "use those of tvm.relax.op")


def _builder_of(name: str) -> Callable[..., Value] | None:
    if name.startswith(("call_", "vm.", "builtin.")):
        return None
    found: object = reduce(lambda x, part: getattr(x, part, None), name.split("."), relax.op)
    return found if callable(found) else None


def check_keywords(call: ast.Call, build: Callable[..., Value]) -> None:
    """Refuses an attribute that an operator does not have, and a misspelt dtype."""
    name, parameters = ast.unparse(call.func), inspect.signature(build).parameters
    takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
    for keyword in call.keywords:
        if not takes_any and keyword.arg not in (*parameters, "assume_inbound"):
            hints = *did_you_mean(str(keyword.arg), parameters), f"it takes {', '.join(parameters)}"
            raise Mistake(f"{name} has no attribute {keyword.arg}", keyword, *hints)
    named = ((str(x.arg), x.value) for x in call.keywords)
    for key, node in (*zip(parameters, call.args, strict=False), *named):
        dtype = node.value if isinstance(node, ast.Constant) and key.endswith("dtype") else None
        if isinstance(dtype, str) and dtype not in (*DTYPES, "", "void"):
            hints = *did_you_mean(dtype, DTYPES), f"use one of {', '.join(sorted(DTYPES))}"
            raise Mistake(f"there is no dtype {dtype}", node, *hints)


def rejected_call(call: ast.Call, args: Sequence[object], error: Exception) -> Mistake:
    """Describes a call that TVM rejected, with its operands under the user's names."""
    types = ((node, getattr(x, "ty", None)) for node, x in zip(call.args, args, strict=True))
    tensors = [(node, ty) for node, ty in types if isinstance(ty, relax.TensorType)]
    hints = [f"{_quoted(node)} is {type_text(ty)}" for node, ty in tensors]
    return Mistake(
        f"{ast.unparse(call.func)} cannot be called so: {_last_line(error)}", call, *hints
    )


def check_annotation(line: ast.stmt, original: ast.AnnAssign | None, ty: ir.Type) -> None:
    """Refuses a line in which only the type was edited, since types follow from the operators."""
    if not isinstance(line, ast.AnnAssign) or original is None:
        return
    assert line.value is not None and original.value is not None
    written, inferred = ast.unparse(line.annotation), type_text(ty)
    is_edited = written not in (ast.unparse(original.annotation), ast.unparse(ast.parse(inferred)))
    if is_edited and ast.dump(line.value) == ast.dump(original.value):
        message = f"{ast.unparse(line.target)} is {inferred}, and not {written}"
        hint = "an annotation changes nothing: use astype or reshape, or leave it out"
        raise Mistake(message, line.annotation, hint)
