"""The plan and the indexing of GPU kernels in which each thread takes a few elements."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.types import Dim, Shape, numel, type_shape
from tessera_tvm.schedules.common import Index, ix
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.gpu.emitter import (
    THREADS,
    GpuEmitter,
    GpuKernel,
    dividing_lanes,
    max_lanes,
)
from tessera_tvm.schedules.plan import Knobs, Plan, Space, powers_of_two, typical


@dataclass(frozen=True)
class ThreadPlan(Plan):
    threads: int = THREADS  # per block
    lanes: int = 1  # consecutive elements per thread, at most

    PLAIN: ClassVar = {"lanes": 1}


def choose_threads(call: ir.Call, target: GpuTarget) -> ThreadPlan:
    if typical(numel(type_shape(ops.result_types(call)[0]))) < target.sms * THREADS:
        return ThreadPlan("too few elements to give each thread several")
    return ThreadPlan(
        "each thread makes the widest accesses", lanes=max_lanes(ops.result_dtype(call))
    )


def thread_knobs(target: GpuTarget) -> Knobs:
    return {"threads": powers_of_two(target.warp, target.max_threads), "lanes": powers_of_two(1, 8)}


def with_thread_plan(
    emit: Callable[[GpuKernel, ThreadPlan], None], ordering: Sequence[str] = ()
) -> Implementation[ThreadPlan, GpuTarget]:
    """Returns the implementation for an emitter that needs no other plan than a `ThreadPlan`."""
    return Implementation(
        ThreadPlan,
        choose_threads,
        emit,
        lambda plan, _, target: Space(plan, thread_knobs(target), ordering=ordering),
    )


class Chunks:
    """Cuts a shape into `count` vectors of at most `most` lanes, along its last `axes` axes."""

    def __init__(self, shape: Shape, most: int, axes: int = 1) -> None:
        self.shape, self.axes = shape, axes
        length = numel(shape[max(len(shape) - axes, 0) :])
        self.lanes = dividing_lanes(most, length)
        self.per_row = ix.div(length, self.lanes)
        self.count = ix.div(numel(shape), self.lanes)

    def index(self, e: GpuEmitter, number: Dim) -> Index:
        row = e.let(ix.div(number, self.per_row), "row")
        column = e.let(ix.mul(ix.mod(number, self.per_row), self.lanes), "column")
        return Index.in_row(self.shape, row, ix.lanes_at(column, self.lanes, True), self.axes)
