"""Where in the user's program an operator is applied, and what surrounds it there."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from tessera_tvm.base.errors import CompileError, Location, OptionError, TesseraError
from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.ir.hints import Hint


class Place(NamedTuple):
    file: str
    line: int
    module: str

    def location(self, node: str = "") -> Location:
        return Location(*self, node)


class Scope(NamedTuple):
    module: str = ""
    call: Any = None  # the innermost call of a module
    is_nested: bool = False  # if so, nothing runs unless it is asked for
    hint: Hint = Hint()
    stream: Any = None
    micro_batch: Any = None  # within a pipeline that has several


SCOPE: ContextVar[Scope] = ContextVar("scope", default=Scope())  # noqa: B039


@contextmanager
def scoped(**changes: Any) -> Iterator[None]:
    token = SCOPE.set(SCOPE.get()._replace(**changes))
    try:
        yield
    finally:
        SCOPE.reset(token)


def inside(name: str, **changes: Any) -> Any:
    """The scope of a part of a model."""
    outer = SCOPE.get().module
    return scoped(module=f"{outer}.{name}" if outer else name, is_nested=True, **changes)


class _UsersFiles(dict[str, bool]):
    def __missing__(self, file: str) -> bool:
        return self.setdefault(file, is_user_code(file))


_IS_USERS = _UsersFiles()


def here() -> Place:
    frame = sys._getframe(1)
    while not _IS_USERS[file := frame.f_code.co_filename] and frame.f_back:
        frame = frame.f_back
    return tuple.__new__(Place, (file, frame.f_lineno, SCOPE.get().module))  # which is faster


def mistake(message: str, hint: str, code: str = "E_SHAPE_MISMATCH") -> TesseraError:
    """An error at the user's line."""
    kind = OptionError if code == OptionError.default_code else CompileError
    return kind(message, code=code, where=here().location(), hints=hint, phase="export")


def wrong_option(message: str, hint: str) -> TesseraError:
    return mistake(message, hint, OptionError.default_code)


def choice(what: str, name: Any, choices: Any) -> Any:
    """`name`, if it is one of `choices`."""
    if not isinstance(name, str) or name not in choices:
        raise wrong_option(f"there is no {what} {name!r}", f"use one of {', '.join(choices)}")
    return name
