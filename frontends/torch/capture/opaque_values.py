"""Opaque placeholders for Python values that compiled code cannot carry from call to call.

A model may keep a log that grows for ever, or draw a number that it uses only in training. That is
harmless so long as no result depends on it. Tracing with an opaque value in its place shows whether
one does.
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
from typing import NoReturn, TypeGuard
from unittest.mock import patch

import numpy as np
import torch

from tessera_tvm.base.user_code import is_user_code

_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor"
_DERIVING_METHODS = "getitem setitem delitem neg abs round eq ne lt le gt ge"
_READING_METHODS = "len iter reversed contains call int float index str format array matmul rmatmul"
_CONTAINER_METHODS = (
    "add append appendleft clear discard extend get insert pop popleft setdefault update"
)
_MAX_DECISIONS = 1000  # so that a `while` on an opaque value ends
RANDOM_DRAW = "a random number from Python or NumPy"


class OpaqueValueRead(BaseException):
    """Signals a read of an opaque value. It is no `Exception`, so a model cannot catch it."""

    def __init__(self, opaque: OpaqueValue) -> None:
        self.path, self.what = opaque._path, opaque._what


def _is_called_by_user() -> bool:
    return is_user_code(sys._getframe(2).f_code.co_filename)


class OpaqueValue:
    """A value that may be stored, appended to and calculated with, but never read."""

    def __init__(self, path: tuple[Hashable, ...], what: str, original: object = None) -> None:
        self._path, self._what = path, what
        self._is_container = isinstance(original, list | dict | set | deque)
        self._is_counter = isinstance(original, itertools.count)

    def _derive(self, *operands: object) -> OpaqueValue:
        if not self._is_container and any(isinstance(x, torch.Tensor) for x in operands):
            raise OpaqueValueRead(self)
        return self

    def __getattr__(self, name: str) -> object:
        if name.startswith("_") and not _is_called_by_user():  # a library probes for a protocol
            raise AttributeError(name)
        if self._is_container and name in _CONTAINER_METHODS.split():
            return self._derive
        raise OpaqueValueRead(self)

    def __next__(self) -> OpaqueValue:
        return self if self._is_counter else _read(self)

    def __bool__(self) -> bool:
        return OpaqueBranches.current.get().decide(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # type: ignore[override]
        """Makes the model's `isinstance` count as a read."""
        if _is_called_by_user():
            raise OpaqueValueRead(self)
        return OpaqueValue


class _Uniform(OpaqueValue):
    """An opaque random number in [0, 1), which is known never to be below a rate of 0."""

    def __lt__(self, rate: object) -> bool | OpaqueValue:
        return False if rate == 0 else OpaqueValue((), RANDOM_DRAW)._derive(rate)


def _read(opaque: OpaqueValue, *_: object, **__: object) -> NoReturn:
    raise OpaqueValueRead(opaque)


def _derived(opaque: OpaqueValue, *operands: object) -> OpaqueValue:
    plain = OpaqueValue((), RANDOM_DRAW) if type(opaque) is _Uniform else opaque
    return plain._derive(*operands)


for _name in (
    *_DERIVING_METHODS.split(),
    *(side + x for side in ("", "r") for x in _ARITHMETIC.split()),
):
    setattr(OpaqueValue, f"__{_name}__", _derived)
for _name in _READING_METHODS.split():
    setattr(OpaqueValue, f"__{_name}__", _read)


def is_opaque(value: object) -> TypeGuard[OpaqueValue]:
    return issubclass(type(value), OpaqueValue)


def is_consumed_by_reading(value: object) -> bool:
    """Whether a value is an iterator, whose position can be neither seen nor restored."""
    return hasattr(type(value), "__next__") and not isinstance(value, io.IOBase)


class OpaqueBranches:
    """Decides each `if` on an opaque value: True at the places in `true_at`, False elsewhere."""

    current: ContextVar[OpaqueBranches] = ContextVar("opaque_branches")

    def __init__(self, true_at: frozenset[Hashable]) -> None:
        self._true_at, self._decisions = true_at, itertools.count()
        self._thread, self._seeded = threading.get_ident(), set[ModuleType]()
        self.asked: dict[Hashable, OpaqueValue] = {}  # by place in the code

    def decide(self, opaque: OpaqueValue) -> bool:
        if next(self._decisions) > _MAX_DECISIONS:
            raise OpaqueValueRead(opaque)
        frame = sys._getframe(2)
        self.asked[place := (frame.f_code, frame.f_lasti)] = opaque
        return place in self._true_at

    def _wrap_random(self, module: ModuleType, name: str) -> Callable[..., object]:
        original = getattr(module, name)

        def replacement(*args: object, **kwargs: object) -> object:
            has_seed = any(x is not None for x in (*args, *kwargs.values()))
            if threading.get_ident() != self._thread or not _is_called_by_user():
                pass
            elif name == "seed":
                self._seeded |= {module} if has_seed else set()
            elif not (has_seed if name == "default_rng" else module in self._seeded):
                return (_Uniform if name in ("random", "rand") else OpaqueValue)((), RANDOM_DRAW)
            return original(*args, **kwargs)

        return replacement

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Also makes each uniform number that the model draws without a seed an opaque value."""
        shared = ("seed", "random", "uniform")
        with ExitStack() as stack:
            stack.callback(self.current.reset, self.current.set(self))
            for module, names in ((random, shared), (np.random, (*shared, "rand", "default_rng"))):
                for name in names:
                    stack.enter_context(patch.object(module, name, self._wrap_random(module, name)))
            yield
