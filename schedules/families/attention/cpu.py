"""The plans of attention on a CPU, and the choice among its three emitters."""

import math
from collections.abc import Sequence

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.types import is_static, type_shape
from tessera_tvm.schedules.common import ix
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


def panel_width(call: ir.Call, target: CpuTarget) -> int:
    """Returns the queries per panel. A mask that varies by query is packed this wide."""
    _, queries, _, value_size = type_shape(call.ty)
    dtype = str(call.ty.dtype)
    return tile_vectors(target, dtype, value_size, queries) * target.lanes(dtype)


def _choose(call: ir.Call, target: CpuTarget) -> AttentionPlan:
    batch, queries, heads, value_size = type_shape(call.ty)
    _, keys, _, key_size = type_shape(call.args[1].ty)
    dtype = str(call.ty.dtype)
    width, lanes = panel_width(call, target), target.lanes(dtype)
    micro = microkernels.best(target, dtype, dtype) if key_size % 2 == 0 and lanes > 2 else FMA
    key_rows = tile_rows(target, width // lanes, keys, micro)
    # A block of keys or of values, its scores, and one panel of queries or results share L1.
    widest = max(key_size, value_size)
    l1_keys = max((target.l1_bytes // 4 - widest * width) // (widest + width), 32)
    blocks = ix.ceil_div(typical(keys), l1_keys)
    block = ix.ceil_div(ix.ceil_div(typical(keys), blocks), key_rows) * key_rows
    panels = ix.ceil_div(typical(queries), width)
    sequences = math.prod(n for n in (batch, heads) if isinstance(n, int))
    most = max(target.l2_bytes // 4 // (4 * width * (key_size + value_size)), 1)
    for_all_cores = min(ix.ceil_div(4 * target.cores, typical(sequences)), panels)
    tasks = max(ix.ceil_div(panels, most), for_all_cores)
    return AttentionPlan(
        f"{block} keys and their scores fit a {target.l1_bytes >> 10} KB L1",
        lanes,
        width // lanes,
        ix.ceil_div(panels, tasks),
        key_rows,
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
            and plan.keys % plan.key_rows == 0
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
    queries, emitter = kernel.shape[1], Bf16FlashAttention if plan.dot else FlashAttention
    if not isinstance(queries, int):
        with kernel.e.when(queries <= cpu_decode.FEW_QUERIES):
            cpu_decode.emit(kernel, plan.lanes)
        with kernel.e.otherwise():
            emitter(kernel, plan).emit()
    elif queries <= cpu_decode.FEW_QUERIES:
        cpu_decode.emit(kernel, plan.lanes)
    else:
        emitter(kernel, plan).emit()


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
