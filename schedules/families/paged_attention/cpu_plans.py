"""The plan of paged attention on a CPU."""

from dataclasses import dataclass

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.schedules.cpu.register_tile import tile_rows, tile_vectors
from tessera_tvm.schedules.families.attention.cpu_plans import AttentionPlan
from tessera_tvm.schedules.families.paged_attention.operator import Layer
from tessera_tvm.schedules.plan import TYPICAL_SIZE

_DECODE_VECTORS = 4


@dataclass(frozen=True)
class PagedPlan(AttentionPlan):
    """The fields of flash attention, for prompts, and the register tile for a few queries."""

    decode_rows: int = 1  # queries, at most
    decode_vectors: int = 1  # of features


def choose(call: ir.Call, target: CpuTarget) -> PagedPlan:
    layer, dtype = Layer(call), str(call.ty.dtype)
    lanes, vectors = (
        target.lanes(dtype),
        tile_vectors(target, dtype, layer.value_size, TYPICAL_SIZE),
    )
    width, itemsize = vectors * lanes, target.vector_bytes // lanes
    key_rows = tile_rows(target, vectors, TYPICAL_SIZE)
    keys = max(min(target.l1_bytes // 2 // itemsize // width, 128) // key_rows, 1) * key_rows
    held = itemsize * (layer.key_size + layer.value_size) * width
    return PagedPlan(
        f"the scores of {keys} keys stay in L1, and a few queries read each page once, in place",
        lanes,
        vectors,
        max(target.l2_bytes // 2 // held, 1),
        key_rows,
        tile_rows(target, vectors, layer.value_size),
        keys,
        tasks=4 * target.cores,
        decode_rows=(target.registers - 1) // _DECODE_VECTORS - 1,
        decode_vectors=_DECODE_VECTORS,
    )
