"""Intercepts the tensor methods that export does not record, although results depend on them."""

import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx.aliases import LAYOUT_READS, NO_COPY
from tessera_tvm.frontends.torch.internals import FakeTensor, pytree
from tessera_tvm.frontends.torch.tracing import least_squares

_SET_DATA = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_GET_DATA = torch.Tensor.data.__get__  # type: ignore[attr-defined]
_WRITES = re.compile(r"(?!requires_grad)[a-z]\w*_|__(setitem|iadd|isub|imul|idiv|itruediv)__")
_LAYOUT_METHODS = tuple(
    getattr(torch.Tensor, x) for x in ("is_contiguous", "stride", "storage_offset", "dim_order")
)


class TensorMethodMode(TorchFunctionMode):
    """Records reads of layouts and writes to real tensors, and follows assignments to `.data`.

    With `flips_layout`, `is_contiguous` gives the wrong answer, and `contiguous` always copies.
    """

    def __init__(self, flips_layout: bool = False) -> None:
        super().__init__()
        self._flips_layout = flips_layout
        self._rebound: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self.written: list[torch.Tensor] = []  # real tensors; the trace may fail because of them
        self._requires_grad: list[tuple[torch.Tensor, bool]] = []

    @property
    def has_rebound(self) -> bool:
        return bool(self._rebound)

    def rebind(self, old: torch.Tensor, new: torch.Tensor) -> None:
        self._rebound[id(old)] = old, new

    def current(self, value: object) -> Any:
        """Returns the tensor that was last assigned to a value's `.data`, or else the value."""
        while id(value) in self._rebound:
            value = self._rebound[id(value)][1]
        return value

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        for tensor, before in reversed(self._requires_grad):
            tensor.requires_grad = before

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():  # the body of a torch.cond
            return function(*args, **kwargs)
        if function == _SET_DATA:
            self.rebind(self.current(args[0]), self.current(args[1]).detach())
            return None
        if self._rebound:
            args, kwargs = pytree.tree_map(self.current, (args, kwargs))
        if not args or not isinstance(tensor := args[0], torch.Tensor):
            return function(*args, **kwargs)
        if function == _GET_DATA:  # export would lose track of its result
            return tensor.detach()
        if function is torch.linalg.lstsq:
            return torch.return_types.linalg_lstsq(least_squares.lstsq(*args, **kwargs))  # type: ignore[attr-defined,arg-type]
        if type(tensor) is not FakeTensor:
            self.written += [tensor] if _WRITES.fullmatch(getattr(function, "__name__", "")) else []
            self._requires_grad += [(tensor, tensor.requires_grad)] * _sets_requires_grad(function)
        elif function is torch.Tensor.contiguous or _sets_layout(function, kwargs):
            if (result := function(*args, **kwargs)) is tensor:
                _note_layout_read(tensor, NO_COPY)
                return tensor.clone() if self._flips_layout else tensor
            return result
        elif function in _LAYOUT_METHODS and _is_called_by_user():
            _note_layout_read(tensor, function.__name__)
            if self._flips_layout and function is torch.Tensor.is_contiguous:
                return not function(*args, **kwargs)
        return function(*args, **kwargs)


def _sets_layout(function: Callable[..., object], kwargs: Mapping[str, object]) -> bool:
    return function is torch.Tensor.to and "memory_format" in kwargs


def _is_called_by_user() -> bool:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_name in ("handle_torch_function", "dim_order"):
        frame = frame.f_back
    return is_user_code(frame.f_code.co_filename)


def _sets_requires_grad(function: Callable[..., object]) -> bool:
    setter = torch.Tensor.requires_grad.__set__  # type: ignore[attr-defined]
    return function in (torch.Tensor.requires_grad_, setter)


def _note_layout_read(tensor: torch.Tensor, method: str) -> None:
    if node := internals.recorded_node(tensor):
        node.meta.setdefault(LAYOUT_READS, set()).add(method)
