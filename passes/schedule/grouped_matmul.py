"""Packs the weights of a grouped matmul, as its CPU kernel reads them."""

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.frontends.ops.promotion import widen
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.families.grouped_matmul import grouped_matmul, is_packed, panel_width


@rule(grouped_matmul.name, required=True)
def pack_groups(call: ir.Call) -> Value | None:
    (x, weights, ends), target = call.args, context().target
    if is_packed(call) or not isinstance(target, CpuTarget):
        return None
    columns = shape(weights)[2]
    panels = movement.PACK(weights, width=panel_width(target, dtype(call), columns))
    return grouped_matmul(widen(x), panels, ends, columns=columns)
