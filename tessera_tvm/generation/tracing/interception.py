"""Hands each attention that a `transformers` model computes to a function of ours.

Most models call the library's attention interface. In the others, attention is recognized as it
runs: a batched matmul, a softmax, and another batched matmul.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.masking_utils import eager_mask

from tessera_tvm.base.errors import ExportError

_NAME = "tessera"
_MATMULS = {"matmul", "__matmul__", "bmm", "baddbmm"}


def unsupported_model(problem: str, hint: str = "") -> ExportError:
    usual = "it needs a Hugging Face model that mixes tokens by softmax attention alone"
    message = f"cannot generate with this model: {problem}"
    return ExportError(message, code="E_UNSUPPORTED_OP", where="the model", hints=hint or usual)


@dataclass(frozen=True)
class AttentionCall:
    """One attention of a model. The query, key and value are (token, head, feature)."""

    query: Tensor
    key: Tensor
    value: Tensor
    terms: tuple[Tensor, ...]  # what is added to the scores: masks and position biases
    scale: float | None = None  # unknown if the model does not use the interface
    softcap: float = 0.0
    sinks: Tensor | None = None


Handler = Callable[[AttentionCall], Tensor]  # gives the result as (token, head, feature)

_active: ContextVar[tuple[Handler, bool]] = ContextVar("attention handler")


def private_copy(model: PreTrainedModel, *, is_intercepted: bool) -> PreTrainedModel:
    """Copies a model's modules, configs and buffers, and shares the memory of its parameters."""
    shared: dict[int, object] = {
        id(x): torch.nn.Parameter(x.detach().cpu(), requires_grad=False) for x in model.parameters()
    }
    twin = copy.deepcopy(model, shared).cpu()
    for module in twin.modules() if is_intercepted else ():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = _NAME  # type: ignore[union-attr]
    return twin


@contextmanager
def intercepted(
    handler: Handler, *, by_pattern: bool, with_masks: bool = False, product: float = 0.0
) -> Iterator[None]:
    """Sends the attention of an intercepted `private_copy` to `handler`, in this thread.

    Args:
        by_pattern: Whether attention is recognized by its operators. The one term of a call is then
            what the softmax would get if the product of each query and key were `product`.
        with_masks: Whether the library builds its masks. If not, they hide nothing.
    """
    token = _active.set((handler, with_masks))
    try:
        with _Pattern(handler, product) if by_pattern else nullcontext():
            yield
    finally:
        _active.reset(token)


def _token_major(x: Tensor) -> Tensor:
    return x.flatten(0, -3).transpose(0, 1)


def _attend(
    _: object, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **more: Any
) -> tuple[Tensor, None]:
    if query.shape[0] != 1:
        raise unsupported_model("its attention splits a sequence into batches")
    scale = more.get("scaling")
    call = AttentionCall(
        _token_major(query),
        _token_major(key),
        _token_major(value),
        terms=tuple(x for x in (attention_mask, more.get("position_bias")) if x is not None),
        scale=query.shape[-1] ** -0.5 if scale is None else float(scale),
        softcap=float(more.get("softcap") or 0),
        sinks=more.get("s_aux"),
    )
    return _active.get()[0](call)[None], None


def _mask(q_length: int, kv_length: int, dtype: torch.dtype, **more: Any) -> Tensor | None:
    if _active.get()[1]:
        return eager_mask(q_length=q_length, kv_length=kv_length, dtype=dtype, **more)
    return torch.zeros(1, 1, q_length, kv_length, dtype=dtype)


AttentionInterface.register(_NAME, _attend)
AttentionMaskInterface.register(_NAME, _mask)


class _Pattern(TorchFunctionMode):
    """Replaces the two matmuls around a softmax, and lets the code between them run."""

    def __init__(self, handler: Handler, product: float) -> None:
        super().__init__()
        self._handler, self._product = handler, product
        self._operands: tuple[Tensor, Tensor] | None = None
        self._scores: Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, named = getattr(func, "__name__", ""), dict(kwargs or {})
        if name == "softmax" and self._operands and args:
            self._scores = args[0]
        if name not in _MATMULS:
            return func(*args, **named)
        given = [*args, *(named[x] for x in ("batch1", "batch2") if x in named)]
        *addend, left, right = given
        if right.ndim < 3 or (self._scores is None and left.shape[-1] == 1):
            return func(*args, **named)  # a linear layer, or the outer product of rotary angles
        if self._operands and self._scores is not None:
            query, key, value = map(_token_major, (*self._operands, right))
            call = AttentionCall(query, key, value, (self._scores,))
            self._operands = self._scores = None
            result = self._handler(call).transpose(0, 1)
            return result.reshape(*left.shape[:-1], right.shape[-1]).to(right.dtype)
        self._operands = left, right.mT
        factors = {x: named[x] for x in ("alpha", "beta") if x in named}
        rows = torch.full_like(left[..., :1], self._product)
        return func(*addend, rows, torch.ones_like(right[..., :1, :]), **factors)
