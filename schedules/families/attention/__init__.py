"""The `attention` family: flash attention on CPUs and GPUs."""

from tvm import ir

from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.schedules.families.attention import cpu, operator
from tessera_tvm.schedules.families.attention.operator import FILLED, fused_attention
from tessera_tvm.schedules.family import Family

__all__ = ["ATTENTION", "FILLED", "fused_attention"]


def _accepts(call: ir.Call, target: Target) -> bool:
    if not isinstance(target, GpuTarget):
        return cpu.accepts(call)
    from tessera_tvm.schedules.families.attention import gpu

    return gpu.accepts(call, target)


ATTENTION = Family(
    "attention",
    [operator.OPERATOR.name],
    cpu=cpu.IMPLEMENTATION,
    gpu=f"{__name__}.gpu",
    accepts=_accepts,
    reference=operator.reference,
    parse=operator.parse,
    inlined=(0, 1, 2),
    flops=operator.flops,
)
