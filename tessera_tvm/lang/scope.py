"""Tracks where the user's program applies an operator, and the settings in force there."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache
from typing import NamedTuple

from tessera_tvm.base.errors import Location
from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.ir.hints import Hint


class CallSite(NamedTuple):
    file: str
    line: int
    module: str  # the dotted path of the enclosing modules and layers

    def location(self, node: str = "") -> Location:
        return Location(*self, node)


class Scope(NamedTuple):
    module: str = ""
    is_deferred: bool = False  # if so, nothing is computed until a value is read
    hint: Hint = Hint()


SCOPE: ContextVar[Scope] = ContextVar("scope", default=Scope())  # noqa: B039


@contextmanager
def deferred() -> Iterator[None]:
    """Only records the operators in a block or a function, so that they compile together."""
    with scoped(SCOPE, SCOPE.get()._replace(is_deferred=True)):
        yield


def named_scope(name: str) -> AbstractContextManager[Scope]:
    """Returns a deferred context that appends `name` to the module path of its operators."""
    outer = SCOPE.get()
    path = f"{outer.module}.{name}" if outer.module else name
    return scoped(SCOPE, Scope(path, True, outer.hint))


_is_user_file = cache(is_user_code)


def call_site() -> CallSite:
    """Returns the innermost line of the user's code on the stack."""
    frame = sys._getframe(1)
    while not _is_user_file(file := frame.f_code.co_filename) and frame.f_back:
        frame = frame.f_back
    # Every operator calls this, and tuple.__new__ is faster than the generated constructor.
    return tuple.__new__(CallSite, (file, frame.f_lineno, SCOPE.get().module))
