"""The `matmul`, `skinny_matmul`, `mlp` and `convolution` families, which are computed as GEMMs.

Their anchors exist only in Schedule IR. `pack_weights` makes those of a CPU, and `tile_products`
the tiled ones for a GPU. Calls that those leave go to the `window` family.
"""

from dataclasses import replace

from tvm import ir

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.ir.types import Dim, numel, tensor_type
from tessera_tvm.schedules.families.gemm import cpu, cpu_mlp, cpu_skinny, operators
from tessera_tvm.schedules.families.gemm.operators import group_of
from tessera_tvm.schedules.families.gemm.problem import elements_along_k
from tessera_tvm.schedules.families.gemm.strided import StridedGemm
from tessera_tvm.schedules.family import Family, ShapeOf


def _math_dtype(call: ir.Call) -> str:
    widens = operators.is_strided(call) or (operators.is_packed(call) and group_of(call) == 1)
    return str((call if widens else call.args[1]).ty.dtype)


def _flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    if operators.is_strided(call):
        (k,) = shape_of(tensor_type([StridedGemm(call).k], "bool"))
    else:
        k = elements_along_k(call, shape_of)
    return 2 * numel(shape_of(call.ty)) * k


def _accepts(call: ir.Call, target: Target) -> bool:
    is_for_cpu = operators.is_packed(call) or operators.is_strided(call)
    return is_for_cpu == isinstance(target, CpuTarget)


MATMUL = Family(
    "matmul",
    [operators.PACKED_MATMUL.name, operators.STRIDED_MATMUL.name, operators.TILED_MATMUL.name],
    cpu=cpu.IMPLEMENTATION,
    gpu=f"{__name__}.gpu",
    accepts=_accepts,
    inlined=(),
    flops=_flops,
    math_dtype=_math_dtype,
)
CONVOLUTION = replace(
    MATMUL, name="convolution", anchors=[operators.PACKED_CONV.name, operators.TILED_CONV.name]
)
SKINNY_MATMUL = replace(
    MATMUL,
    name="skinny_matmul",
    anchors=[operators.SKINNY_MATMUL.name],
    cpu=cpu_skinny.IMPLEMENTATION,
    gpu=None,
)
MLP = Family(
    "mlp", [operators.MLP.name], cpu=cpu_mlp.IMPLEMENTATION, inlined=(), flops=cpu_mlp.flops
)
