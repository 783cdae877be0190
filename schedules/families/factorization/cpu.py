"""Divides a batch of factorizations between threads and lanes."""

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import is_one
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.factorization import plans
from tessera_tvm.schedules.families.factorization.blocked import Blocked
from tessera_tvm.schedules.families.factorization.operators import (
    CHOLESKY,
    LU,
)
from tessera_tvm.schedules.families.factorization.plans import FactorPlan
from tessera_tvm.schedules.families.factorization.small import Small
from tessera_tvm.schedules.family import Implementation

# Threads take whole matrices if there is one for every so many rows, which is as much parallelism
# as the panels of one matrix offer.
_ROWS_PER_MATRIX = 32


def _run(algorithms: Blocked | Small) -> None:
    name = op_name(algorithms.kernel.call)
    if name == LU.name:
        algorithms.lu()
    elif name == CHOLESKY.name:
        algorithms.cholesky()
    else:
        algorithms.solve_triangular()


def _emit(kernel: CpuKernel, plan: FactorPlan) -> None:
    e, (count, rows, columns) = kernel.e, kernel.shape
    cost = rows * columns * (1 + ix.div(rows, plan.lanes))
    if plan.across:
        with e.tasks(ix.ceil_div(count, plan.lanes), plan.lanes * cost, plan.grain) as group:
            _run(Small(kernel, plan.lanes, ix.mul(group, plan.lanes)))
        return

    def by_matrix() -> None:
        with e.tasks(count, cost, plan.grain) as matrix:
            _run(Blocked(kernel, plan, matrix, grain=0))

    def by_panel() -> None:
        with e.range(count, "matrix") as matrix:
            _run(Blocked(kernel, plan, matrix, plan.grain))

    surplus = 0 if is_one(count) else count * _ROWS_PER_MATRIX - ix.max(rows, columns)
    if isinstance(surplus, int):
        return by_matrix() if surplus > 0 else by_panel()
    with e.when(surplus > 0):
        by_matrix()
    with e.otherwise():
        by_panel()


IMPLEMENTATION = Implementation(FactorPlan, plans.choose, _emit, plans.space)
