"""The `factorization` family: LU, Cholesky and triangular solves on a CPU."""

from tvm import ir

from tessera_tvm.ir import ops
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, numel
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.families.factorization.operators import (
    CHOLESKY,
    LU,
    SOLVE_TRIANGULAR,
    reference,
)
from tessera_tvm.schedules.family import Family, ShapeOf


def _flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    count, rows, columns = shape_of(ops.result_types(call)[0])
    if op_name(call) == LU.name:
        steps = ix.min(rows, columns)
        return count * steps * steps * (3 * (rows + columns - steps) - steps) // 3
    is_third = op_name(call) == CHOLESKY.name or call.attrs["tril"]
    return numel((count, rows, rows, columns)) // (3 if is_third else 1)


FACTORIZATION = Family(
    "factorization",
    [LU.name, CHOLESKY.name, SOLVE_TRIANGULAR.name],
    cpu=f"{__name__}.cpu",
    accepts=lambda call, target: not target.strict,
    reference=reference,
    flops=_flops,
)
