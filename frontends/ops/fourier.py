"""Discrete Fourier transforms, as a few products with small matrices.

A length with small factors takes Stockham's algorithm, and any other Bluestein's, so both cost
n log n. A symbolic length has no known factors, and costs its square.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.ops import linalg, padding, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import constant, dtype, emit, shape
from tessera_tvm.ir.types import Dim, Value, is_one, numel

Parts = tuple[Value, Value]

_RADIX, _LARGEST_DENSE = 16, 64


def _table(values: np.ndarray, like: Value) -> Value:
    return constant(np.ascontiguousarray(values, dtype(like)), "roots")


def _roots(exponents: np.ndarray, order: int, sign: int) -> np.ndarray:
    """`exp(sign * 2 pi i * exponents / order)`, with exact zeros."""
    quarters, rest = np.divmod(4 * (exponents % order), order)
    turned = np.exp(0.5j * np.pi * rest / order) * np.array([1, 1j, -1, -1j])[quarters]
    return turned if sign > 0 else turned.conj()


def _radices(length: int) -> list[int] | None:
    """Its factors, as near to `_RADIX` as they come; None if one is too large."""
    radices = []
    while length > 2 * _RADIX:
        order = (*range(_RADIX, 3, -1), *range(_RADIX + 1, _LARGEST_DENSE + 1), 3, 2)
        if not (radix := next((n for n in order if length % n == 0), 0)):
            return None
        radices.append(radix)
        length //= radix
    return radices + [length] * (length > 1)


def _times(a: tuple[Value, Value | None], b: Parts, product: Any = P.mul) -> Parts:
    real, imag = product(a[0], b[0]), product(a[0], b[1])
    if a[1] is None:
        return real, imag
    return P.sub(real, product(a[1], b[1])), P.add(imag, product(a[1], b[0]))


def _constant_parts(values: np.ndarray, like: Value) -> Parts:
    return _table(values.real, like), _table(values.imag, like)


def _symbolic_roots(length: Dim, sign: int, like: Value) -> Parts:
    order = shapes.max_dim(length, 1)
    turns = P.floor_mod(P.mul(shapes.iota(length, 1), shapes.iota(length)), order)
    angles = P.div(P.mul(P.cast(turns, "float64"), sign * math.tau), order)
    sines = P.where(P.eq(P.mul(turns, 2), order), 0, R.sin(angles))
    return P.cast(R.cos(angles), dtype(like)), P.cast(sines, dtype(like))


def _stockham(real: Value, imag: Value | None, radices: list[int], sign: int) -> Parts:
    """The two parts lie along the first axis, and the batch along the last."""
    *batch, length = sizes = shape(real)
    rest, run = length, numel(batch)
    given = [shapes.reshape(part, (run, length)) for part in (real, imag) if part is not None]
    x = shapes.stack([shapes.swap_axes(part, 0, 1) for part in given], 0)
    for radix in radices:
        rest, steps, depth = rest // radix, np.arange(radix), shape(x)[0] * radix
        roots = _roots(np.outer(steps, steps), radix, sign)
        matrix = np.block([[roots.real, -roots.imag], [roots.imag, roots.real]])[:, :depth]
        x = shapes.reshape(x, (depth, rest * run))
        if is_one(run):  # nothing is contiguous yet, so transpose once, and whole
            x = linalg.matmul(shapes.swap_axes(x, 0, 1), _table(matrix.T, real))
            x = shapes.swap_axes(shapes.reshape(x, (rest, 2, radix, 1)), 0, 1)
        else:
            x = linalg.matmul(_table(matrix, real), x)
            x = shapes.swap_axes(shapes.reshape(x, (2, radix, rest, run)), 1, 2)
        if rest > 1:
            turns = _roots(np.outer(np.arange(rest), steps), rest * radix, sign)[..., None]
            a, b = (
                P.mul(shapes.narrow(x, 0, n, 1), _table(np.stack([w.real, w.imag]), real))
                for n, w in enumerate((turns, 1j * turns))
            )
            x, run = P.add(a, b), run * radix
    x = shapes.swap_axes(shapes.reshape(x, (2, length, numel(batch))), 1, 2)
    return shapes.reshape(shapes.select(x, 0, 0), sizes), shapes.reshape(
        shapes.select(x, 0, 1), sizes
    )


def _bluestein(real: Value, imag: Value | None, length: int, sign: int) -> Parts:
    """A convolution with a chirp, at a length that does have small factors."""
    longer = 1 << (2 * length - 2).bit_length()
    chirp = _roots(np.arange(length) ** 2, 2 * length, sign)
    taps = np.zeros(longer, complex)
    taps[:length], taps[longer - length + 1 :] = chirp.conj(), chirp.conj()[:0:-1]
    turns, response = (_constant_parts(x, real) for x in (chirp, np.fft.fft(taps) / longer))
    a, b = (padding.pad(part, [(0, longer - length)]) for part in _times((real, imag), turns))
    a, b = transform(*_times(transform(a, b, -1), response), 1)
    return _times((shapes.narrow(a, -1, 0, length), shapes.narrow(b, -1, 0, length)), turns)


def transform(real: Value, imag: Value | None, sign: int) -> Parts:
    """Along the last axis, without scaling. `sign` is -1 forward, and 1 back."""
    length = shape(real := emit(real))[-1]
    if not isinstance(length, int):
        return _times((real, imag), _symbolic_roots(length, sign, real), linalg.matmul)
    if length <= _LARGEST_DENSE:
        roots = _roots(np.outer(np.arange(length), np.arange(length)), max(length, 1), sign)
        return _times((real, imag), _constant_parts(roots, real), linalg.matmul)
    if radices := _radices(length):
        return _stockham(real, imag, radices, sign)
    return _bluestein(real, imag, length, sign)
