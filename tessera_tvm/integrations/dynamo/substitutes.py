"""Plain PyTorch code to trace in place of the calls that Dynamo records but export cannot take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from tessera_tvm.frontends.torch import internals


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Computes the fast path of `nn.MultiheadAttention`, whose mask hides where it is not zero."""
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (F.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    scores = q @ k.mT * (width // heads) ** -0.5
    if mask is not None:
        mask = mask[:, None, None] if mask_type == 1 else mask  # type 1 masks each sequence's keys
        scores = scores.masked_fill(mask.bool(), -torch.inf)
    weights = scores.softmax(-1)
    result = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return result, (weights.mean(1) if average else weights) if need_weights else None


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    """Computes the fast path of `nn.TransformerEncoderLayer`."""
    projections, (is_gelu, norm_first, eps), norms = rest[:4], rest[4:7], (rest[7:9], rest[9:11])
    up, down, (mask, mask_type) = rest[11:13], rest[13:15], (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed(y: Tensor) -> Tensor:
        hidden = F.linear(y, *up)
        return F.linear(F.gelu(hidden) if is_gelu else F.relu(hidden), *down)

    for block, (scale, shift) in zip((attend, feed), norms, strict=True):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), scale, shift, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), scale, shift, eps)
    return x


def _ignore(*_: object) -> None:
    """Only the forward pass is compiled, so autograd's switches and counters mean nothing."""


SUBSTITUTES: dict[object, Callable[..., object]] = {
    internals.fused_attention: _attention,
    internals.fused_encoder_layer: _encoder_layer,
    internals.get_data_attribute: lambda x: x.detach(),
    internals.set_grad_enabled: _ignore,
    internals.enter_inference_mode: _ignore,
    internals.exit_inference_mode: _ignore,
}
