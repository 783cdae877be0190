"""DFT, STFT and the mel filter bank."""

import onnx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import run_time_axes, sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import simplified
from tessera_tvm.frontends.ops import fourier, frames, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import wrap_negative
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import dtype, emit, rank, shape, size_tensor
from tessera_tvm.ir.types import Dim, Value

_SHORT = 32  # points


def _parts(x: Value, length: Dim) -> list[Value]:
    """Returns the real part of a signal and any imaginary part, in the dtype to transform them in.

    That is float64 unless the transform is known to be long, when it would cost twice the time.
    """
    x = P.to_float(x) if isinstance(length, int) and length > _SHORT else P.cast(x, "float64")
    if not isinstance(count := shape(x)[-1], int):
        raise Unsupported("when it is known only at run time whether the signal is complex")
    if count not in (1, 2):
        raise sizes.mismatch(f"the last axis of a signal has size {count}, and needs 1 or 2")
    return [shapes.select(x, -1, part) for part in range(count)]


def _resized(parts: list[Value], length: Dim) -> list[Value]:
    """Crops the middle one of three axes, or pads it with zeros."""
    return [padding.pad(x, [(0, length - shape(x)[1]), (0, 0)]) for x in parts]


def _spectrum(parts: list[Value], axis: int, *, inverse: int, onesided: int) -> Value:
    real, imag = parts[0], parts[1] if len(parts) == 2 else None
    sign, norm, length = 1 if inverse else -1, 2 * bool(inverse), shape(real)[axis]
    if onesided and imag is None:
        return shapes.stack(fourier.half_spectrum(real, sign, axis, norm), 3)
    y = shapes.stack(fourier.transform(real, imag, sign, axis, norm), 3)
    return shapes.narrow(y, axis, 0, length // 2 + 1) if onesided else y


@converts("DFT")
def discrete_fourier(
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
        dims = tuple(run_time_axes.around_axis(own, given))
    to_real = inverse and onesided
    natural = 2 * (dims[1] - 1) if to_real else dims[1]
    (size,) = sizes.read([natural] if length is None else sizes.scalar(length, "the length"))
    parts = _parts(shapes.reshape(x, (*dims, shape(x)[-1])), size)
    if to_real:
        real, *imag = _resized(parts, simplified(size // 2 + 1))
        half = real, imag[0] if imag else shapes.full(shape(real), 0, dtype(real))
        y = shapes.unsqueeze(fourier.real_signal(half, size, 1, norm=2), 3)
    else:
        y = _spectrum(_resized(parts, size), 1, inverse=inverse, onesided=onesided)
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
    count = simplified((total - size) // sizes.at_least(1, hop) + 1)
    parts = [frames.frames(part, 1, count, size, hop) for part in _parts(x, size)]
    if window is not None:
        window = sizes.conform(window, [size], "the window")
        parts = [P.mul(part, window) for part in parts]
    return P.cast(_spectrum(parts, 2, inverse=0, onesided=onesided), dtype(x))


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
