"""Reads the tables, checks and errors that the Python runtime shares with the C++ library.

They are in `include/tessera_tables.def` and `include/tessera_checks.def`. To C++, each entry is
a call of a macro. It is also a valid Python call, so this module parses the files with `ast`.
"""

import ast
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tessera_tvm.base import errors


@dataclass(frozen=True)
class ErrorTemplate:
    """An ERROR entry. Calling it fills in the placeholders and returns the exception."""

    python_class: str
    code: str
    message: str
    hint: str

    def __call__(self, where: errors.Location | str = "", **values: object) -> errors.TesseraError:
        message, hint = self.message.format(**values), self.hint.format(**values)
        return getattr(errors, self.python_class)(message, code=self.code, where=where, hints=hint)


CONSTANTS: dict[str, int] = {}
TABLES: dict[str, tuple[Any, ...]] = {}
ERRORS: dict[str, ErrorTemplate] = {}
CHECKS: dict[str, Callable[..., ErrorTemplate | None]] = {}


def _evaluate(source: str) -> Any:
    return eval(source, {"ROW": lambda *fields: fields, **CONSTANTS, **ERRORS})


def _arguments(call: ast.AST) -> list[str]:
    assert isinstance(call, ast.Call)
    return [ast.unparse(argument) for argument in call.args]


def _read(file: str) -> None:
    data = pkgutil.get_data("tessera_tvm", f"include/{file}")  # this also works in a zip archive
    for statement in ast.parse(re.sub(r"//.*", "", (data or b"").decode()), file).body:
        match statement:
            case ast.Expr(ast.Call(ast.Name("CONSTANT"), [ast.Name(name), value])):
                CONSTANTS[name] = _evaluate(ast.unparse(value))
            case ast.Expr(ast.Call(ast.Name("TABLE"), [_, ast.Name(name), *items])):
                TABLES[name] = _evaluate(ast.unparse(ast.Tuple(items)))
            case ast.Expr(ast.Call(ast.Name("ERROR"), [ast.Name(name), ast.Name(cls), *texts])):
                ERRORS[name] = ErrorTemplate(cls, *map(ast.literal_eval, texts))
            case ast.Expr(ast.Call(ast.Name("CHECK"), [ast.Name(name), facts, *rules])):
                body = "".join(f"{error} if {test} else " for test, error in map(_arguments, rules))
                CHECKS[name] = _evaluate(f"lambda {', '.join(_arguments(facts))}: {body}None")
            case _:
                raise SyntaxError(f"{file}:{statement.lineno} is not a known kind of entry")


_read("tessera_tables.def")
_read("tessera_checks.def")
