"""Resizing by picking pixels, as a broadcast wherever each pixel is just repeated."""

from collections.abc import Mapping

import numpy as np
from tvm.relax import op as R

from tessera_tvm.frontends.ops.shapes import repeat_elements
from tessera_tvm.ir.builder import emit, rank, shape
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Dim, Value


def pick(x: Value, picks: Mapping[int, Value | int]) -> Value:
    """Resizes axes by their nearest pixels: those at given positions, or each a number of times."""
    repeats = [1] * rank(x)
    for axis, positions in sorted(picks.items(), reverse=True):
        count = positions if isinstance(positions, int) else _repeats(positions, shape(x)[axis])
        if count:
            repeats[axis] = count
        else:
            x = emit(R.take(x, positions, axis, "clip"))
    return repeat_elements(x, repeats)


def _repeats(positions: Value, length: Dim) -> int:
    """Returns how many times in a row the positions name each pixel, or 0 if that varies."""
    known = constant_value(positions)
    if known is None or not isinstance(length, int) or not 0 < length <= known.size:
        return 0
    count = known.size // length
    return (
        count if np.array_equal(known.clip(0, length - 1), np.arange(length).repeat(count)) else 0
    )
