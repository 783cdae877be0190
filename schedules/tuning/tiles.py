"""A user's tile, as one of a kernel's plans."""

from __future__ import annotations

import math
from typing import Any

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import type_shape
from tessera_tvm.schedules import costs
from tessera_tvm.schedules.families import family_of
from tessera_tvm.schedules.family import typical
from tessera_tvm.schedules.tuning.spaces import Space, fields_of

TILED = ("matmul", "convolution", "attention")


def has_tiles(anchor: Any, target: Target) -> bool:
    return getattr(family_of(anchor, target), "name", "") in TILED


def _typical_shape(ty: Any) -> tuple[int, ...]:
    return tuple(map(typical, type_shape(ty)))


def with_tile(tile: Any, space: Space, anchor: Any, target: Target) -> Fields | None:
    """The plan that works on (rows, columns, depth) at a time, if there is one.

    Attention's rows are queries and its columns keys. It takes a head's whole depth at once, and
    where the order of sums must stay, so does its number of keys.
    """
    (rows, columns, depth), usual = tile, fields_of(space.default)
    knobs, is_attention = space.knobs, op_name(anchor) == "tessera.attention"
    keys = {"keys": columns} if is_attention and "keys" in knobs else {}
    if isinstance(target, CpuTarget):
        width, (_, height, breadth, length) = usual["vectors"] * usual["lanes"], extents(anchor)
        if is_attention:
            keys = {
                name: max(n - n % usual["key_rows"], usual["key_rows"]) for name, n in keys.items()
            }
            return usual | keys | {"panels": -(-min(rows, height) // width)}
        counts = {
            "tiles": -(-min(rows, height) // usual["rows"]),
            "panels": -(-min(columns, breadth) // width),
        }
        passes = [n for n in knobs["passes"] if n <= -(-length // depth)][::-1]
        return next((x for n in passes if space.plan(x := usual | counts | {"passes": n})), None)
    if is_attention:
        options = [
            keys | {"queries": n, "warps": rows // n} for n in knobs["queries"] if not rows % n
        ]
    else:
        block = {"rows": rows, "columns": columns, "depth": depth}
        options = [
            block | {"warps_down": a, "warps_across": b}
            for a in knobs["warps_down"]
            for b in knobs["warps_across"]
        ]
    plans = (usual | x | {"stages": n} for x in options for n in knobs["stages"])
    return min(filter(space.plan, plans), key=space.estimate, default=None)


def extents(anchor: Any) -> tuple[int, int, int, int]:
    """The batch, rows, columns and depth of a product; for attention, the columns are keys."""
    result = _typical_shape(anchor.ty)
    if op_name(anchor) == "tessera.attention":
        return result[0] * result[2], result[1], result[1], result[3]
    return (
        1,
        math.prod(result[:-1]),
        result[-1],
        int(costs.flops(anchor, _typical_shape)) // 2 // math.prod(result),
    )
