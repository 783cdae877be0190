"""The identities that express one Fourier transform by others, whatever computes those."""

from collections.abc import Callable, Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.ops import padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.fourier import Parts, whole_spectrum
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value
from tessera_tvm.passes.schedule.fft.tables import static_chirp
from tessera_tvm.schedules.families.fft.operators import Transform

# Returns the unscaled DFT along the last axis, given one or two parts and the exponent's sign.
ComplexTransform = Callable[[Sequence[Value], int], Parts]


def planes(x: Value) -> Parts:
    return shapes.select(x, 0, 0), shapes.select(x, 0, 1)


def multiply(
    a: Sequence[Value], b: Parts, operator: Callable[[Value, Value], Value] = P.mul
) -> Parts:
    """Multiplies complex numbers or matrices. `a` is real if it has only one part."""
    real, imag = operator(a[0], b[0]), operator(a[0], b[1])
    if len(a) == 1:
        return real, imag
    return P.sub(real, operator(a[1], b[1])), P.add(imag, operator(a[1], b[0]))


def along_last_axis(
    lower: Callable[[Sequence[Value], Transform], Sequence[Value]],
    parts: Sequence[Value],
    transform: Transform,
    axis: int,
) -> Value:
    """Computes an `FFT` with a lowering that takes and gives parts with their lines last."""
    results = lower([shapes.move_axis(part, axis, -1) for part in parts], transform)
    results = [shapes.move_axis(part, -1, axis) for part in results]
    return shapes.stack(results, rank(results[0])) if len(results) == 2 else results[0]


def with_real_ends(half: Sequence[Value], length: Dim) -> Parts:
    """Zeroes the imaginary part of the bins that are their own mirror images."""
    bins = shapes.iota(shape(half[1])[-1])
    is_real = R.logical_or(P.eq(bins, 0), P.eq(P.mul(bins, 2), length))
    return half[0], P.where(is_real, 0, half[1])


def by_complex_transform(
    parts: Sequence[Value], transform: Transform, complete: ComplexTransform
) -> Sequence[Value]:
    """Computes any kind of transform from a complex one of its whole length."""
    length = transform.length
    if transform.kind == "c2r":
        parts = complete(whole_spectrum(with_real_ends(parts, length), length), transform.sign)[:1]
    else:
        parts = complete(parts, transform.sign)
    if transform.kind == "r2c":
        parts = with_real_ends([shapes.narrow(x, -1, 0, transform.outputs) for x in parts], length)
    if not transform.norm:
        return parts
    count = P.cast(length, dtype(parts[0]))
    return [P.div(part, count if transform.norm == 2 else R.sqrt(count)) for part in parts]


def bluestein(parts: Sequence[Value], sign: int, padded: int, complete: ComplexTransform) -> Parts:
    """Computes a transform as a convolution with a chirp, by two transforms of `padded` points."""
    length, of = shape(parts[0])[-1], dtype(parts[0])
    if sign > 0:  # exchanging the parts turns the forward transform into the inverse
        imag = parts[1] if len(parts) == 2 else shapes.full(shape(parts[0]), 0, of)
        return bluestein([imag, parts[0]], -1, padded, complete)[::-1]
    chirp, response = static_chirp(length, padded, of)
    weights = planes(shapes.narrow(chirp, 1, 0, length))
    signal = [padding.pad(x, [(0, padded - length)]) for x in multiply(parts, weights)]
    convolved = complete(multiply(complete(signal, -1), planes(response)), 1)
    return multiply([shapes.narrow(x, -1, 0, length) for x in convolved], weights)
