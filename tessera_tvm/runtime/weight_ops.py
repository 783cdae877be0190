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


def wide_matmul(matrix: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Computes `matrix @ weights` in float64, so that the result is rounded only once."""
    return (matrix @ weights.astype(np.float64)).astype(weights.dtype)
