"""Applies attention's attributes to single scores and queries. All the emitters share this."""

import math

from tvm import ir, tirx

from tessera_tvm.ir.types import Dim, Value, as_expr, is_one, type_shape
from tessera_tvm.schedules.common import Coord, Emitter, Vector, functions, ix, vec
from tessera_tvm.schedules.common.kernel import E, Kernel
from tessera_tvm.schedules.families.attention.operator import FILLED


def masked(call: ir.Call, score: Vector, mask: Vector) -> Vector:
    if fill := float(call.attrs["fill"]):
        return vec.select(vec.equal(mask, FILLED), fill, score + mask)
    return score + mask


def hides(call: ir.Call, mask: Vector) -> Vector:
    """Tells whether a mask value turns every finite score into minus infinity."""
    added = vec.equal(mask, -math.inf)
    return vec.either(added, vec.equal(mask, FILLED)) if call.attrs["fill"] == -math.inf else added


def safe_shift(peak: Vector) -> Vector:
    """Returns what to subtract from scores: their maximum, unless that would give inf - inf."""
    return vec.select(vec.equal(peak, -math.inf), 0, peak)


def shifted_exp(e: Emitter, score: Vector, shift: Vector) -> Vector:
    return e.keep(functions.exp_of_negative(e, e.keep(score - shift)), "weight")


def kv_head(call: ir.Call, tensor: Value, head: Dim) -> Dim:
    """Returns the head of the keys or values that serves a query head."""
    return ix.div(head, ix.div(type_shape(call.ty)[2], type_shape(tensor.ty)[2]))


def read_mask(kernel: Kernel[E], *coords: Coord) -> Vector:
    mask = kernel.call.args[3]
    pairs = zip(coords, type_shape(mask.ty), strict=True)
    return kernel.read(mask, [0 if is_one(size) else coord for coord, size in pairs])


def factor(call: ir.Call, exponential: Vector) -> Vector:
    """Returns the factor for values, given a score's exponential or an earlier block's decay.

    Under `zero_nan_rows` a NaN becomes zero here and stays only in the softmax's denominator. That
    way a NaN in a value still reaches the result.
    """
    if call.attrs["zero_nan_rows"]:
        return vec.larger(exponential, vec.like(0, exponential))
    return exponential


def normalizer(call: ir.Call, total: Vector) -> Vector:
    """Returns the factor for a query's output, given the denominator of its softmax."""
    if call.attrs["zero_nan_rows"]:
        dropped = tirx.Not(total > vec.like(0, total))
    elif call.attrs["zero_empty_rows"]:
        dropped = vec.equal(total, 0)
    else:  # with no keys at all, the result is an empty sum
        dropped = vec.equal(as_expr(type_shape(call.args[1].ty)[1]), 0)
    return vec.select(dropped, 0, vec.like(1, total) / total)
