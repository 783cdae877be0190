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


def transform_filters(matrix: np.ndarray, taps: int, filters: np.ndarray) -> np.ndarray:
    """Multiplies each run of taps of HWIO filters by Winograd's `matrix`, giving (position, K, O).

    Zeros pad the width to a multiple of `taps`. The arithmetic is in float64, to round only once.
    """
    *window, inputs, outputs = filters.shape
    widths = [(0, 0)] * filters.ndim
    widths[-3] = (0, -window[-1] % taps)
    runs = np.pad(filters.astype(np.float64), widths).reshape(-1, matrix.shape[1], inputs * outputs)
    result = (matrix @ runs).astype(filters.dtype)
    return result.swapaxes(0, 1).reshape(len(matrix), -1, outputs)
