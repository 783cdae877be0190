"""Builds errors that point at the user's current line."""

from collections.abc import Collection

from tessera_tvm.base.errors import CompileError, OptionError, TesseraError
from tessera_tvm.lang.scope import call_site


def user_error(message: str, hint: str, code: str) -> TesseraError:
    kind = OptionError if code == OptionError.default_code else CompileError
    return kind(message, code=code, where=call_site().location(), hints=hint, phase="export")


def shape_error(message: str, hint: str) -> TesseraError:
    return user_error(message, hint, "E_SHAPE_MISMATCH")


def dtype_error(message: str, hint: str) -> TesseraError:
    return user_error(message, hint, "E_DTYPE_MISMATCH")


def graph_error(message: str, hint: str) -> TesseraError:
    return user_error(message, hint, "E_GRAPH_INVALID")


def option_error(message: str, hint: str) -> TesseraError:
    return user_error(message, hint, OptionError.default_code)


def one_of(what: str, name: object, choices: Collection[str]) -> str:
    """Returns `name` if it is among `choices`, and raises otherwise."""
    if not isinstance(name, str) or name not in choices:
        raise option_error(f"there is no {what} {name!r}", f"use one of {', '.join(choices)}")
    return name
