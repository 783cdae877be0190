"""Lowers a Fourier transform to a few matmuls with small matrices, which any target can run.

A length with small factors uses Stockham's algorithm and any other uses Bluestein's, so both cost
O(n log n). A symbolic length has no known factors, and costs O(n^2).
"""

from collections.abc import Sequence

import numpy as np

from tessera_tvm.frontends.ops import linalg, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.fourier import Parts
from tessera_tvm.ir.builder import constant, dtype, shape
from tessera_tvm.ir.types import Value, is_one, numel
from tessera_tvm.passes.schedule.fft import identities
from tessera_tvm.passes.schedule.fft.tables import root_array, roots_of_unity
from tessera_tvm.schedules.families.fft.operators import Transform

_RADIX, _LARGEST_DENSE = 16, 64


def _table(values: np.ndarray, like: Value) -> Value:
    return constant(np.ascontiguousarray(values, dtype(like)), "roots")


def _radices(length: int) -> list[int] | None:
    """Splits `length` into factors near `_RADIX`. Returns None if a prime factor is too large."""
    radices = []
    while length > 2 * _RADIX:
        order = (*range(_RADIX, 3, -1), *range(_RADIX + 1, _LARGEST_DENSE + 1), 3, 2)
        if not (radix := next((n for n in order if length % n == 0), 0)):
            return None
        radices.append(radix)
        length //= radix
    return radices + [length] * (length > 1)


def _stockham(parts: Sequence[Value], radices: list[int], sign: int) -> Parts:
    """Runs one matmul for each radix, on data with the two parts first and the batch last."""
    *batch, length = sizes = shape(real := parts[0])
    rest, inner = length, numel(batch)
    given = [shapes.reshape(part, (inner, length)) for part in parts]
    x = shapes.stack([shapes.swap_axes(part, 0, 1) for part in given], 0)
    for radix in radices:
        rest, steps, k = rest // radix, np.arange(radix), shape(x)[0] * radix
        roots = root_array(np.outer(steps, steps), radix, sign)
        matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, :k]
        x = shapes.reshape(x, (k, rest * inner))
        if is_one(inner):  # no inner axis is contiguous yet, so transpose the whole matrix once
            x = linalg.matmul(shapes.swap_axes(x, 0, 1), _table(matrix.T, real))
            x = shapes.swap_axes(shapes.reshape(x, (rest, 2, radix, 1)), 0, 1)
        else:
            x = linalg.matmul(_table(matrix, real), x)
            x = shapes.swap_axes(shapes.reshape(x, (2, radix, rest, inner)), 1, 2)
        if rest > 1:
            twiddles = root_array(np.outer(np.arange(rest), steps), rest * radix, sign)[..., None]
            a, b = (
                P.mul(shapes.narrow(x, 0, n, 1), _table(np.stack([w.real, w.imag]), real))
                for n, w in enumerate((twiddles, 1j * twiddles))
            )
            x, inner = P.add(a, b), inner * radix
    x = shapes.swap_axes(shapes.reshape(x, (2, length, numel(batch))), 1, 2)
    real, imag = (shapes.reshape(shapes.select(x, 0, part), sizes) for part in (0, 1))
    return real, imag


def _complete(parts: Sequence[Value], sign: int) -> Parts:
    length = shape(parts[0])[-1]
    if not isinstance(length, int) or length <= _LARGEST_DENSE:
        order = shapes.max_dim(length, 1)
        exponents = P.floor_mod(P.mul(shapes.iota(length, 1), shapes.iota(length)), order)
        roots = roots_of_unity(exponents, order, sign, dtype(parts[0]))
        return identities.multiply(parts, identities.planes(roots), linalg.matmul)
    if radices := _radices(length):
        return _stockham(parts, radices, sign)
    return identities.bluestein(parts, sign, 1 << (2 * length - 2).bit_length(), _complete)


def lower(parts: Sequence[Value], transform: Transform) -> Sequence[Value]:
    return identities.by_complex_transform(parts, transform, _complete)
