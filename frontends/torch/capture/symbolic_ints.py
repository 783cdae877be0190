"""Makes a symbolic integer act as an int does in the user's own code, where PyTorch's does not."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn
from unittest.mock import patch

import numpy as np
import torch

from tessera_tvm.base.user_code import is_library
from tessera_tvm.frontends.torch.capture.opaque_values import WasRead, is_stand_in

_STANDS_FOR: dict[type, object] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _isinstance(value: object, kinds: Any) -> bool:
    if is_stand_in(value):
        raise WasRead(value)  # type: ignore[arg-type]
    return isinstance(value, kinds) or isinstance(_STANDS_FOR.get(type(value), value), kinds)


class _TypeOf(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1:
            return type(_STANDS_FOR.get(type(args[0]), args[0]))
        return type(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, type)


class _Type(type, metaclass=_TypeOf):
    """`type`, but for which `type(n) is int`."""


def _sum(values: Any, /, start: Any = 0) -> Any:
    return values if is_stand_in(values) else sum(values, start)


class DependsOnText(ValueError):
    """Not a Tessera error yet, since a counter may still be traced value by value."""

    def __init__(self) -> None:
        super().__init__("its results depend on the text of a number that changes between calls")


class _Digits(str):
    def _compare(self, *_: object) -> NoReturn:
        raise DependsOnText

    __eq__ = __ne__ = __hash__ = _compare


class Numbers:
    """Text shows a number's traced value, or with `misspells` another, to see if that matters."""

    def __init__(self, misspells: bool = False) -> None:
        self._misspells, self._tracer = misspells, threading.get_ident()
        self.were_spelled = self.were_lengths = False

    def _len(self, value: Any) -> Any:
        """Python's own turns the size into a number, which would fix it."""
        if is_stand_in(value):
            return value
        if isinstance(value, torch.Tensor) and value.ndim:
            self.were_lengths |= isinstance(value.shape[0], torch.SymInt)
            return value.shape[0]
        return len(value)

    def _spelling(self, original: Callable[..., str]) -> Callable[..., str]:
        def spell(number: torch.SymInt, *style: str) -> str:
            is_users = not is_library(sys._getframe(1).f_code.co_filename)
            if not (is_users and threading.get_ident() == self._tracer and number.node.has_hint()):
                return original(number, *style)
            self.were_spelled = True
            return _Digits(format(number.node.hint + 1_000_003 * self._misspells, *style))

        return spell

    @contextmanager
    def installed(self, namespaces: Sequence[dict[str, object]], keeps_len: bool) -> Iterator[None]:
        """`namespaces` are the globals of the model's code. Libraries get only `isinstance`."""
        own = {"type": _Type, "sum": _sum} | ({} if keeps_len else {"len": self._len})
        root, is_number = math.sqrt, np.isscalar

        def isscalar(x: Any) -> bool:
            return type(x) in _STANDS_FOR or is_number(x)

        def sqrt(x: Any) -> Any:
            return torch.sym_sqrt(x) if type(x) in _STANDS_FOR else root(x)

        with ExitStack() as stack:
            stack.enter_context(patch.object(math, "sqrt", sqrt))
            stack.enter_context(patch.object(np, "isscalar", isscalar))
            for name in ("__repr__", "__format__"):
                spell = self._spelling(getattr(torch.SymInt, name))
                stack.enter_context(patch.object(torch.SymInt, name, spell))
            for names in namespaces:
                extra = {} if is_library(str(names.get("__file__", ""))) else own
                for name, function in {"isinstance": _isinstance, **extra}.items():
                    if names.setdefault(name, function) is function:
                        stack.callback(names.pop, name, None)
            yield
