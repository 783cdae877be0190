"""Quantizing and dequantizing: `quantized_decomposed`, and the fake quantization of training.

A dequantized tensor is always `(float(values) - zero) * scale`. The `integer_products` pass finds
that form around a matmul or a convolution, and runs them on the integers.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import BY_NAME, decomposes
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Function

Number = Tensor | float

_SMALLEST_SCALE = 6.1e-5  # that an observer chooses


def _computes(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        BY_NAME.update({f"quantized_decomposed::{name}": function for name in names})
        return function

    return register


def _scalar(x: Number) -> Number:
    """Makes a tensor of one element behave as a Python number does in arithmetic."""
    return x.reshape(()).double() if isinstance(x, Tensor) else x


def _along(x: Tensor, axis: int, like: Tensor) -> Tensor:
    return x.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim))


def _by_group(x: Tensor, size: int, like: Tensor) -> Tensor:
    """Repeats each group's scale or zero point for the elements of the group."""
    return x.reshape(like.shape[0], -1).index_select(1, torch.arange(like.shape[1]) // size)


def _dequantized(
    x: Tensor, scale: Tensor, zero: Tensor | None, dtype: torch.dtype | None
) -> Tensor:
    """Computes in float32, unless the result is wider. A float64 scale then costs half an ULP."""
    wide = torch.promote_types(dtype or torch.float32, torch.float32)
    values = x.to(wide) if zero is None else x.to(wide) - zero.to(wide)
    return (values * scale.to(wide)).to(dtype or wide)


@_computes(*(f"quantize_per_tensor{x}" for x in ("", ".tensor", ".tensor2")))
def quantize_per_tensor(
    x: Tensor, scale: Number, zero: Number, low: Number, high: Number, dtype: torch.dtype
) -> Tensor:
    steps = (x.float() * (1 / _scalar(scale))).round() + _scalar(zero)
    return steps.clamp(min=_scalar(low)).clamp(max=_scalar(high)).to(dtype)


@_computes(*(f"dequantize_per_tensor{x}" for x in ("", ".tensor", ".tensor2")))
def dequantize_per_tensor(
    x: Tensor, scale: Number, zero: Number, *_: object, out_dtype: torch.dtype | None = None
) -> Tensor:
    x = x.to(out_dtype or torch.float32)
    scale, zero = (n.reshape(()) if isinstance(n, Tensor) else n for n in (scale, zero))
    return (x - zero) * scale


@_computes("quantize_per_channel")
def quantize_per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    steps = (x.float() * (1 / _along(scale, axis, x))).round() + _along(zero, axis, x)
    return steps.clamp(low, high).to(dtype)


@_computes("dequantize_per_channel")
def dequantize_per_channel(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    axis: int,
    *_: object,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    zero = None if zero is None else _along(zero, axis, x)
    return _dequantized(x, _along(scale, axis, x), zero, out_dtype)


@_computes("quantize_per_token")
def quantize_per_token(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype
) -> Tensor:
    return (x * (1 / scale) + zero).round().clamp(low, high).to(dtype)


@_computes("dequantize_per_token")
def dequantize_per_token(
    x: Tensor, scale: Tensor, zero: Tensor, _low: int, _high: int, _from: object, to: torch.dtype
) -> Tensor:
    return _dequantized(x, scale, zero, to)


@_computes("quantize_per_channel_group")
def quantize_per_group(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, dtype: torch.dtype, size: int
) -> Tensor:
    return quantize_per_token(x, *(_by_group(n, size, x) for n in (scale, zero)), low, high, dtype)  # type: ignore[call-arg,arg-type]


@_computes("dequantize_per_channel_group")
def dequantize_per_group(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    _low: int,
    _high: int,
    _from: object,
    size: int,
    to: torch.dtype,
) -> Tensor:
    zero = None if zero is None else _by_group(zero, size, x)
    return _dequantized(x, _by_group(scale, size, x), zero, to)


@_computes("choose_qparams.tensor")
def choose_affine(x: Tensor, low: int, high: int, eps: float, _dtype: object) -> tuple[Tensor, ...]:
    least, most = x.amin().clamp(max=0), x.amax().clamp(min=0)
    scale = ((most - least) / (high - low)).float().clamp(min=eps)
    zero = (low - (least / scale).round()).clamp(low, high)
    return scale.double().reshape(1), zero.long().reshape(1)


@_computes("choose_qparams_symmetric.tensor")
def choose_symmetric(
    x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    scale = (x.abs().amax() / ((high - low) / 2)).float().clamp(min=eps)
    return scale.double().reshape(1), torch.full((1,), 128 if dtype == torch.uint8 else 0)


@_computes("choose_qparams_per_token")
def choose_per_token(x: Tensor, _dtype: object) -> tuple[Tensor, ...]:
    largest = x.abs().amax(-1, keepdim=True)
    scale = (largest.float() if x.dtype == torch.float16 else largest).clamp(min=1e-5) / 127
    return scale.double(), torch.zeros_like(scale, dtype=torch.int64)


@_computes("choose_qparams_per_token_asymmetric")
def choose_affine_per_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    return torch.ops.quantized_decomposed._choose_qparams_per_token_asymmetric_impl(x, dtype)


_computes("convert_element_type.no_fuse")(lambda x, dtype: x.to(dtype))


# The fake quantization that quantization-aware training leaves in a model.


def _fake_quantize(
    x: Tensor, scale: Tensor, zero: Tensor | int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    """Quantizes and dequantizes `x`. Also returns a mask of the elements that were in range."""
    quantized = (x * scale.reciprocal()).round() + zero
    rounded = (quantized.clamp(low, high) - zero) * scale
    return rounded.to(x.dtype), (quantized >= low) & (quantized <= high)


@decomposes(aten.fake_quantize_per_tensor_affine_cachemask)
def fake_quantize_per_tensor(
    x: Tensor, scale: float, zero: int, low: int, high: int
) -> tuple[Tensor, Tensor]:
    return _fake_quantize(x, torch.full((), scale, dtype=torch.float32), zero, low, high)


@decomposes(aten._fake_quantize_per_tensor_affine_cachemask_tensor_qparams)
def fake_quantize_if_enabled(
    x: Tensor, scale: Tensor, zero: Tensor, on: Tensor, *limits: int
) -> tuple[Tensor, Tensor]:
    rounded, inside = _fake_quantize(x, scale.reshape(()), zero.reshape(()), *limits)
    off = on.reshape(()) == 0
    return torch.where(off, x, rounded), inside | off


@decomposes(aten.fake_quantize_per_channel_affine_cachemask)
def fake_quantize_per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, *limits: int
) -> tuple[Tensor, Tensor]:
    if zero.is_floating_point():  # PyTorch rounds after adding a float zero point, not before
        raise NotImplementedError
    sizes = (-1, *[1] * (x.ndim - 1 - axis))
    return _fake_quantize(x, scale.reshape(sizes), zero.reshape(sizes), *limits)


def _observed_grid(
    least: Tensor, most: Tensor, low: int, high: int, is_symmetric: bool
) -> tuple[Tensor, Tensor]:
    """Returns the scale and the zero point that PyTorch's fused observer takes for a range."""
    is_centred = (least < 0) & (most > 0) & is_symmetric
    below, above = (high - low) // 2 + 1, (high - low) // 2
    step = torch.maximum(-least / below, most / above).double()
    least = torch.where(is_centred, (-below * step).float(), least.clamp(max=0)).double()
    most = torch.where(is_centred, (above * step).float(), most.clamp(min=0)).double()
    scale = ((most - least) / (high - low)).float()
    scale = torch.where(scale.reciprocal().isinf(), 0.1, scale)
    growth, scale = (_SMALLEST_SCALE / scale).clamp(min=1), scale.clamp(min=_SMALLEST_SCALE)
    least, most = ((x.float() * growth).double() / scale for x in (least, most))
    from_least = abs(low) + least.abs() < abs(high) + most.abs()
    zero = torch.where(from_least, low - least, high - most)
    zero = torch.where(is_centred, (low + high) / 2, zero).round().clamp(low, high)
    return scale, zero.int()


@decomposes(aten._fused_moving_avg_obs_fq_helper_functional)
def observe_and_fake_quantize(
    x: Tensor,
    observes: Tensor,
    quantizes: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    rate: float,
    low: int,
    high: int,
    axis: int,
    per_channel: bool = False,
    is_symmetric: bool = False,
) -> tuple[Tensor, ...]:
    """Returns the result, its mask, and the observer's new range, scale and zero point."""
    rows = x.movedim(axis, 0).reshape(x.shape[axis], -1) if per_channel else x.reshape(1, -1)
    if least.numel() != rows.shape[0]:  # its first call would resize the observer's buffers
        raise NotImplementedError
    observes, quantizes = (flag.reshape(()) != 0 for flag in (observes, quantizes))

    def averaged(old: Tensor, seen: Tensor) -> Tensor:
        seen = seen.reshape(old.shape).to(old.dtype)
        return torch.where(observes, torch.where(old.isinf(), seen, old + rate * (seen - old)), old)

    least, most = averaged(least, rows.amin(1)), averaged(most, rows.amax(1))
    chosen = zip(_observed_grid(least, most, low, high, is_symmetric), (scale, zero), strict=True)
    scale, zero = (torch.where(quantizes, new.reshape(old.shape), old) for new, old in chosen)
    grid = (_along(n, axis, x) if per_channel else n.reshape(()) for n in (scale, zero))
    rounded, inside = _fake_quantize(x, next(grid), next(grid), low, high)
    return torch.where(quantizes, rounded, x), inside | ~quantizes, least, most, scale, zero


@_computes("fake_quant_per_channel")
def fake_quant_per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int
) -> Tensor:
    return fake_quantize_per_channel(x, scale.float(), zero.int(), axis, low, high)[0]


@decomposes(aten._fake_quantize_learnable_per_tensor_affine)
def fake_quantize_learnt(
    x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, _gradient_factor: float = 1
) -> Tensor:
    zero = zero.reshape(()).round().clamp(low, high)
    return _fake_quantize(x, scale.reshape(()), zero, low, high)[0]


@decomposes(aten._fake_quantize_learnable_per_channel_affine)
def fake_quantize_learnt_per_channel(
    x: Tensor, scale: Tensor, zero: Tensor, axis: int, low: int, high: int, _factor: float = 1
) -> Tensor:
    zero = zero.round().clamp(low, high).int()
    return fake_quantize_per_channel(x, scale, zero, axis, low, high)[0]
