"""Perturbs floats by about a rounding error, to measure a model's sensitivity to rounding."""

from dataclasses import dataclass

import ml_dtypes
import numpy as np

_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B)
_HALVES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Perturbation:
    """Changes each value by a pseudo-random fraction of up to `size`. `-size` is the opposite.

    Equal values move alike, so ties remain. Round numbers stay, since a model may test for them.
    """

    size: float
    pattern: int  # 0 or 1, for two independent sets of changes
    moves_halves: bool  # whether 16-bit floats move, by `half_units` of their last place
    half_units: float

    def __call__(self, array: np.ndarray) -> np.ndarray:
        name = array.dtype.name
        if not array.ndim or name not in ("float32", "float64", *_HALVES * self.moves_halves):
            return array
        size = self.size
        if name in _HALVES:
            last_place = self.half_units * float(ml_dtypes.finfo(array.dtype).eps)
            size = float(np.copysign(max(abs(size), last_place), size))
        with np.errstate(all="ignore"):
            single = np.ascontiguousarray(array, np.float32)
            bits = single.view(np.uint32)
            mixed = bits * np.uint32(_MULTIPLIERS[self.pattern])
            mixed = (mixed ^ (mixed >> 15)) * np.uint32(_MULTIPLIERS[1 - self.pattern])
            wide = array if name == "float64" else single
            moved = wide + wide * (mixed.view(np.int32).astype(np.float32) * (size / 2**31))
            is_round = (bits << 11 == 0) | (single == np.round(single)) & (np.abs(single) < 2**16)
            moved = moved.astype(array.dtype)
            return np.where(is_round | ~np.isfinite(moved), array, moved)
