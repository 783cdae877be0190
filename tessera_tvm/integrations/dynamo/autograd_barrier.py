"""Makes a backward pass fail when it reaches a compiled graph, which has no gradients."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from tessera_tvm.base import errors


def refuse(where: errors.Location, *_: object) -> NoReturn:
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
    """Links a tensor to its sources. With one tensor for each node, in-place writes stay legal."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, where: errors.Location, *sources: Tensor) -> Tensor:
        ctx.where = where
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        refuse(ctx.where)


# This skips `Function.apply`'s loop over every parameter, which only serves `torch.func`.
_apply = super(torch.autograd.Function, _Barrier).apply  # type: ignore[misc]


def block(tensors: Sequence[Tensor], sources: Sequence[Tensor], where: errors.Location) -> None:
    """Makes `tensors` require grad, as they do in eager PyTorch, and fail in a backward pass."""
    sources = sources or [torch.empty((), requires_grad=True)]
    with torch.enable_grad():
        for tensor in tensors:
            sources = [_apply(tensor, where, *sources)]
