"""NumPy operations that fold and pack weights.

They need no TVM, so a weight's pickled recipe can run on a machine that has only the runtime.
"""

from collections.abc import Callable

import numpy as np


def apply_and_cast(
    function: Callable[..., object], dtype: np.dtype, *arrays: np.ndarray
) -> np.ndarray:
    return np.asarray(function(*arrays)).astype(dtype, copy=False)


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Divides as Relax does: an integer quotient is rounded towards zero."""
    return a / b if "float" in a.dtype.name else (a - np.fmod(a, b)) // b


def rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x)


def concat(axis: int, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis)


def pack(width: int, matrix: np.ndarray) -> np.ndarray:
    """Cuts a [..., K, N] matrix into panels of `width` columns. Zeros pad the last panel."""
    *batch, k, n = matrix.shape
    panels = np.zeros((*batch, -(-n // width), k, width), matrix.dtype)
    for panel in range(panels.shape[-3]):
        columns = matrix[..., panel * width : (panel + 1) * width]
        panels[..., panel, :, : columns.shape[-1]] = columns
    return panels


def transform_filters(matrix: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """Applies Winograd's `matrix @ f @ matrix.T` to the first two axes, and merges them.

    The arithmetic is in float64, so the result is rounded only once.
    """
    both = np.kron(matrix, matrix)
    result = both @ filters.reshape(both.shape[1], -1).astype(np.float64)
    return result.astype(filters.dtype).reshape(-1, *filters.shape[2:])
