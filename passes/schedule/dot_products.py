"""Chooses a CPU GEMM's micro-kernel, and gives 8-bit activations the dtype that it takes."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.graph import with_args
from tessera_tvm.ir.types import Value, is_static, working_dtype
from tessera_tvm.ir.windows import CONVOLUTIONS
from tessera_tvm.passes.context import context
from tessera_tvm.passes.quantization.integers import Quantized, integer_gemm, supports_integer_gemm
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.microkernels import FMA, MicroKernel


def _is_within(weights: Value, largest: int) -> bool:
    known = evaluate.constant_value(weights)
    if known is None:
        return False
    return bool(-largest <= known.min(initial=0) and known.max(initial=0) <= largest)


def _fastest(call: ir.Call, left_dtypes: tuple[str, ...]) -> MicroKernel:
    """A dot product needs static weight sizes and no groups, and accumulates in 32 bits."""
    target, weights = context().target, call.args[1]
    assert isinstance(target, CpuTarget)
    if not is_static(shape(weights)) or getattr(call.attrs, "groups", 1) != 1:
        return FMA

    def fits(micro: MicroKernel) -> bool:
        return (
            micro.dtypes[0] in left_dtypes
            and micro.dtypes[1] == dtype(weights)
            and working_dtype(dtype(call)) == micro.accumulator
            and (micro.largest_weight is None or _is_within(weights, micro.largest_weight))
        )

    return next(filter(fits, microkernels.available(target)), FMA)


def microkernel_for(call: ir.Call) -> MicroKernel:
    """Returns the fastest micro-kernel that takes a matmul's or a convolution's operands."""
    return _fastest(call, (dtype(call.args[0]),))


@rule("matmul", *CONVOLUTIONS)
def convert_activations(call: ir.Call) -> Value | None:
    """Converts uint8 activations for a CPU that has no dot product of unsigned and signed bytes."""
    left, weights = call.args
    if dtype(left) != "uint8" or not supports_integer_gemm(call):
        return None
    match _fastest(call, ("uint8", "int8", "int16")).dtypes:
        case ("int16", _):
            return with_args(call, R.astype(left, "int16"), weights)
        case ("int8", _):
            return integer_gemm(call, Quantized(left), Quantized(weights), "int32", "int8")
    return None
