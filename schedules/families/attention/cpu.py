"""The plans of attention on a CPU, and the choice among its three emitters."""

import math
from collections.abc import Sequence

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.types import Dim, is_static, numel, type_shape
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.microkernels import FMA
from tessera_tvm.schedules.cpu.register_tile import (
    MAX_STACK_BYTES,
    MAX_VECTORS,
    tile_rows,
    tile_vectors,
)
from tessera_tvm.schedules.families.attention import cpu_decode, operator
from tessera_tvm.schedules.families.attention.cpu_bf16 import Bf16FlashAttention
from tessera_tvm.schedules.families.attention.cpu_flash import AttentionPlan, FlashAttention
from tessera_tvm.schedules.family import Implementation, Tiling
from tessera_tvm.schedules.plan import Knobs, Space, fields_of, typical

_MAX_HEAD_SIZE = 512  # a head's state lives on the stack
_MAX_KEYS = 256
_QUERY_GROUP, _FEW_QUERIES = 16, 3


def _single_queries(queries: Dim) -> Dim:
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
    return max(queries - _single_queries(queries), 1)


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
    widths = range(widest, 0, -lanes)
    return min(widths, key=lambda x: ix.ceil_div(panels(x), target.cores) * (x + lanes / 2))


def _block_keys(call: ir.Call, target: CpuTarget) -> int:
    """Returns the keys per block. This orders the sums, so it must not depend on the threads."""
    (_, keys, _, key_size), value_size = type_shape(call.args[1].ty), type_shape(call.ty)[3]
    dtype, width = str(call.ty.dtype), _fastest_width(call, target)
    itemsize, rows = (
        target.vector_bytes // target.lanes(dtype),
        tile_rows(target, width // target.lanes(dtype), keys),
    )
    most = min(target.l1_bytes // 2 // width, target.l2_bytes // 4 // (key_size + value_size))
    blocks = ix.ceil_div(typical(keys), max(min(most // itemsize, _MAX_KEYS), 32))
    return ix.ceil_div(typical(keys), blocks * rows) * rows


def _choose(call: ir.Call, target: CpuTarget) -> AttentionPlan:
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
        return work / target.cores + idle * (size + 0.5)

    return AttentionPlan(
        f"the scores of {block} keys stay in a {target.l1_bytes >> 10} KB L1",
        lanes,
        width // lanes,
        min(range(1, min(most, panels) + 1), key=cost),
        tile_rows(target, width // lanes, block if isinstance(keys, int) else keys, micro),
        tile_rows(target, width // lanes, value_size, micro),
        block,
        micro.name,
    )


def _space(default: AttentionPlan, call: ir.Call, target: CpuTarget) -> Space[AttentionPlan]:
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
            and held * target.vector_bytes // plan.lanes <= 2 * MAX_STACK_BYTES
            and plan.panels <= ix.ceil_div(typical(queries), width)
        )

    return Space(default, knobs, fits, ordering=("keys",))


def _fit_tile(tile: Sequence[int], space: Space[AttentionPlan], call: ir.Call) -> Fields:
    """Finds a plan for the tile (queries, keys, unused). Keys count only if sums may reorder."""
    default, queries = space.default, min(tile[0], typical(type_shape(call.ty)[1]))
    fields = fields_of(default) | {"panels": ix.ceil_div(queries, default.vectors * default.lanes)}
    if "keys" in space.knobs:
        fields["keys"] = max(tile[1] // default.key_rows, 1) * default.key_rows
    return fields


def _emit(kernel: CpuKernel, plan: AttentionPlan) -> None:
    e, (batch, queries, heads, _) = kernel.e, kernel.shape
    flash = (Bf16FlashAttention if plan.dot else FlashAttention)(kernel, plan)
    singles, span = e.let(_single_queries(queries), "singles"), plan.panels * flash.width
    together = e.let(queries - singles, "together")
    blocks = e.let(ix.ceil_div(together, span), "blocks")
    grid = (batch, heads, ix.add(blocks, singles))
    with e.range(numel(grid), "task", parallel=True) as task:
        item, head, part = (e.let(c) for c in ix.unravel(task, grid))
        if not isinstance(blocks, int) or blocks:
            with e.when(ix.expr(part) < blocks):
                # Under a causal mask the last queries take longest, so they start first.
                first = e.let(ix.mul(blocks - 1 - part, span), "first_query")
                flash.attend(item, head, first, e.let(ix.min(together - first, span), "queries"))
        if not isinstance(singles, int) or singles:
            with e.when(ix.expr(part) >= blocks):
                cpu_decode.attend(kernel, plan.lanes, item, head, e.let(together + part - blocks))


def accepts(call: ir.Call) -> bool:
    sizes = [type_shape(operand.ty)[-1] for operand in call.args[1:3]]
    return is_static(sizes) and all(0 < n <= _MAX_HEAD_SIZE for n in sizes)


IMPLEMENTATION = Implementation(
    AttentionPlan,
    _choose,
    _emit,
    _space,
    key=operator.tuning_key,
    tiling=Tiling(
        _fit_tile, lambda x, call: operator.elements_read(call, x.panels * x.vectors * x.lanes)
    ),
)
