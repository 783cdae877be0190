"""What attention's attributes mean for one score or one query, on any device."""

from __future__ import annotations

import math

from tvm import ir, tirx

from tessera_tvm.ir.types import as_expr, type_shape
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.families.attention.operator import FILLED


def masked(call: ir.Call, score: Vector, mask: Vector) -> Vector:
    if fill := float(call.attrs["fill"]):
        return vec.select(vec.equal(mask, FILLED), fill, score + mask)
    return score + mask


def hides(call: ir.Call, mask: Vector) -> Vector:
    """Whether a mask turns any finite score into minus infinity."""
    added = vec.equal(mask, -math.inf)
    return vec.either(added, vec.equal(mask, FILLED)) if call.attrs["fill"] == -math.inf else added


def factor(call: ir.Call, exponential: Vector) -> Vector:
    """What values are multiplied by, for a score's exponential or an earlier block's decay.

    Where NaN weights count as zeros, only their sum keeps the NaN, so that one in a value still
    reaches the result.
    """
    if call.attrs["zero_nan_rows"]:
        return vec.larger(exponential, vec.like(0, exponential))
    return exponential


def normalizer(call: ir.Call, total: Vector) -> Vector:
    """What a query's weighted values are multiplied by, if its weights have this sum."""
    if call.attrs["zero_nan_rows"]:
        dropped = tirx.Not(total > vec.like(0, total))
    elif call.attrs["zero_empty_rows"]:
        dropped = vec.equal(total, 0)
    else:  # with no keys at all, the result is an empty sum
        dropped = vec.equal(as_expr(type_shape(call.args[1].ty)[1]), 0)
    return vec.select(dropped, 0, vec.like(1, total) / total)
