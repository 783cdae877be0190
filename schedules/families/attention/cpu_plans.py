"""The plans of attention on a CPU, and the cost model that chooses among them."""

import math
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, is_static, type_shape
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.microkernels import FMA
from tessera_tvm.schedules.cpu.register_tile import (
    MAX_STACK_BYTES,
    MAX_VECTORS,
    RowTiles,
    tile_rows,
    tile_vectors,
)
from tessera_tvm.schedules.plan import Knobs, Plan, Space, typical

_MAX_KEYS = 256  # per block
_QUERY_GROUP, _FEW_QUERIES = 16, 3


@dataclass(frozen=True)
class AttentionPlan(Plan):
    lanes: int
    vectors: int  # of queries per panel
    panels: int  # per task, at most; they share each block of keys and values
    key_rows: int  # the height of the register tile that computes scores
    value_rows: int  # the height of the register tile that accumulates the output
    keys: int  # per block
    dot: str = ""  # the name of the micro-kernel
    # A causal mask skips the same keys for this many queries, however narrow the panels are. A NaN
    # in a hidden value then reaches the same results with any number of threads.
    horizon: int = 1
    tasks: int = 0  # with symbolic sizes, the fewest tasks to aim for at run time

    PLAIN: ClassVar = dict.fromkeys(("panels", "key_rows", "value_rows", "keys"), 1)


def single_queries(queries: Dim) -> Dim:
    """Returns how many last queries are computed one by one, since they would not fill a vector.

    This decides how their sums are ordered, so it depends on no plan.
    """
    rest = ix.mod(queries, _QUERY_GROUP)
    if isinstance(rest, int):
        return rest if rest <= _FEW_QUERIES else 0
    return vec.select(rest <= _FEW_QUERIES, rest, 0)


def _sequences(call: ir.Call) -> int:
    batch, _, heads, _ = type_shape(call.ty)
    return typical(math.prod(n for n in (batch, heads) if isinstance(n, int)))


def _vector_queries(call: ir.Call) -> int:
    queries = typical(type_shape(call.ty)[1])
    return max(queries - single_queries(queries), 1)


def _fastest_width(call: ir.Call, target: CpuTarget) -> int:
    dtype, value_size = str(call.ty.dtype), type_shape(call.ty)[3]
    return tile_vectors(target, dtype, value_size, _vector_queries(call)) * target.lanes(dtype)


def panel_width(call: ir.Call, target: CpuTarget) -> int:
    """Returns the queries per panel, which are fewer than is fastest if threads would be idle.

    A mask that varies by query is packed this wide.
    """
    lanes, widest = target.lanes(str(call.ty.dtype)), _fastest_width(call, target)

    def panels(width: int) -> int:
        return _sequences(call) * ix.ceil_div(_vector_queries(call), width)

    if target.cores == 1 or panels(widest) >= 4 * target.cores:
        return widest
    widths = [x for x in range(widest, 0, -lanes) if widest % x == 0]
    enough = [x for x in widths if panels(x) >= target.cores] or [lanes]
    return min(enough, key=lambda x: ix.ceil_div(panels(x), target.cores) * (x + lanes / 2))


def _block_keys(call: ir.Call, target: CpuTarget) -> int:
    """Returns the keys per block. This orders the sums, so it must not depend on the threads."""
    (_, keys, _, key_size), value_size = type_shape(call.args[1].ty), type_shape(call.ty)[3]
    dtype, width = str(call.ty.dtype), _fastest_width(call, target)
    lanes = target.lanes(dtype)
    itemsize, rows = target.vector_bytes // lanes, tile_rows(target, width // lanes, keys)
    most = min(target.l1_bytes // 4 // width, target.l2_bytes // 4 // (key_size + value_size))
    blocks = ix.ceil_div(typical(keys), max(min(most // itemsize, _MAX_KEYS), 32))
    return ix.ceil_div(typical(keys), blocks * rows) * rows


def choose(call: ir.Call, target: CpuTarget) -> AttentionPlan:
    (_, keys, _, key_size), value_size = type_shape(call.args[1].ty), type_shape(call.ty)[3]
    dtype, block = str(call.ty.dtype), _block_keys(call, target)
    width, lanes = panel_width(call, target), target.lanes(dtype)
    micro = microkernels.for_pairs(target, dtype) if key_size % 2 == 0 and lanes > 2 else FMA
    panels = ix.ceil_div(_vector_queries(call), width)
    # A task's queries and results take a quarter of L2, unless too few would share each block.
    most = max(target.l2_bytes // 4 // (4 * (key_size + value_size)), 64) // width or 1

    def cost(size: int) -> float:
        """Estimates the time in panels. Copying the keys and values costs about half of one."""
        tasks = _sequences(call) * ix.ceil_div(panels, size)
        work = _sequences(call) * panels + tasks / 2
        idle = (-tasks % target.cores / target.cores + 0.5) * (target.cores > 1)
        return work / target.cores + idle * (size + 0.5) if tasks >= target.cores else math.inf

    adapts = not is_static(type_shape(call.ty)) and target.cores > 1
    sizes = range(1, min(most, panels) + 1)
    return AttentionPlan(
        f"the scores of {block} keys stay in a {target.l1_bytes >> 10} KB L1",
        lanes,
        width // lanes,
        max(sizes) if adapts else min(sizes, key=cost),
        tile_rows(target, width // lanes, block if isinstance(keys, int) else keys, micro),
        tile_rows(target, width // lanes, value_size, micro),
        block,
        micro.name,
        horizon=_fastest_width(call, target) if call.attrs["causal"] else 1,
        tasks=4 * target.cores if adapts else 0,
    )


def space(default: AttentionPlan, call: ir.Call, target: CpuTarget) -> Space[AttentionPlan]:
    (_, queries, _, value_size), key_size = type_shape(call.ty), type_shape(call.args[1].ty)[-1]
    knobs: Knobs = dict.fromkeys(("key_rows", "value_rows"), range(1, 13))
    knobs |= {"panels": range(1, 33), "keys": range(8, 513)}
    if call.args[-1].ty.ndim != 5:  # a packed mask has fixed the width
        knobs["vectors"] = range(1, MAX_VECTORS + 1)

    def fits(plan: AttentionPlan) -> bool:
        width, tallest = plan.vectors * plan.lanes, max(plan.key_rows, plan.value_rows)
        held = (plan.panels * width + plan.keys) * (key_size + value_size) + plan.keys * width
        return (
            (tallest + 1) * plan.vectors < target.registers
            and plan.value_rows <= value_size
            and not RowTiles(value_size, plan.value_rows).overhangs
            and held * target.vector_bytes // plan.lanes <= 2 * MAX_STACK_BYTES
            and plan.panels <= ix.ceil_div(typical(queries), width)
        )

    return Space(default, knobs, fits, ordering=("keys",))
