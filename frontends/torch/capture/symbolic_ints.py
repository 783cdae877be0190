"""Makes a symbolic integer act like an int in the user's own code, where PyTorch's does not."""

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
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.capture.opaque_values import OpaqueValueRead, is_opaque
from tessera_tvm.frontends.torch.tensors import NUMBER_TYPES, plain_number


def _isinstance(value: object, kinds: Any) -> bool:
    if is_opaque(value):
        raise OpaqueValueRead(value)
    return isinstance(value, kinds) or isinstance(plain_number(value), kinds)


class _TypeOf(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> type:
        if len(args) == 1:
            return type(plain_number(args[0]))
        return type(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, type)


class _Type(type, metaclass=_TypeOf):
    """Replaces the builtin `type`, so that `type(n) is int` for a symbolic integer."""


def _sum(values: Any, /, start: float = 0) -> object:
    return values if is_opaque(values) else sum(values, start)


class DependsOnText(ValueError):
    """Raised if a number's digits decide a result. A counter may then be traced value by value."""

    def __init__(self) -> None:
        super().__init__("its results depend on the text of a number that changes between calls")


class _Digits(str):
    def _compare(self, *_: object) -> NoReturn:
        raise DependsOnText

    __eq__ = __ne__ = __hash__ = _compare


class SymbolicIntShims:
    """Replaces builtins and formatting during a trace.

    A symbolic number prints as its traced value. With `alters_digits` it prints as another, which
    shows whether the results depend on the text.
    """

    def __init__(self, alters_digits: bool = False) -> None:
        self._alters_digits, self._thread = alters_digits, threading.get_ident()
        self.was_formatted = self.gave_symbolic_len = False

    def _len(self, value: Any) -> object:
        """Replaces the builtin `len`, which would turn a size into an int and so fix it."""
        if is_opaque(value):
            return value
        if isinstance(value, torch.Tensor) and value.ndim:
            self.gave_symbolic_len |= isinstance(value.shape[0], torch.SymInt)
            return value.shape[0]
        return len(value)

    def _wrap_format(self, original: Callable[..., str]) -> Callable[..., str]:
        def to_text(number: torch.SymInt, *style: str) -> str:
            is_user = not is_library(sys._getframe(1).f_code.co_filename)
            value = internals.known_example(number)
            if not is_user or threading.get_ident() != self._thread or value is None:
                return original(number, *style)
            self.was_formatted = True
            return _Digits(format(value + 1_000_003 * self._alters_digits, *style))

        return to_text

    @contextmanager
    def installed(self, namespaces: Sequence[dict[str, object]], keeps_len: bool) -> Iterator[None]:
        """`namespaces` are the globals of the model's code. Libraries get only `isinstance`."""
        own = {"type": _Type, "sum": _sum} | ({} if keeps_len else {"len": self._len})
        root, is_number = math.sqrt, np.isscalar

        def isscalar(x: object) -> bool:
            return type(x) in NUMBER_TYPES or is_number(x)

        def sqrt(x: float) -> float:
            return torch.sym_sqrt(x) if type(x) in NUMBER_TYPES else root(x)

        with ExitStack() as stack:
            stack.enter_context(patch.object(math, "sqrt", sqrt))
            stack.enter_context(patch.object(np, "isscalar", isscalar))
            for name in ("__repr__", "__format__"):
                to_text = self._wrap_format(getattr(torch.SymInt, name))
                stack.enter_context(patch.object(torch.SymInt, name, to_text))
            for names in namespaces:
                extra = {} if is_library(str(names.get("__file__", ""))) else own
                for name, function in {"isinstance": _isinstance, **extra}.items():
                    if names.setdefault(name, function) is function:
                        stack.callback(names.pop, name, None)
            yield
