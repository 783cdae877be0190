"""The rounding that quantization-aware training leaves in a model, written in PyTorch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.table import aten


def _fake_quantize(x: Tensor, scale: Tensor, zero: Any, low: int, high: int) -> Any:
    """The rounded values, and whether each was in range."""
    levels = (x * scale.reciprocal()).round() + zero
    rounded = (levels.clamp(low, high) - zero) * scale
    return rounded.to(x.dtype), (levels >= low) & (levels <= high)


@decomposes(aten.fake_quantize_per_tensor_affine_cachemask)
def by_tensor(x: Tensor, scale: float, zero: int, low: int, high: int) -> Any:
    return _fake_quantize(x, torch.full((), scale, dtype=torch.float32), zero, low, high)


@decomposes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def by_tensor_if_enabled(x: Tensor, scale: Tensor, zero: Tensor, on: Tensor, *limits: int) -> Any:
    rounded, inside = _fake_quantize(x, scale.reshape(()), zero.reshape(()), *limits)
    off = on.reshape(()) == 0
    return torch.where(off, x, rounded), inside | off


@decomposes(aten.fake_quantize_per_channel_affine_cachemask)
def by_channel(x: Tensor, scale: Tensor, zero: Tensor, axis: int, *limits: int) -> Any:
    if zero.is_floating_point():  # PyTorch then rounds after adding it
        raise NotImplementedError
    sizes = (-1, *[1] * (x.ndim - 1 - axis))
    return _fake_quantize(x, scale.reshape(sizes), zero.reshape(sizes), *limits)
