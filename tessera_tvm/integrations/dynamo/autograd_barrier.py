"""Compiled graphs have no backward pass, so one that reaches them must fail."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from tessera_tvm.base import errors


def refuse(where: errors.Location, *_: Any) -> NoReturn:
    raise errors.RuntimeError(
        'gradients cannot flow through torch.compile(backend="tessera"), which is for inference',
        code="E_UNSUPPORTED_OP",
        where=where,
        hints=[
            "to train the model, call it without torch.compile",
            "to train only what follows it, call it under torch.no_grad(), or detach its results",
        ],
    )


class _Barrier(torch.autograd.Function):
    """Stands between a tensor and its sources. One tensor a node keeps in-place operators legal."""

    @staticmethod
    def forward(ctx: Any, tensor: Any, where: errors.Location, *sources: Any) -> torch.Tensor:
        ctx.where = where
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        refuse(ctx.where)


# Without `Function.apply`'s loop over every parameter, which only serves `torch.func`.
_apply = super(torch.autograd.Function, _Barrier).apply  # type: ignore[misc]


def block(tensors: Sequence[Any], sources: Sequence[Any], where: errors.Location) -> None:
    """Make `tensors` require grad, as they do in eager PyTorch, and fail in a backward pass."""
    sources = sources or [torch.empty((), requires_grad=True)]
    with torch.enable_grad():
        for tensor in tensors:
            sources = [_apply(tensor, where, *sources)]
