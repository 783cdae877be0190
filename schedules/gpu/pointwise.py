"""Kernels with a thread for each few elements: elementwise chains, gathers, concatenations and
run-time checks.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.types import Dim, Shape, is_empty, numel, type_shape
from tessera_tvm.schedules.common import casts
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common.index import Index
from tessera_tvm.schedules.family import Family, Plan, typical
from tessera_tvm.schedules.gpu.emitter import THREADS, GpuEmitter, GpuKernel, fitting, widest

_PARTS_TO_A_LAUNCH = 8


@dataclass(frozen=True)
class ThreadPlan(Plan):
    threads: int = THREADS  # to a block
    lanes: int = 1  # neighbouring elements to a thread, where the rows divide into those

    PLAIN: ClassVar = {"lanes": 1}


def choose(call: Any, target: GpuTarget) -> ThreadPlan:
    if typical(numel(type_shape(call.ty))) < target.processors * THREADS:
        return ThreadPlan("too few elements to give a thread several")
    return ThreadPlan("a thread makes the widest accesses", lanes=widest(str(call.ty.dtype)))


class Chunks:
    """A shape cut into runs along its last `axes` axes."""

    def __init__(self, shape: Shape, most: int, axes: int = 1) -> None:
        self.shape, self.axes = shape, axes
        length = numel(shape[max(len(shape) - axes, 0) :])
        self.lanes = fitting(most, length)
        self.to_a_row = ix.div(length, self.lanes)
        self.count = ix.div(numel(shape), self.lanes)

    def place(self, e: GpuEmitter, number: Dim) -> Index:
        row = e.let(ix.div(number, self.to_a_row), "row")
        column = e.let(ix.mul(ix.mod(number, self.to_a_row), self.lanes), "column")
        return Index.in_row(self.shape, row, ix.lanes_at(column, self.lanes, True), self.axes)


def _emit_map(kernel: GpuKernel, plan: ThreadPlan) -> None:
    chunks = Chunks(kernel.shape, plan.lanes, kernel.contiguous_axes())
    with kernel.e.each(chunks.count, plan.threads) as number:
        kernel.write(chunks.place(kernel.e, number))


def _emit_concat(kernel: GpuKernel, plan: ThreadPlan) -> None:
    e, axis = kernel.e, int(kernel.call.attrs.axis or 0) % len(kernel.shape)
    parts = [x for x in kernel.call.args[0].fields if not is_empty(type_shape(x.ty))]
    offset: Dim = 0
    for first in range(0, len(parts), _PARTS_TO_A_LAUNCH):
        group = parts[first : first + _PARTS_TO_A_LAUNCH]
        chunks = [Chunks(type_shape(part.ty), plan.lanes) for part in group]
        with e.each(sum(x.count for x in chunks), plan.threads) as item:
            start: Dim = 0
            for part, pieces in zip(group, chunks, strict=True):
                with e.when(tirx.And(item >= start, item < start + pieces.count)):
                    at = pieces.place(e, e.let(ix.most(item - start, 0), "number"))
                    coords = list(at.coords)
                    coords[axis] = ix.add(coords[axis], offset)
                    kernel.write(Index(kernel.shape, coords), kernel.read(part, at))
                start, offset = start + pieces.count, ix.add(offset, pieces.shape[axis])


def _emit_check(kernel: GpuKernel, plan: ThreadPlan) -> None:
    """Later kernels still run after a failure. They clamp their indices, or look first."""
    e, (value, ok) = kernel.e, kernel.call.args
    with e.each(numel(kernel.shape), plan.threads) as flat:
        at = Index(kernel.shape, flat=flat)
        element = kernel.read(value, at)
        kernel.write(at, element)
        with e.when(tirx.Not(kernel.read(ok, at))):
            e.call("call.fail_check", casts.convert(element, "int64"))


def _choose_check(call: Any, target: GpuTarget) -> ThreadPlan:
    return ThreadPlan("a failure is recorded on the device, and read at the end of the call")


MAP = Family("pointwise", (), ThreadPlan, choose, _emit_map)
CONCAT = Family("concat", ("concat",), ThreadPlan, choose, _emit_concat, epilogue=False)
CHECK = Family("check", ("tessera.check",), ThreadPlan, _choose_check, _emit_check, epilogue=False)
