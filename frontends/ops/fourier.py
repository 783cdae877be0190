"""Discrete Fourier transforms of float32 or float64 tensors, along one axis."""

from collections.abc import Sequence
from functools import reduce

from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.ops import shape_operand
from tessera_tvm.ir.types import Dim, Value, is_empty, simplify
from tessera_tvm.schedules.families.fft.operators import FFT, Transform

Parts = tuple[Value, Value]  # the real and the imaginary part


def split_pairs(pairs: Value) -> Parts:
    return shapes.select(pairs, -1, 0), shapes.select(pairs, -1, 1)


def _apply(wanted: Transform, axis: int, *parts: Value) -> Value:
    first = emit(parts[0])
    sizes, axis = shape(first), axis % rank(first)
    if is_empty(sizes) or is_empty([wanted.length]):
        pair = [2] * (wanted.kind != "c2r")
        return shapes.full((*shapes.replaced(sizes, axis, wanted.outputs), *pair), 0, dtype(first))
    operands = [shapes.broadcast_to(part, sizes) for part in parts]
    return emit(FFT(*operands, shape_operand((wanted.length,)), axis=axis, **wanted.attrs))


def _reversed(x: Value, axis: int) -> Value:
    """Negates the frequencies along an axis, which leaves the first in its place."""
    x, axis = emit(x), axis % rank(x)
    if not isinstance(size := shape(x)[axis], int):
        return indexing.lookup(x, P.floor_mod(P.sub(size, shapes.iota(size)), size), axis)
    zero, others = shapes.split(x, axis, [min(size, 1), max(size - 1, 0)])
    return shapes.concat([zero, R.flip(others, axis)], axis)


def whole_spectrum(half: Parts, length: Dim, axis: int = -1, others: Sequence[int] = ()) -> Parts:
    """Extends the first `length // 2 + 1` bins of a real signal's spectrum by their conjugates.

    `others` are any more axes that were transformed.
    """
    axis, missing = axis % rank(half[0]), shapes.max_dim(simplify((length - 1) // 2), 0)
    mirrors = (R.flip(shapes.narrow(part, axis, 1, missing), axis) for part in half)
    real, imag = (reduce(_reversed, others, mirror) for mirror in mirrors)
    pairs = zip(half, (real, R.negative(imag)), strict=True)
    real, imag = (shapes.narrow(shapes.concat(pair, axis), axis, 0, length) for pair in pairs)
    return real, imag


def transform(real: Value, imag: Value | None, sign: int, axis: int = -1, norm: int = 0) -> Parts:
    """Returns the DFT. `sign` is -1 forward and 1 for the inverse.

    The result is divided by nothing if `norm` is 0, by the length's root if 1, and by it if 2.
    """
    length = shape(real := emit(real))[axis]
    if imag is None:
        return whole_spectrum(half_spectrum(real, sign, axis, norm), length, axis)
    return split_pairs(_apply(Transform("c2c", length, sign, norm), axis, real, imag))


def half_spectrum(x: Value, sign: int = -1, axis: int = -1, norm: int = 0) -> Parts:
    """Returns the first `length // 2 + 1` bins of the `transform` of a real signal."""
    x = emit(x)
    return split_pairs(_apply(Transform("r2c", shape(x)[axis], sign, norm), axis, x))


def real_signal(half: Parts, length: Dim, axis: int = -1, norm: int = 0) -> Value:
    """Inverts `half_spectrum`, but for the scale. Bins that must be real are taken to be."""
    wanted = Transform("c2r", length, 1, norm)
    return _apply(wanted, axis, *(shapes.narrow(part, axis, 0, wanted.inputs) for part in half))
