"""Discrete Fourier transforms."""

from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.ops import fourier, indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.torch.complex import TAKES_COMPLEX, Complex
from tessera_tvm.frontends.torch.table import aten, converts
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, numel

TAKES_COMPLEX.update((aten._fft_c2c.default, aten._fft_r2c.default, aten._fft_c2r.default))


def _transform_axes(x: Complex, axes: Sequence[int], forward: bool) -> Complex:
    for axis in axes:
        real = shapes.swap_axes(x.real, axis, -1)
        imag = None if x.imag is None else shapes.swap_axes(x.imag, axis, -1)
        parts = fourier.transform(real, imag, -1 if forward else 1)
        x = Complex(*(shapes.swap_axes(part, axis, -1) for part in parts))
    return x


def _normalized(x: Complex, lengths: Sequence[Dim], mode: int) -> Complex:
    """Divides by nothing if `mode` is 0, by the root of the length if 1, and by the length if 2."""
    if not mode:
        return x
    count = P.cast(numel(lengths), dtype(x.real))
    return x.map(lambda part: P.div(part, count if mode == 2 else R.sqrt(count)))


@converts(aten._fft_c2c.default)
def complex_to_complex(x: Complex, axes: Sequence[int], mode: int, forward: bool) -> Complex:
    return _normalized(_transform_axes(x, axes, forward), [shape(x.real)[a] for a in axes], mode)


@converts(aten._fft_r2c.default)
def real_to_complex(x: Value, axes: Sequence[int], mode: int, onesided: bool) -> Complex:
    y, last = _transform_axes(Complex(x, None), axes[-1:], True), axes[-1]
    if onesided:
        y = y.map(lambda part: shapes.narrow(part, last, 0, shape(x)[last] // 2 + 1))
    return _normalized(_transform_axes(y, axes[:-1], True), [shape(x)[a] for a in axes], mode)


@converts(aten._fft_c2r.default)
def complex_to_real(x: Complex, axes: Sequence[int], mode: int, length: Dim) -> Value:
    last, steps = axes[-1] % rank(x.real), shapes.iota(length)
    mirrored = P.minimum(steps, P.sub(length, steps))
    half = _transform_axes(x, axes[:-1], False)
    whole = half.map(lambda part: indexing.lookup(part, mirrored, last))
    is_mirrored = P.gt(P.mul(shapes.iota(length, rank(x.real) - 1 - last), 2), length)
    imag = P.where(is_mirrored, R.negative(whole.imag), whole.imag)
    y = _transform_axes(Complex(whole.real, imag), [last], False)
    return _normalized(y, [shape(y.real)[a] for a in axes], mode).real
