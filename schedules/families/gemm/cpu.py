"""The CPU implementation of the `matmul` and `convolution` families."""

from collections.abc import Sequence

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.gemm import cpu_plans, cpu_skinny
from tessera_tvm.schedules.families.gemm.cpu_packed import PackedEmitter
from tessera_tvm.schedules.families.gemm.cpu_plans import GemmPlan
from tessera_tvm.schedules.families.gemm.cpu_strided import StridedEmitter
from tessera_tvm.schedules.families.gemm.operators import group_of, is_strided
from tessera_tvm.schedules.families.gemm.problem import PackedGemm, typical_sizes
from tessera_tvm.schedules.families.gemm.strided import StridedGemm
from tessera_tvm.schedules.family import Implementation, PackedOperand, Tiling
from tessera_tvm.schedules.plan import Space, fields_of, typical


def _packed_operand(call: ir.Call, target: CpuTarget) -> PackedOperand | None:
    if is_strided(call):
        return None
    gemm, group = PackedGemm(call), group_of(call)
    matrix = (*gemm.right_batch, gemm.right[-2], gemm.n * group)
    return PackedOperand(call.args[1], matrix, target.lanes(str(call.ty.dtype)) * group)


def _typical_sizes(call: ir.Call) -> tuple[int, int, int]:
    if not is_strided(call):
        return typical_sizes(call)
    gemm = StridedGemm(call)
    return typical(gemm.batch) * typical(gemm.m), typical(gemm.n), typical(gemm.k)


def _fit_tile(tile: Sequence[int], space: Space[GemmPlan], call: ir.Call) -> Fields | None:
    """Rounds M and N up to whole register tiles, and takes as many passes as K needs or fewer."""
    (m, n, k), default = _typical_sizes(call), space.default
    fields = fields_of(default) | {
        "tiles": ix.ceil_div(min(tile[0], m), default.rows),
        "panels": ix.ceil_div(min(tile[1], n), default.vectors * default.lanes),
    }
    counts = [n for n in range(ix.ceil_div(k, tile[2]), 0, -1) if n in space.knobs["passes"]]
    return next(filter(space.plan, (fields | {"passes": n} for n in counts)), None)


def _elements_read(plan: GemmPlan, call: ir.Call) -> int:
    (m, n, k), width = _typical_sizes(call), plan.panels * plan.vectors * plan.lanes
    return k * (m * ix.ceil_div(n, width) + n * ix.ceil_div(m, plan.tiles * plan.rows))


def _emit(kernel: CpuKernel, plan: GemmPlan) -> None:
    if not is_strided(kernel.call):
        PackedEmitter(kernel, plan).emit()
    elif cpu_skinny.suits_single_row(kernel):
        with kernel.e.when(vec.equal(StridedGemm(kernel.call).m, 1)):
            cpu_skinny.emit_single_row(kernel, plan.lanes, plan.parallel)
        with kernel.e.otherwise():
            StridedEmitter(kernel, plan).emit()
    else:
        StridedEmitter(kernel, plan).emit()


IMPLEMENTATION = Implementation(
    GemmPlan,
    cpu_plans.choose,
    _emit,
    cpu_plans.space,
    key=lambda call, target: cpu_plans.gemm_of(call).key(target),
    tiling=Tiling(_fit_tile, _elements_read),
    packed_operand=_packed_operand,
)
