"""Makes a symbolic integer act as an int does in the user's own code, where PyTorch's does not."""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch

from tessera_tvm.frontends.torch.locations import is_library

_STANDS_FOR: dict[type, object] = {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}


def _isinstance(value: object, kinds: Any) -> bool:
    return isinstance(value, kinds) or isinstance(_STANDS_FOR.get(type(value), value), kinds)


def _len(value: Any) -> Any:
    """Python's own turns the size into a number, which would fix it."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


class Numbers:
    """Text shows a number's traced value, or with `misspells` another, to see if that matters."""

    def __init__(self, misspells: bool = False) -> None:
        self._misspells, self._tracer = misspells, threading.get_ident()
        self.were_spelled = False

    def _spelling(self, original: Callable[..., str]) -> Callable[..., str]:
        def spell(number: torch.SymInt, *style: str) -> str:
            is_users = not is_library(sys._getframe(1).f_code.co_filename)
            if not (is_users and threading.get_ident() == self._tracer and number.node.has_hint()):
                return original(number, *style)
            self.were_spelled = True
            return format(number.node.hint + 1_000_003 * self._misspells, *style)

        return spell

    @contextmanager
    def installed(self, namespaces: Sequence[dict[str, object]]) -> Iterator[None]:
        """`namespaces` are the globals of the user's code."""
        root = math.sqrt

        def sqrt(x: Any) -> Any:
            return torch.sym_sqrt(x) if type(x) in _STANDS_FOR else root(x)

        with ExitStack() as stack:
            stack.enter_context(patch.object(math, "sqrt", sqrt))
            for name in ("__repr__", "__format__"):
                spell = self._spelling(getattr(torch.SymInt, name))
                stack.enter_context(patch.object(torch.SymInt, name, spell))
            for names in namespaces:
                for name, function in {"isinstance": _isinstance, "len": _len}.items():
                    if names.setdefault(name, function) is function:
                        stack.callback(names.pop, name, None)
            yield
