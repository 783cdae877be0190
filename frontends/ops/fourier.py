"""Discrete Fourier transforms, lowered to a few matmuls with small matrices.

A length with small factors uses Stockham's algorithm and any other uses Bluestein's, so both cost
O(n log n). A symbolic length has no known factors, and costs O(n^2).
"""

import math
from collections.abc import Callable

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.ops import linalg, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import constant, dtype, emit, shape
from tessera_tvm.ir.types import Dim, Value, is_one, numel

Parts = tuple[Value, Value]  # the real and the imaginary part

_RADIX, _LARGEST_DENSE = 16, 64


def _table(values: np.ndarray, like: Value) -> Value:
    return constant(np.ascontiguousarray(values, dtype(like)), "roots")


def _roots(exponents: np.ndarray, order: int, sign: int) -> np.ndarray:
    """Returns the roots of unity `exp(sign * 2 pi i * exponents / order)`, with exact zeros."""
    quarters, rest = np.divmod(4 * (exponents % order), order)
    turned = np.exp(0.5j * np.pi * rest / order) * np.array([1, 1j, -1, -1j])[quarters]
    return turned if sign > 0 else turned.conj()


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


def _multiply(
    a: tuple[Value, Value | None], b: Parts, operator: Callable[[Value, Value], Value] = P.mul
) -> Parts:
    """Multiplies complex numbers or matrices. An imaginary part of None is zero."""
    real, imag = operator(a[0], b[0]), operator(a[0], b[1])
    if a[1] is None:
        return real, imag
    return P.sub(real, operator(a[1], b[1])), P.add(imag, operator(a[1], b[0]))


def _constant_parts(values: np.ndarray, like: Value) -> Parts:
    return _table(values.real, like), _table(values.imag, like)


def _symbolic_roots(length: Dim, sign: int, like: Value) -> Parts:
    order = shapes.max_dim(length, 1)
    turns = P.floor_mod(P.mul(shapes.iota(length, 1), shapes.iota(length)), order)
    angles = P.div(P.mul(P.cast(turns, "float64"), sign * math.tau), order)
    sines = P.where(P.eq(P.mul(turns, 2), order), 0, R.sin(angles))
    return P.cast(R.cos(angles), dtype(like)), P.cast(sines, dtype(like))


def _stockham(real: Value, imag: Value | None, radices: list[int], sign: int) -> Parts:
    """Runs one matmul for each radix, on data with the two parts first and the batch last."""
    *batch, length = sizes = shape(real)
    rest, inner = length, numel(batch)
    given = [shapes.reshape(part, (inner, length)) for part in (real, imag) if part is not None]
    x = shapes.stack([shapes.swap_axes(part, 0, 1) for part in given], 0)
    for radix in radices:
        rest, steps, k = rest // radix, np.arange(radix), shape(x)[0] * radix
        roots = _roots(np.outer(steps, steps), radix, sign)
        matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, :k]
        x = shapes.reshape(x, (k, rest * inner))
        if is_one(inner):  # no inner axis is contiguous yet, so transpose the whole matrix once
            x = linalg.matmul(shapes.swap_axes(x, 0, 1), _table(matrix.T, real))
            x = shapes.swap_axes(shapes.reshape(x, (rest, 2, radix, 1)), 0, 1)
        else:
            x = linalg.matmul(_table(matrix, real), x)
            x = shapes.swap_axes(shapes.reshape(x, (2, radix, rest, inner)), 1, 2)
        if rest > 1:
            twiddles = _roots(np.outer(np.arange(rest), steps), rest * radix, sign)[..., None]
            a, b = (
                P.mul(shapes.narrow(x, 0, n, 1), _table(np.stack([w.real, w.imag]), real))
                for n, w in enumerate((twiddles, 1j * twiddles))
            )
            x, inner = P.add(a, b), inner * radix
    x = shapes.swap_axes(shapes.reshape(x, (2, length, numel(batch))), 1, 2)
    real, imag = (shapes.reshape(shapes.select(x, 0, part), sizes) for part in (0, 1))
    return real, imag


def _bluestein(real: Value, imag: Value | None, length: int, sign: int) -> Parts:
    """Computes the transform as a convolution with a chirp, padded to a power of two."""
    longer = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    taps = np.zeros(longer, complex)
    taps[:length], taps[longer - length + 1 :] = chirp.conj(), chirp.conj()[:0:-1]
    weights, response = (_constant_parts(x, real) for x in (chirp, np.fft.fft(taps) / longer))
    a, b = (padding.pad(x, [(0, longer - length)]) for x in _multiply((real, imag), weights))
    a, b = transform(*_multiply(transform(a, b, -1), response), 1)
    return _multiply((shapes.narrow(a, -1, 0, length), shapes.narrow(b, -1, 0, length)), weights)


def transform(real: Value, imag: Value | None, sign: int) -> Parts:
    """Returns the unscaled DFT along the last axis. `sign` is -1 forward and 1 for the inverse."""
    length = shape(real := emit(real))[-1]
    if not isinstance(length, int):
        return _multiply((real, imag), _symbolic_roots(length, sign, real), linalg.matmul)
    if length <= _LARGEST_DENSE:
        roots = _roots(np.outer(np.arange(length), np.arange(length)), max(length, 1), sign)
        return _multiply((real, imag), _constant_parts(roots, real), linalg.matmul)
    if radices := _radices(length):
        return _stockham(real, imag, radices, sign)
    return _bluestein(real, imag, length, sign)
