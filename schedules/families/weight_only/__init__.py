"""The `quantized_matmul` family: float32 activations times 8-bit or 4-bit weights, on a CPU.

Each row of activations is rounded to 16-bit integers, so that integer dot products do the work.
`passes/schedule/weight_only.py` packs the weights of the calls that this family accepts.
"""

from tvm import ir

from tessera_tvm.base.target import Target
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, numel, type_shape
from tessera_tvm.ir.weight_only import QUANTIZED_MATMUL as MATMUL
from tessera_tvm.ir.weight_only import QUANTIZED_TAKE as TAKE
from tessera_tvm.schedules.families.weight_only.operators import (
    PACKED_QUANTIZED_MATMUL,
    QuantizedGemm,
    reference,
)
from tessera_tvm.schedules.family import Family, ShapeOf

# A whole row's sum must fit 32 bits, so a longer row would keep too few bits of each element.
MAX_K = 1 << 16


def _accepts(call: ir.Call, target: Target) -> bool:
    if op_name(call) == PACKED_QUANTIZED_MATMUL.name:
        return True
    k, n = type_shape(call.args[1].ty)
    return 0 < k <= MAX_K and n > 0


def _flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    if op_name(call) == TAKE.name:
        return numel(shape_of(call.ty))
    matrices = 1 if op_name(call) == MATMUL.name else QuantizedGemm(call).matrices
    return 2 * matrices * numel(shape_of(call.ty)) * shape_of(call.args[0].ty)[-1]


QUANTIZED_MATMUL = Family(
    "quantized_matmul",
    [MATMUL.name, TAKE.name, PACKED_QUANTIZED_MATMUL.name],
    cpu=f"{__name__}.cpu",
    accepts=_accepts,
    reference=reference,
    inlined=(0,),
    flops=_flops,
    math_dtype=lambda call: "int8",
)
