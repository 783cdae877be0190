"""The `matmul` and `convolution` families, both of which are computed as GEMMs.

Their anchors exist only in Schedule IR. `pack_weights` makes the packed ones for a CPU, and
`tile_products` the tiled ones for a GPU. Calls that those leave go to the `window` family.
"""

from dataclasses import replace

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import numel
from tessera_tvm.schedules.families.gemm import cpu, gpu, operators
from tessera_tvm.schedules.families.gemm.operators import group_of
from tessera_tvm.schedules.families.gemm.problem import elements_along_k
from tessera_tvm.schedules.family import Family


def _math_dtype(call: ir.Call) -> str:
    widens = operators.is_packed(call) and group_of(call) == 1
    return str((call if widens else call.args[1]).ty.dtype)


MATMUL = Family(
    "matmul",
    [operators.PACKED_MATMUL.name, operators.TILED_MATMUL.name],
    cpu=cpu.IMPLEMENTATION,
    gpu=gpu.IMPLEMENTATION,
    accepts=lambda call, target: operators.is_packed(call) == isinstance(target, CpuTarget),
    inlined=(),
    flops=lambda call, shape: 2 * numel(shape(call.ty)) * elements_along_k(call, shape),
    math_dtype=_math_dtype,
)
CONVOLUTION = replace(
    MATMUL, name="convolution", anchors=[operators.PACKED_CONV.name, operators.TILED_CONV.name]
)
