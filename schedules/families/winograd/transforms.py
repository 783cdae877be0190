"""Multiplies a tile of vectors by one of Winograd's matrices, along one axis or two."""

from collections.abc import Callable, Sequence

import numpy as np

from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Emitter, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuEmitter


def slot(number: Dim, lanes: int) -> Coord:
    """Returns the place of a vector in an array of them."""
    return ix.lanes_at(ix.mul(number, lanes), lanes)


def _combination(e: Emitter, factors: np.ndarray, values: Sequence[Vector]) -> Vector:
    terms = [(float(factor), x) for factor, x in zip(factors, values, strict=True) if factor]
    total = None
    # Starting from a factor of one saves a multiplication.
    for factor, value in sorted(terms, key=lambda term: term[0] != 1):
        term = value if factor == 1 else value * vec.like(factor, value)
        total = e.keep(term if total is None else term + total)
    return total


def _opposites(lines: np.ndarray) -> list[int]:
    """Returns the first of each two neighbouring lines that differ only in signs."""
    return [n for n in range(len(lines) - 1) if np.array_equal(abs(lines[n]), abs(lines[n + 1]))]


def _matrix_times(e: Emitter, matrix: np.ndarray, values: Sequence[Vector]) -> list[Vector]:
    """Multiplies by a matrix. The rows or the columns of opposite points share their work."""
    matrix, values = matrix.copy(), list(values)
    for n in _opposites(matrix.T):
        a, b = values[n : n + 2]
        values[n : n + 2] = e.keep(a + b), e.keep(a - b)
        matrix[:, n : n + 2] = matrix[:, n : n + 2] @ [[0.5, 0.5], [0.5, -0.5]]
    results: list[Vector] = []
    pairs = _opposites(matrix)
    while (n := len(results)) < len(matrix):
        if n not in pairs:
            results.append(_combination(e, matrix[n], values))
            continue
        same, opposite = (matrix[n] + matrix[n + 1]) / 2, (matrix[n] - matrix[n + 1]) / 2
        scale = opposite[np.flatnonzero(opposite)[-1]]
        parts = [_combination(e, factors, values) for factors in (same, opposite / scale)]
        results += [_combination(e, np.array([1, x]), parts) for x in (scale, -scale)]
    return results


def transform(
    e: CpuEmitter,
    matrix: np.ndarray,
    axes: int,
    lanes: int,
    read: Callable[[Dim, int], Vector],
    write: Callable[[int, Dim, Vector], None],
) -> None:
    """Computes `matrix @ tile @ matrix.T`, or for one axis `tile @ matrix.T` on a single row.

    `read` and `write` take a row and a column.
    """
    outputs, inputs = matrix.shape

    def along_row(y: Dim) -> list[Vector]:
        return _matrix_times(e, matrix, [read(y, x) for x in range(inputs)])

    if axes == 1:
        for x, value in enumerate(along_row(0)):
            write(0, x, value)
        return
    half = e.local("half", "float32", inputs * outputs * lanes)
    with e.rolled([inputs], "y") as (y,):
        for x, value in enumerate(along_row(y)):
            e.put(half, slot(ix.add(ix.mul(y, outputs), x), lanes), value)
    with e.rolled([outputs], "x") as (x,):
        column = [e.keep(e.get(half, slot(ix.add(x, y * outputs), lanes))) for y in range(inputs)]
        for y, value in enumerate(_matrix_times(e, matrix, column)):
            write(y, x, value)
