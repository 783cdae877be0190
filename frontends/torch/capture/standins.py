"""Stand-ins for Python values that compiled code cannot carry from one call to the next.

A model may keep a log that grows for ever, or draw a number that it uses only in training. That is
harmless so long as nothing reads it, and tracing with a stand-in proves whether anything does.
"""

from __future__ import annotations

import io
import random
import sys
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn, Self
from unittest.mock import patch

import numpy as np

from tessera_tvm.frontends.torch.locations import is_users

_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow and or xor"
_READS = (
    "bool len iter reversed next contains getitem delitem call int float index round neg abs "
    "str format eq ne lt le gt ge array"
)
_DRAWS = {random: ("random", "uniform"), np.random: ("random", "rand", "uniform")}


class WasRead(BaseException):
    """Not an `Exception`, so that the model's own `except` does not hide it."""

    def __init__(self, stand_in: Unread) -> None:
        self.path, self.what = stand_in._path, stand_in._what


def _is_called_by_user() -> bool:
    return is_users(sys._getframe(2).f_code.co_filename, 0)


class Unread:
    """Can be stored and added to. Any other use raises `WasRead`."""

    def __init__(self, path: tuple[Hashable, ...], what: str) -> None:
        self._path, self._what = path, what

    def _ignore(self, *_: object) -> None:
        pass

    append = appendleft = extend = add = update = clear = __setitem__ = _ignore

    def __iadd__(self, _: object) -> Self:
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") and not _is_called_by_user():  # a library probes for a protocol
            raise AttributeError(name)
        raise WasRead(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """`isinstance` asks for this."""
        if _is_called_by_user():
            raise WasRead(self)
        return Unread


def _read(stand_in: Unread, *_: object, **__: object) -> NoReturn:
    raise WasRead(stand_in)


for _name in (*_READS.split(), *(side + x for side in ("", "r") for x in _ARITHMETIC.split())):
    setattr(Unread, f"__{_name}__", _read)


def is_consumed_by_reading(value: object) -> bool:
    """Whether a value is an iterator, whose position can be neither seen nor restored."""
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)


@contextmanager
def unread_draws() -> Iterator[None]:
    """Give this thread's model a stand-in for each uniform number that it draws in Python."""
    tracer = threading.get_ident()

    def replace(draw: Callable[..., Any]) -> Callable[..., Any]:
        def stand_in(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == tracer and _is_called_by_user():
                return Unread((), "a random number from Python or NumPy")
            return draw(*args, **kwargs)

        return stand_in

    with ExitStack() as stack:
        for module, names in _DRAWS.items():
            for name in names:
                stack.enter_context(patch.object(module, name, replace(getattr(module, name))))
        yield
