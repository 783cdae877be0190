"""Reductions on a GPU, with a group of threads for each result."""

from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.types import Dim, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.common.kernel import Reader
from tessera_tvm.schedules.families.reduction import terms
from tessera_tvm.schedules.families.reduction.terms import Terms
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.gpu.emitter import (
    THREADS,
    GpuKernel,
    dividing_lanes,
    in_bounds,
    max_lanes,
    next_power_of_two,
)
from tessera_tvm.schedules.gpu.threads import Chunks, ThreadPlan, thread_knobs
from tessera_tvm.schedules.plan import Space, powers_of_two, typical

_MIN_STEPS = 4  # per thread; with fewer, combining the threads' parts costs more than it saves


@dataclass(frozen=True)
class ReductionPlan(ThreadPlan):
    splits: int = 1  # threads that share a result
    along: bool = False  # whether adjacent threads and lanes take adjacent terms, or results

    PLAIN: ClassVar = {"lanes": 1, "splits": 1}


def _choose(call: ir.Call, target: GpuTarget) -> ReductionPlan:
    spec, lanes = terms.of(call), max_lanes(str(call.ty.dtype))
    results, count = typical(numel(type_shape(call.ty))), typical(numel(spec.extents))
    idle = next_power_of_two(target.sms * 1024 // results)  # threads available per result
    if target.strict:
        return ReductionPlan("strict numerics need the terms to be combined in order", THREADS, 1)
    if spec.contiguous:
        steps = next_power_of_two(ix.ceil_div(count, dividing_lanes(lanes, spec.extents[-1])))
        splits = max(min(steps, target.warp), min(idle, steps // _MIN_STEPS, 1024))
        reason = "the terms of a result are contiguous"
        return ReductionPlan(reason, max(splits, THREADS), lanes, splits, along=True)
    splits = min(idle, next_power_of_two(count // (4 * _MIN_STEPS)), 32)
    lanes = lanes if idle == 1 else 1
    return ReductionPlan("neighbouring results are contiguous", THREADS, lanes, splits)


def _space(default: ReductionPlan, call: ir.Call, target: GpuTarget) -> Space[ReductionPlan]:
    knobs = thread_knobs(target) | {"splits": powers_of_two(1, target.max_threads)}
    ordering = ("splits", "lanes") if default.along else ("splits",)
    return Space(default, knobs, lambda plan: plan.splits <= plan.threads, ordering)


def _partial(kernel: GpuKernel, plan: ReductionPlan, spec: Terms, at: Index, part: Dim) -> Vector:
    """Reduces one thread's share of the terms."""
    e, lanes = kernel.e, dividing_lanes(plan.lanes, spec.extents[-1]) if plan.along else 1
    dtype = terms.accumulator(kernel, spec, plan.splits * lanes)
    width = max(lanes, ix.lane_count(at.flat))
    total = e.register(vec.splat(vec.number(spec.identity, dtype), width))
    extents = (*spec.extents[:-1], ix.div(spec.extents[-1], lanes))

    def add(*step: Coord) -> None:
        last = ix.lanes_at(ix.mul(step[-1], lanes), lanes, aligned=True)
        term = vec.cast(spec.term(Reader(kernel), at.coords, [*step[:-1], last]), dtype)
        total.set(spec.combine(total.get(), e.keep(vec.splat(term, width))))

    if plan.splits == 1:
        with e.ranges(extents, "step") as step:
            add(*step)
    else:
        with e.range(ix.ceil_div(numel(extents) - part, plan.splits), "turn") as turn:
            add(*ix.unravel(e.let(turn * plan.splits + part, "step"), extents))
    return e.reduce_lanes(total.get(), spec.combine) if plan.along else total.get()


def _emit(kernel: GpuKernel, plan: ReductionPlan) -> None:
    e, spec = kernel.e, terms.of(kernel.call)
    chunks = Chunks(kernel.shape, 1 if plan.along or plan.splits > 1 else plan.lanes)
    results = plan.threads // plan.splits  # per block
    with e.launch(ix.ceil_div(chunks.count, results), plan.threads) as block:
        if plan.along:
            slot, part = ix.div(e.thread, plan.splits), ix.mod(e.thread, plan.splits)
        else:
            part, slot = ix.div(e.thread, results), ix.mod(e.thread, results)
        number = e.let(ix.add(block * results, slot), "result")
        # Threads past the end repeat the last result, since all must reach the barriers.
        at = chunks.index(e, e.let(ix.max(ix.min(number, chunks.count - 1), 0)))
        total = _partial(kernel, plan, spec, at, part)
        if plan.along:
            total = e.block_reduce(total, plan.splits, spec.combine)
        elif plan.splits > 1:
            total = e.shared_reduce(total, 1, slot, results, plan.splits, spec.combine)
        leads = vec.equal(part, 0) if plan.splits > 1 else None
        with e.when_all(leads, in_bounds(number, chunks.count, results)):
            kernel.write(at, terms.result(kernel, spec, total))


IMPLEMENTATION = Implementation(ReductionPlan, _choose, _emit, _space)
