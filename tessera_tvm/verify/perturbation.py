"""Moves floats by about a rounding error, to find out how much such errors matter to a model."""

from __future__ import annotations

from dataclasses import dataclass

import ml_dtypes
import numpy as np

_MULTIPLIERS = (0x9E3779B1, 0x85EBCA6B)
_HALVES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Nudge:
    """A pseudo-random change of up to `size` of each value. The opposite nudge has `-size`.

    Equal values move alike, so ties stay ties. Round numbers stay, since a model may test for them.
    """

    size: float
    pattern: int = 0
    moves_halves: bool = False  # whether 16-bit floats move, by `half_units` of their last place
    half_units: float = 0.5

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


def nudges(is_narrow: bool) -> list[Nudge]:
    """Nudges by about one rounding error of each dtype."""
    return [Nudge(2.0**-22, 0, is_narrow), Nudge(-(2.0**-22), 1, is_narrow)]


def shakes(is_narrow: bool, size: float = 2.0**-14) -> list[Nudge]:
    """Nudges that are sure to cross any threshold that rounding can, in opposite pairs."""
    return [Nudge(sign * size, n, is_narrow, half_units=4) for n in (0, 1) for sign in (1, -1)]
