"""The attention family: its default plan, and which of its schedules carries a plan out."""

from __future__ import annotations

import math
from typing import Any

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import is_static, type_shape
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.cpu import decoding, dots
from tessera_tvm.schedules.cpu.bf16_attention import Paired
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.flash_attention import AttentionPlan, Blockwise
from tessera_tvm.schedules.cpu.tile import tile_rows, tile_vectors
from tessera_tvm.schedules.family import Family, typical

_MOST_FEATURES = 512  # a head's state lives on the stack


def panel_width(call: Any, target: CpuTarget) -> int:
    """Queries to a panel. A mask that varies by query is packed this wide."""
    _, queries, _, features = type_shape(call.ty)
    dtype = str(call.ty.dtype)
    return tile_vectors(target, dtype, features, queries) * target.lanes(dtype)


def choose(call: Any, target: CpuTarget) -> AttentionPlan:
    batch, queries, heads, features = type_shape(call.ty)
    _, keys, _, depth = type_shape(call.args[1].ty)
    width, lanes = panel_width(call, target), target.lanes(str(call.ty.dtype))
    pairs = str(call.ty.dtype) == "bfloat16" and target.bfloat16_dot and depth % 2 == 0
    dot = dots.best_dot(target, "bfloat16") if pairs and lanes > 2 else ""
    key_rows = tile_rows(target, width // lanes, keys, dot)
    # A block of keys or of values, its scores, and one panel of queries or results share L1.
    widest = max(depth, features)
    fitting = max((target.l1_bytes // 4 - widest * width) // (widest + width), 32)
    blocks = ix.ceil_div(typical(keys), fitting)
    block = ix.ceil_div(ix.ceil_div(typical(keys), blocks), key_rows) * key_rows
    panels = ix.ceil_div(typical(queries), width)
    sequences = math.prod(n for n in (batch, heads) if isinstance(n, int))
    most = max(target.l2_bytes // 4 // (4 * width * (depth + features)), 1)
    tasks = max(
        ix.ceil_div(panels, most), min(ix.ceil_div(4 * target.cores, typical(sequences)), panels)
    )
    return AttentionPlan(
        f"{block} keys and their scores fit a {target.l1_bytes >> 10} KB L1",
        lanes,
        width // lanes,
        ix.ceil_div(panels, tasks),
        key_rows,
        tile_rows(target, width // lanes, features, dot),
        block,
        dot,
    )


def emit(kernel: CpuKernel, plan: AttentionPlan) -> None:
    queries, schedule = kernel.shape[1], Paired if plan.dot else Blockwise
    if not isinstance(queries, int):
        with kernel.e.when(queries <= decoding.FEW_QUERIES):
            decoding.emit(kernel, plan.lanes)
        with kernel.e.otherwise():
            schedule(kernel, plan).emit()
    elif queries <= decoding.FEW_QUERIES:
        decoding.emit(kernel, plan.lanes)
    else:
        schedule(kernel, plan).emit()


def _takes(call: Any, target: CpuTarget) -> bool:
    features = [type_shape(operand.ty)[-1] for operand in call.args[1:3]]
    return is_static(features) and all(0 < n <= _MOST_FEATURES for n in features)


ATTENTION = Family(
    "attention", ("tessera.attention",), AttentionPlan, choose, emit, (0, 1, 2), takes=_takes
)
