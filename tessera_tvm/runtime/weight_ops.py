"""NumPy operations that fold and pack weights.

They need no TVM, so a weight's pickled recipe can run on a machine that has only the runtime.
"""

import math
from dataclasses import dataclass

import numpy as np

_TILE_BYTES = 512 << 10  # a transpose goes through a buffer of about this size, which stays in L2
_TILE_COLUMNS = 64
_LINE_BYTES = 64
_SERIAL_PRODUCTS = 1 << 18  # BLAS starts no threads of its own for this many multiply-adds


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divides as Relax does: an integer quotient is rounded towards zero."""
    return a / b if "float" in a.dtype.name else (a - np.fmod(a, b)) // b


def rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x)


def concat(axis: int, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis)


@dataclass(frozen=True)
class Transpose:
    """Permutes an array's axes. The result is a view, so it costs nothing."""

    axes: tuple[int, ...]

    def __call__(self, array: np.ndarray) -> np.ndarray:
        return array.transpose(self.axes)


@dataclass(frozen=True)
class Pack:
    """Cuts a [..., K, N] matrix into panels of `width` columns. Zeros pad the last panel."""

    width: int

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        *batch, k, n = matrix.shape
        panels = np.zeros((*batch, -(-n // self.width), k, self.width), matrix.dtype)
        for destination, source in self.copies(panels, matrix):
            copy(destination, source)
        return panels

    def copies(self, panels: np.ndarray, matrix: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
        """Pairs views of zeroed panels with the views of the matrix that belong in them."""
        count, rest = divmod(matrix.shape[-1], self.width)
        whole = matrix[..., : count * self.width].reshape(*matrix.shape[:-1], count, self.width)
        pairs = [(panels[..., :count, :, :], whole.swapaxes(-3, -2))]
        return [*pairs, (panels[..., count, :, :rest], matrix[..., -rest:])] if rest else pairs


def copy(destination: np.ndarray, source: np.ndarray) -> None:
    """Copies an array whose axes may lie in any order into one whose last axis is contiguous."""
    if source.nbytes <= _TILE_BYTES or source.ndim < 2 or abs(source.strides[-1]) <= _LINE_BYTES:
        destination[...] = source
        return
    *others, last = range(source.ndim)
    order = *sorted(others, key=lambda axis: -abs(source.strides[axis])), last
    destination, source = destination.transpose(order), source.transpose(order)
    for start in range(0, source.shape[-1], _TILE_COLUMNS):
        columns = ..., slice(start, start + _TILE_COLUMNS)
        _transpose_in_tiles(destination[columns], source[columns])


def _transpose_in_tiles(destination: np.ndarray, source: np.ndarray) -> None:
    """Copies a few columns through a buffer in which they are an odd number of cache lines apart.

    At a stride that is a multiple of a large power of two, they would evict each other from L1.
    """
    if source[0].nbytes > _TILE_BYTES:
        for part in zip(destination, source, strict=True):
            _transpose_in_tiles(*part)
        return
    rows, (_, *inner, columns) = min(_TILE_BYTES // source[0].nbytes, len(source)), source.shape
    length, line = rows * math.prod(inner), _LINE_BYTES // source.itemsize
    padded = np.empty((columns, (-(-length // line) | 1) * line), source.dtype)
    buffer = np.moveaxis(padded[:, :length].reshape(columns, rows, *inner), 0, -1)
    for start in range(0, len(source), rows):
        tile = source[start : start + rows]
        buffer[: len(tile)] = tile
        destination[start : start + rows] = buffer[: len(tile)]


def wide_matmul(matrix: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Computes `matrix @ weights` in float64, so that the result is rounded only once."""
    result = np.empty((*weights.shape[:-2], len(matrix), weights.shape[-1]), weights.dtype)
    step = max(_SERIAL_PRODUCTS // matrix.size, 1)
    for start in range(0, weights.shape[-1], step):
        columns = ..., slice(start, start + step)
        result[columns] = matrix @ weights[columns].astype(np.float64)
    return result
