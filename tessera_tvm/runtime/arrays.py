"""The steps of weights' recipes that NumPy lacks. They need no TVM, so a recipe can travel."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np


def converted(
    function: Callable[..., Any], dtype: np.dtype[Any], *arrays: np.ndarray
) -> np.ndarray:
    return np.asarray(function(*arrays)).astype(dtype, copy=False)


def divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if "float" in a.dtype.name else (a - np.fmod(a, b)) // b


def rsqrt(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt(x)


def concat(axis: int, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis)


def pack(width: int, matrix: np.ndarray) -> np.ndarray:
    *batch, depth, count = matrix.shape
    panels = np.zeros((*batch, -(-count // width), depth, width), matrix.dtype)
    for panel in range(panels.shape[-3]):
        columns = matrix[..., panel * width : (panel + 1) * width]
        panels[..., panel, :, : columns.shape[-1]] = columns
    return panels


def sandwich(matrix: np.ndarray, filters: np.ndarray) -> np.ndarray:
    """`matrix @ f @ matrix.T` over the first two axes, which become one. It rounds once."""
    both = np.kron(matrix, matrix)
    result = both @ filters.reshape(both.shape[1], -1).astype(np.float64)
    return result.astype(filters.dtype).reshape(-1, *filters.shape[2:])
