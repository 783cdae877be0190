"""Decompositions of the fake quantization that quantization-aware training leaves in a model."""

from __future__ import annotations

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import decomposes
from tessera_tvm.frontends.torch.table import aten


def _fake_quantize(
    x: Tensor, scale: Tensor, zero: Tensor | int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    """Quantizes and dequantizes `x`. Also returns a mask of the elements that were in range."""
    quantized = (x * scale.reciprocal()).round() + zero
    rounded = (quantized.clamp(low, high) - zero) * scale
    return rounded.to(x.dtype), (quantized >= low) & (quantized <= high)


@decomposes(aten.fake_quantize_per_tensor_affine_cachemask)
def per_tensor(x: Tensor, scale: float, zero: int, low: int, high: int) -> tuple[Tensor, Tensor]:
    return _fake_quantize(x, torch.full((), scale, dtype=torch.float32), zero, low, high)


@decomposes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def per_tensor_if_enabled(
    x: Tensor, scale: Tensor, zero: Tensor, on: Tensor, *limits: int
) -> tuple[Tensor, Tensor]:
    rounded, inside = _fake_quantize(x, scale.reshape(()), zero.reshape(()), *limits)
    off = on.reshape(()) == 0
    return torch.where(off, x, rounded), inside | off


@decomposes(aten.fake_quantize_per_channel_affine_cachemask)
def per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, *limits: int
) -> tuple[Tensor, Tensor]:
    if zero.is_floating_point():  # PyTorch rounds after adding a float zero point, not before
        raise NotImplementedError
    sizes = (-1, *[1] * (x.ndim - 1 - axis))
    return _fake_quantize(x, scale.reshape(sizes), zero.reshape(sizes), *limits)
