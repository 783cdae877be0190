"""Convolutions and transposed convolutions over one to three spatial axes, channels first."""

import math
from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.padding import pad
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.frontends.ops.shapes import reshape
from tessera_tvm.ir.builder import emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_static

Pads = Sequence[tuple[Dim, Dim]]  # (before, after) for each spatial axis

_CONVOLUTIONS = {1: R.nn.conv1d, 2: R.nn.conv2d, 3: R.nn.conv3d}


def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    *,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    groups: int = 1,
) -> Value:
    """Convolves `x` with a `weight` of shape (output channel, input channel in group, *kernel)."""
    x, weight = emit(x), emit(weight)
    if rank(x) - 2 not in _CONVOLUTIONS:
        message = f"a convolution over {rank(x) - 2} axes is not supported, only over 1 to 3"
        raise ModelImportError(message, code="E_UNSUPPORTED_OP")
    flat = [before for before, _ in pads] + [after for _, after in pads]
    if not is_static(flat) or min(flat) < 0:
        x, flat = pad(x, pads), [0] * len(flat)
    y = _CONVOLUTIONS[rank(x) - 2](x, weight, list(strides), flat, list(dilations), groups)
    return _add_bias(emit(y), bias)


def transposed_convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    *,
    strides: Sequence[int],
    pads: Pads,
    dilations: Sequence[int],
    output_padding: Sequence[int],
    groups: int = 1,
) -> Value:
    """Takes a `weight` of (input channel, output channel in group, *kernel). `pads` crop."""
    x, weight = emit(x), emit(weight)
    channels, per_group, *kernel = shape(weight)
    spatial = range(len(kernel))
    grouped = reshape(weight, (groups, channels // groups, per_group, *kernel))
    weight = R.permute_dims(grouped, [0, 2, 1, *(3 + i for i in spatial)])
    weight = reshape(weight, (groups * per_group, channels // groups, *kernel))
    crops = [(-b, extra - a) for (b, a), extra in zip(pads, output_padding, strict=True)]
    if max(dilations) == 1 < max(strides) and not any(kernel[i] % strides[i] for i in spatial):
        return _add_bias(pad(_subpixel_convolution(x, weight, strides, groups), crops), bias)
    reach = [(kernel[i] - 1) * dilations[i] for i in spatial]
    return convolution(
        _insert_zeros(x, strides),
        _flip_kernel(weight),
        bias,
        strides=[1] * len(kernel),
        pads=[(reach[i] + crops[i][0], reach[i] + crops[i][1] - strides[i] + 1) for i in spatial],
        dilations=dilations,
        groups=groups,
    )


def _subpixel_convolution(x: Value, weight: Value, strides: Sequence[int], groups: int) -> Value:
    """Computes an uncropped transposed convolution, with a channel for each offset in a stride.

    Unlike a convolution over the result of `_insert_zeros`, this multiplies no inserted zeros.
    """
    outputs, inputs, *kernel = shape(weight)
    count = len(kernel)
    taps = [size // stride for size, stride in zip(kernel, strides, strict=True)]
    split = reshape(weight, (outputs, inputs, *_interleave(taps, strides)))
    order = [0, *range(3, 2 + 2 * count, 2), 1, *range(2, 2 + 2 * count, 2)]
    phases = reshape(R.permute_dims(split, order), (outputs * math.prod(strides), inputs, *taps))
    phases = _flip_kernel(phases)
    ones, pads = [1] * count, [(size - 1, size - 1) for size in taps]
    y = convolution(x, phases, None, strides=ones, pads=pads, dilations=ones, groups=groups)
    batch, _, *sizes = shape(y)
    order = [0, 1, *_interleave(range(2 + count, 2 + 2 * count), range(2, 2 + count))]
    y = R.permute_dims(reshape(y, (batch, outputs, *strides, *sizes)), order)
    return reshape(y, (batch, outputs, *(n * s for n, s in zip(sizes, strides, strict=True))))


def _insert_zeros(x: Value, strides: Sequence[int]) -> Value:
    """Inserts `stride - 1` zeros after each element along each spatial axis."""
    if max(strides) == 1:
        return x
    batch, channels, *sizes = shape(x)
    x = reshape(x, (batch, channels, *_interleave(sizes, [1] * len(sizes))))
    x = pad(x, [(0, after) for stride in strides for after in (0, stride - 1)])
    return reshape(x, (batch, channels, *(n * s for n, s in zip(sizes, strides, strict=True))))


def _flip_kernel(weight: Value) -> Value:
    for axis in range(2, rank(weight)):
        weight = emit(R.flip(weight, axis))
    return weight


def _interleave(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _add_bias(y: Value, bias: Value | None) -> Value:
    return y if bias is None else P.add(y, along(bias, 1, rank(y)))
