"""Stand-ins for Python values that compiled code cannot carry from one call to the next.

A model may keep a log that grows for ever, or draw a number that it uses only in training. That is
harmless so long as no result depends on it, and tracing with a stand-in shows whether one does.
"""

from __future__ import annotations

import io
import itertools
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from types import ModuleType
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch

from tessera_tvm.base.user_code import is_user_code

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor"
_DERIVES = "getitem setitem delitem neg abs round eq ne lt le gt ge"
_READS = "len iter reversed contains call int float index str format array matmul rmatmul"
_CONTAINER_METHODS = (
    "add append appendleft clear discard extend get insert pop popleft setdefault update"
)
_MAX_ANSWERS = 1000  # so that a `while` on a stand-in ends
DRAW = "a random number from Python or NumPy"


class WasRead(BaseException):
    """Not an `Exception`, so that the model's own `except` does not hide it."""

    def __init__(self, stand_in: Unread) -> None:
        self.path, self.what = stand_in._path, stand_in._what


def _is_called_by_user() -> bool:
    return is_user_code(sys._getframe(2).f_code.co_filename)


class Unread:
    """Can be stored, added to and calculated with, giving itself. Other uses raise `WasRead`."""

    def __init__(self, path: tuple[Hashable, ...], what: str, original: object = None) -> None:
        self._path, self._what = path, what
        self._is_container = isinstance(original, list | dict | set | deque)
        self._is_counter = isinstance(original, itertools.count)

    def _derive(self, *operands: object) -> Unread:
        if not self._is_container and any(isinstance(x, torch.Tensor) for x in operands):
            raise WasRead(self)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not _is_called_by_user():  # a library probes for a protocol
            raise AttributeError(name)
        if self._is_container and name in _CONTAINER_METHODS.split():
            return self._derive
        raise WasRead(self)

    def __next__(self) -> Unread:
        return self if self._is_counter else _read(self)

    def __bool__(self) -> bool:
        return Questions.current.get().answer(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """`isinstance` asks for this."""
        if _is_called_by_user():
            raise WasRead(self)
        return Unread


class _Uniform(Unread):
    """A number from 0 up to 1, which is never below a rate of 0."""

    def __lt__(self, rate: object) -> Any:
        return False if rate == 0 else Unread((), DRAW)._derive(rate)


def _read(stand_in: Unread, *_: object, **__: object) -> NoReturn:
    raise WasRead(stand_in)


def _derived(stand_in: Unread, *operands: object) -> Unread:
    plain = Unread((), DRAW) if type(stand_in) is _Uniform else stand_in
    return plain._derive(*operands)


for _name in (*_DERIVES.split(), *(side + x for side in ("", "r") for x in _ARITHMETIC.split())):
    setattr(Unread, f"__{_name}__", _derived)
for _name in _READS.split():
    setattr(Unread, f"__{_name}__", _read)


def is_stand_in(value: object) -> bool:
    return issubclass(type(value), Unread)


def is_consumed_by_reading(value: object) -> bool:
    """Whether a value is an iterator, whose position can be neither seen nor restored."""
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)


class Questions:
    """Answers each `if` on a stand-in: True at the places in `true_at`, and False elsewhere."""

    current: ContextVar[Questions] = ContextVar("questions")

    def __init__(self, true_at: frozenset[Hashable]) -> None:
        self._true_at, self._answers = true_at, itertools.count()
        self._tracer, self._seeded = threading.get_ident(), set[ModuleType]()
        self.asked: dict[Hashable, Unread] = {}  # by place in the code

    def answer(self, stand_in: Unread) -> bool:
        if next(self._answers) > _MAX_ANSWERS:
            raise WasRead(stand_in)
        frame = sys._getframe(2)
        self.asked[place := (frame.f_code, frame.f_lasti)] = stand_in
        return place in self._true_at

    def _replacing(self, module: ModuleType, name: str) -> Callable[..., Any]:
        original = getattr(module, name)

        def replacement(*args: Any, **kwargs: Any) -> Any:
            has_seed = any(x is not None for x in (*args, *kwargs.values()))
            if threading.get_ident() != self._tracer or not _is_called_by_user():
                pass
            elif name == "seed":
                self._seeded |= {module} if has_seed else set()
            elif not (has_seed if name == "default_rng" else module in self._seeded):
                return (_Uniform if name in ("random", "rand") else Unread)((), DRAW)
            return original(*args, **kwargs)

        return replacement

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Also give the model a stand-in for each uniform number that it draws without a seed."""
        shared = ("seed", "random", "uniform")
        with ExitStack() as stack:
            stack.callback(self.current.reset, self.current.set(self))
            for module, names in ((random, shared), (np.random, (*shared, "rand", "default_rng"))):
                for name in names:
                    stack.enter_context(patch.object(module, name, self._replacing(module, name)))
            yield
