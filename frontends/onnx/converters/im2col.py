"""Col2Im, MaxUnpool and DeformConv, lowered to gathers and scatters over their windows' taps."""

import functools
from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.converters import convolution
from tessera_tvm.frontends.onnx.converters.convolution import Ints, per_axis
from tessera_tvm.frontends.onnx.registry import converts
from tessera_tvm.frontends.onnx.shape_arithmetic import simplified
from tessera_tvm.frontends.ops import indexing, linalg, patches, pooling, sampling, scatter, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import within
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_static, numel


def _taps(windows: Sequence[pooling.Window], lengths: Sequence[Dim]) -> list[Value]:
    """Returns the input positions along each spatial axis, broadcast to (*tap, *window)."""
    count, result = len(windows), []
    for i, (window, length) in enumerate(zip(windows, lengths, strict=True)):
        positions = shapes.swap_axes(window.positions(length), 0, 1)
        dims: list[Dim] = [1] * 2 * count
        dims[i], dims[count + i] = shape(positions)
        result.append(shapes.reshape(positions, dims))
    return shapes.broadcast(*result)


@converts("Col2Im")
def columns_to_image(
    x: Value,
    image: Value,
    block: Value,
    *,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    lengths, kernel = sizes.read(image), sizes.read(block)
    count, batch = len(lengths), shape(x)[0]
    strides = per_axis("strides", strides, count, 1)
    dilations = per_axis("dilations", dilations, count, 1)
    pads = per_axis("pads", pads, 2 * count, 0)
    windows = list(map(pooling.Window, kernel, strides, dilations, pads[:count], pads[count:]))
    for window, length in zip(windows, lengths, strict=True):
        padded = length + window.before + window.after
        sizes.require_at_most(window.reach, padded, "a block is too large")
    area, volume = numel(lengths), numel(kernel)
    channels = simplified(shape(x)[1] // sizes.at_least(1, volume))
    blocks = numel(map(pooling.Window.count, windows, lengths))
    x = sizes.conform(x, (batch, channels * volume, blocks), "the columns")
    if is_static(kernel):
        return patches.columns_to_image(x, windows, channels, lengths)
    taps = _taps(windows, lengths)
    inside = functools.reduce(R.logical_and, map(within, taps, [0] * count, lengths))
    # Taps in the padding are added to one spare element after the image.
    positions = P.where(inside, indexing.offsets(taps, lengths), area)
    zeros = shapes.full((batch, channels, area + 1), 0, dtype(x))
    total = scatter.scatter(zeros, positions, x, 2, "sum")
    return shapes.reshape(shapes.narrow(total, 2, 0, area), (batch, channels, *lengths))


@converts("MaxUnpool")
def max_unpool(
    x: Value,
    indices: Value,
    wanted: Value | None = None,
    *,
    kernel_shape: list[int],
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    count = rank(x) - 2
    strides, pads = per_axis("strides", strides, count, 1), per_axis("pads", pads, 2 * count, 0)
    lengths = [
        (n - 1) * strides[i] + kernel_shape[i] - sum(pads[i::count])
        for i, n in enumerate(shape(x)[2:])
    ]
    dims = sizes.read([*shape(x)[:2], *lengths] if wanted is None else wanted)
    indices = sizes.conform(indices, shape(x), "the indices")
    positions = indexing.checked(indices, numel(dims), wrap=False)
    zeros = shapes.full([numel(dims)], 0, dtype(x))
    return shapes.reshape(scatter.scatter(zeros, positions, x, 0, None), dims)


@converts("DeformConv")
def deformable_conv(
    x: Value,
    weight: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    offset_group: int = 1,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    (filters, inputs, *kernel), (batch, _, *lengths) = shape(weight), shape(x)
    x = sizes.conform(P.widen(x), (batch, inputs * group, *lengths), "the input")
    windows = convolution.sliding_windows(lengths, kernel_shape or kernel, strides, dilations, pads)
    taps = _taps(windows, lengths)
    count, volume, result = len(lengths), numel(kernel), shape(taps[0])[len(lengths) :]
    planes = (batch * offset_group, volume, numel(result))
    offsets = sizes.conform(offsets, (batch, offset_group * volume * count, *result), "the offsets")
    offsets = shapes.reshape(P.widen(offsets), (*planes[:2], count, planes[2]))
    positions = [
        P.add(shapes.select(offsets, 2, i), shapes.reshape(taps[i], planes[1:]))
        for i in range(count)
    ]
    members = sizes.quotient(inputs * group, offset_group, "the number of channels")
    columns = sampling.sample(shapes.reshape(x, (planes[0], members, *lengths)), positions)
    if mask is not None:
        mask = sizes.conform(mask, (batch, offset_group * volume, *result), "the mask")
        columns = P.mul(columns, shapes.reshape(mask, (planes[0], 1, *planes[1:])))
    grouped = (group, sizes.quotient(filters, group, "the number of filters"), inputs * volume)
    columns = shapes.reshape(columns, (batch, group, inputs * volume, planes[2]))
    y = linalg.matmul(shapes.reshape(P.widen(weight), grouped), columns)
    y = convolution.add_channel_bias(shapes.reshape(y, (batch, filters, *result)), bias)
    return P.cast(y, dtype(weight))
