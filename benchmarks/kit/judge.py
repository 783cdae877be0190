"""Defines the seeded weights and the error metric, which the kit's builder and runner share."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

_MOST_SAMPLES = 1 << 15


def seeded(seed: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
    """Returns a random weight, scaled so that a matmul with it keeps its input's variance."""
    uniform = np.random.Generator(np.random.PCG64(seed)).random(shape, np.float32)
    return ((uniform - 0.5) * np.float32((12 / np.prod(shape[1:])) ** 0.5)).astype(dtype)


def sampled(tensor: Any) -> Any:
    flat = tensor.flatten()
    return flat[:: flat.numel() // _MOST_SAMPLES | 1]


def error_of(actual: Any, expected: Any) -> float:
    """Divides the largest difference by the largest value. Integers and NaN must match exactly."""
    actual, expected = actual.cpu(), expected.cpu()
    if actual.shape != expected.shape or actual.is_floating_point() != expected.is_floating_point():
        return float("inf")
    if not expected.is_floating_point() or not expected.numel():
        return 0.0 if torch.equal(actual, expected.to(actual.dtype)) else float("inf")
    actual, expected = actual.double(), expected.double()
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual - expected).abs().masked_fill(same, 0).nan_to_num(torch.inf, torch.inf)
    return float(difference.max() / expected.nan_to_num(0, 0, 0).abs().max().clamp(min=1e-30))
