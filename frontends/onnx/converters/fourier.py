"""DFT and STFT, which are computed in float64, and the mel filter bank."""

from collections.abc import Callable

import onnx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import simplified
from tessera_tvm.frontends.ops import indexing, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.fourier import Parts, transform
from tessera_tvm.frontends.ops.positions import within, wrap_negative
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import dtype, emit, rank, shape, size_tensor
from tessera_tvm.ir.types import Value


def _map_parts(x: Parts, function: Callable[..., Value], *arguments: object) -> Parts:
    return function(x[0], *arguments), function(x[1], *arguments)


def _parts(x: Value) -> Parts:
    x = P.cast(x, "float64")
    if not isinstance(count := shape(x)[-1], int):
        raise Unsupported("when it is known only at run time whether the signal is complex")
    if count not in (1, 2):
        raise sizes.mismatch(f"the last axis of a signal has size {count}, and needs 1 or 2")
    real = shapes.select(x, -1, 0)
    return real, shapes.select(x, -1, 1) if count == 2 else shapes.full(shape(real), 0, "float64")


@converts("DFT")
def fourier(
    x: Value,
    length: Value | None = None,
    given: Value | None = None,
    *,
    axis: int | None = None,
    inverse: int = 0,
    onesided: int = 0,
    node: Node,
) -> Value:
    axis = (1 if node.opset < 20 else -2) if axis is None else axis
    given = P.cast(axis, "int64") if given is None else sizes.scalar(given, "the axis")
    own = shape(x)[:-1]
    given = wrap_negative(given, rank(x))
    named = sizes.static(given)
    if named:
        dims = shapes.around(own, sizes.axis_index(named[0], len(own)))
    else:
        dims = tuple(sizes.around_axis(own, given))
    parts = _map_parts(_parts(shapes.reshape(x, (*dims, shape(x)[-1]))), shapes.swap_axes, 1, 2)
    to_real = inverse and onesided
    natural = 2 * (dims[1] - 1) if to_real else dims[1]
    (size,) = sizes.read([natural] if length is None else sizes.scalar(length, "the length"))
    if to_real:  # the missing half mirrors the given one, so each inner bin counts twice
        bins = shapes.iota(dims[1])
        present = P.cast(P.le(P.mul(bins, 2), size), "float64")
        weights = P.add(present, within(P.mul(bins, 2), 1, size))
        parts = _map_parts(parts, P.mul, weights)
    parts = transform(*_map_parts(parts, padding.pad, [(0, size - dims[1])]), 1 if inverse else -1)
    parts = _map_parts(parts, P.div, size) if inverse else parts
    y = shapes.stack(parts[:1] if to_real else parts, 3)
    y = shapes.narrow(y, 2, 0, size // 2 + 1) if onesided and not inverse else y
    y = shapes.swap_axes(y, 1, 2)
    if named:
        result = list(shapes.replaced(own, named[0], shape(y)[1]))
    else:
        is_axis = P.eq(shapes.iota(len(own)), given)
        result = sizes.read(P.where(is_axis, shape(y)[1], size_tensor(own)))
    return P.cast(shapes.reshape(y, (*result, shape(y)[-1])), dtype(x))


@converts("STFT")
def short_time_fourier(
    x: Value,
    step: Value,
    window: Value | None = None,
    length: Value | None = None,
    *,
    onesided: int = 1,
) -> Value:
    x = shapes.unsqueeze(x, 2) if rank(x) == 2 else x
    total, (hop,) = shape(x)[1], sizes.read(sizes.scalar(step, "the step"))
    (size,) = shape(window) if window is not None else [total]
    if length is not None:
        (size,) = sizes.read(sizes.scalar(length, "the frame length"))
    sizes.require_at_most(1, hop, "the step between frames is zero")
    sizes.require_at_most(size, total, "a frame is longer than the signal")
    starts = P.mul(shapes.iota(simplified((total - size) // sizes.at_least(1, hop) + 1), 1), hop)
    frames = _map_parts(_parts(x), indexing.lookup, P.add(starts, shapes.iota(size)), 1)
    if window is not None:
        frames = _map_parts(frames, P.mul, sizes.conform(window, [size], "the window"))
    y = shapes.stack(transform(*frames, -1), 3)
    return P.cast(shapes.narrow(y, 2, 0, size // 2 + 1) if onesided else y, dtype(x))


@converts("MelWeightMatrix")
def mel_weights(
    bands: Value,
    length: Value,
    rate: Value,
    low: Value,
    high: Value,
    *,
    output_datatype: int = onnx.TensorProto.FLOAT,
) -> Value:
    (count,), (size,) = (sizes.read(sizes.scalar(x, "a size")) for x in (bands, length))
    rate, low, high = (P.cast(sizes.scalar(x, "a frequency"), "float64") for x in (rate, low, high))
    low, high = (emit(R.log(P.add(P.div(hertz, 700), 1))) for hertz in (low, high))
    mels = P.add(P.mul(P.div(P.sub(high, low), count + 2), shapes.iota(count + 2)), low)
    edges = emit(R.floor(P.div(P.mul(P.mul(P.sub(R.exp(mels), 1), 700), size + 1), rate)))
    left, centre, right = (shapes.narrow(edges, 0, start, count) for start in range(3))
    bins = P.cast(shapes.iota(size // 2 + 1, 1), "float64")
    rising = P.div(P.sub(bins, left), P.sub(centre, left))
    falling = P.div(P.sub(right, bins), P.sub(right, centre))
    weights = P.where(P.eq(bins, centre), 1, P.where(P.lt(bins, centre), rising, falling))
    weights = P.maximum(P.where(P.ne(weights, weights), 0, weights), 0)
    return P.cast(weights, dtype_name(output_datatype))
