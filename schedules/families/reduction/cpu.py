"""Plans reductions on a CPU, and gives each the loops and the accumulator that it needs."""

from dataclasses import replace

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import op_name, reduced_axes
from tessera_tvm.ir.ops import result_dtype
from tessera_tvm.ir.types import is_float, type_shape
from tessera_tvm.schedules.common.reduced_axes import Axes, is_flat
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import loop_knobs, task_grain
from tessera_tvm.schedules.families.reduction import statistics, terms
from tessera_tvm.schedules.families.reduction.accumulators import (
    Accumulator,
    Moments,
    Together,
    Total,
)
from tessera_tvm.schedules.families.reduction.cpu_loops import (
    Across,
    Along,
    ReductionPlan,
    has_short_rows,
)
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Knobs, Space

_BUNDLE = 8
_COMPUTED_BUNDLE = 4  # a fused producer is emitted once for each term of a bundle
_LONGEST_CHAIN = 16  # of bundles that are summed in float32


def _axes_of(call: ir.Call, merges: bool = True) -> Axes:
    return Axes(type_shape(call.args[0].ty), reduced_axes(call), merges)


def _choose(call: ir.Call, target: CpuTarget) -> ReductionPlan:
    axes, dtype = _axes_of(call), result_dtype(call)
    lanes, grain = target.lanes(dtype), task_grain(target)
    if target.strict:
        reason = "strict numerics need the terms to be combined in order"
        return ReductionPlan(reason, 1 if axes.along else lanes, grain)
    if not is_float(dtype) and op_name(call) in ("max", "min") and not has_short_rows(axes):
        lanes = target.vector_bytes // numpy_dtype(dtype).itemsize  # these are never widened
    contiguous = "the terms of a result" if axes.along else "neighbouring results"
    return ReductionPlan(f"{contiguous} are contiguous", lanes, grain, _BUNDLE, split=True)


def _space(default: ReductionPlan, call: ir.Call, target: CpuTarget) -> Space[ReductionPlan]:
    knobs: Knobs = {"bundle": (1, 2, 4, 8), "split": (False, True)}
    ordering = [*knobs, "lanes"] if _axes_of(call).along else [*knobs]
    return Space(default, loop_knobs(call, target) | knobs, ordering=ordering)


def _accumulator(kernel: CpuKernel, plan: ReductionPlan, axes: Axes) -> Accumulator:
    if op_name(kernel.call) == statistics.MOMENTS.name:
        return Moments(kernel.e, axes.terms)
    if op_name(kernel.call) == statistics.EXTREMA.name:
        return Together([Total(kernel, kind, kernel.dtype) for kind in ("min", "max")])
    spec, lanes = terms.of(kernel.call), plan.lanes if axes.along else 1
    longest = _LONGEST_CHAIN * plan.bundle if plan.bundle > 1 else terms.LONGEST_FLOAT32_SUM
    dtype = terms.accumulator(kernel, spec, lanes, longest)
    return Total(kernel, op_name(kernel.call), dtype, spec.divisor)


def _emit(kernel: CpuKernel, plan: ReductionPlan) -> None:
    (source,), merged = kernel.call.args, _axes_of(kernel.call)
    flat = is_flat(kernel.graph, source, [axis - source.ty.ndim for axis in merged.row_axes])
    axes = _axes_of(kernel.call, flat and (merged.along or kernel.padding is None))
    if source not in kernel.memory:
        plan = replace(plan, bundle=min(plan.bundle, _COMPUTED_BUNDLE))
    (Along if axes.along else Across)(kernel, plan, axes, _accumulator(kernel, plan, axes)).emit()


IMPLEMENTATION = Implementation(ReductionPlan, _choose, _emit, _space)
