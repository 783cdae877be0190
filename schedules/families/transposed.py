"""The transposed convolution of Graph IR, and its definition by an ordinary convolution.

It has no kernel of its own. On a CPU, a rule hands it to one of the direct convolutions.
"""

import math
from collections.abc import Sequence

from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.ir.builder import emit, rank, shape
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Value, as_expr, numel, simplify, tensor_type, type_shape
from tessera_tvm.schedules.family import Family, ShapeOf


def steps_of(call: ir.Call) -> list[tuple[int, ...]]:
    """Returns a call's strides, its dilation, and its crops before and after."""
    return [dims(call.attrs[name]) for name in ("strides", "dilation", "before", "after")]


def _result_type(call: ir.Call) -> relax.TensorType:
    (batch, _, *sizes), (outputs, _, *kernel) = (type_shape(x.ty) for x in call.args)
    axes = zip(sizes, kernel, *steps_of(call), strict=True)
    extents = [simplify((n - 1) * s + (k - 1) * d + 1 - b - a) for n, k, s, d, b, a in axes]
    return tensor_type((batch, outputs, *extents), str(call.args[0].ty.dtype))


# Takes a channels-first image, and filters of (output channel, input channel in group, *kernel).
# Its attributes are `groups` and those of `steps_of`. A negative crop `after` appends zeros.
CONV_TRANSPOSE = Operator("conv_transpose", _result_type)


def as_convolution(call: ir.Call) -> Value:
    """Computes a transposed convolution with an ordinary one, and data movement around it."""
    (x, filters), groups = call.args, int(call.attrs["groups"])
    strides, dilation, before, after = steps_of(call)
    kernel = shape(filters)[2:]
    if max(dilation) == 1 and not any(k % s for k, s in zip(kernel, strides, strict=True)):
        whole = _subpixel_convolution(x, filters, strides, groups)
        return _pad(whole, [-n for n in before], [-n for n in after])
    reach = [(k - 1) * d for k, d in zip(kernel, dilation, strict=True)]
    starts = [n - crop for n, crop in zip(reach, before, strict=True)]
    ends = [n - crop - s + 1 for n, crop, s in zip(reach, after, strides, strict=True)]
    x = _insert_zeros(x, strides)
    if min(*starts, *ends) < 0:
        x, starts, ends = _pad(x, starts, ends), [0] * len(kernel), [0] * len(kernel)
    return _convolve_flipped(x, filters, [*starts, *ends], dilation, groups)


def _subpixel_convolution(x: Value, filters: Value, strides: Sequence[int], groups: int) -> Value:
    """Computes an uncropped transposed convolution, with a channel for each offset in a stride.

    Unlike a convolution over the result of `_insert_zeros`, this multiplies no inserted zeros.
    """
    outputs, inputs, *kernel = shape(filters)
    count = len(kernel)
    taps = [size // stride for size, stride in zip(kernel, strides, strict=True)]
    split = R.reshape(filters, (outputs, inputs, *_interleave(taps, strides)))
    order = [0, *range(3, 2 + 2 * count, 2), 1, *range(2, 2 + 2 * count, 2)]
    phases = R.reshape(R.permute_dims(split, order), (outputs * math.prod(strides), inputs, *taps))
    y = _convolve_flipped(x, emit(phases), [size - 1 for size in taps] * 2, [1] * count, groups)
    batch, _, *sizes = shape(y)
    order = [0, 1, *_interleave(range(2 + count, 2 + 2 * count), range(2, 2 + count))]
    y = R.permute_dims(R.reshape(y, (batch, outputs, *strides, *sizes)), order)
    return emit(R.reshape(y, (batch, outputs, *_products(sizes, strides))))


def _insert_zeros(x: Value, strides: Sequence[int]) -> Value:
    """Inserts `stride - 1` zeros after each element along each spatial axis."""
    batch, channels, *sizes = shape(x)
    x = emit(R.reshape(x, (batch, channels, *_interleave(sizes, [1] * len(sizes)))))
    ends = _interleave([0] * len(sizes), [stride - 1 for stride in strides])
    x = _pad(x, [0] * len(ends), ends)
    return emit(R.reshape(x, (batch, channels, *_products(sizes, strides))))


def _convolve_flipped(
    x: Value, filters: Value, padding: Sequence[int], dilation: Sequence[int], groups: int
) -> Value:
    for axis in range(2, rank(x)):
        filters = R.flip(filters, axis)
    convolve = getattr(R.nn, f"conv{len(dilation)}d")
    return emit(convolve(x, filters, [1] * len(dilation), list(padding), list(dilation), groups))


def _pad(x: Value, before: Sequence[int], after: Sequence[int]) -> Value:
    """Pads the axes after the channels with zeros. A negative width crops."""
    widths = [max(n, 0) for n in _interleave(before, after)]
    x = emit(R.nn.pad(x, [0] * 4 + widths)) if any(widths) else x
    if min(*before, *after) >= 0:
        return x
    starts = [as_expr(max(-n, 0)) for n in before]
    ends = [
        as_expr(simplify(size + min(n, 0))) for size, n in zip(shape(x)[2:], after, strict=True)
    ]
    axes = list(range(2, rank(x)))
    return emit(R.strided_slice(x, axes, starts, ends, [1] * len(axes), assume_inbound=True))


def _interleave(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return [item for pair in zip(first, second, strict=True) for item in pair]


def _products(first: Sequence[Dim], second: Sequence[Dim]) -> list[Dim]:
    return [a * b for a, b in zip(first, second, strict=True)]


def _flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    (batch, _, *sizes), filters = (shape_of(x.ty) for x in call.args)
    return 2 * numel((batch, *sizes, *filters))


TRANSPOSED = Family("transposed", [CONV_TRANSPOSE.name], reference=as_convolution, flops=_flops)
