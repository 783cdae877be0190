"""Tests the condition of a run-time check in a parallel loop, which cannot itself stop the call."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.types import Dim, Value, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, casts, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, task_grain


@dataclass(frozen=True)
class GuardPlan(LoopPlan):
    tasks: int = 1  # at most

    PLAIN: ClassVar = LoopPlan.PLAIN | {"tasks": 1}


def choose_guard(call: ir.Call, target: CpuTarget) -> GuardPlan:
    reason = "tasks note any failure, and one thread then finds the first"
    lanes = target.lanes(str(call.args[0].ty.dtype))
    return GuardPlan(reason, lanes, task_grain(target), 4 * target.cores)


class Guard:
    """The loops of a kernel that checks `value` as `ops.check` does, or nothing if it is None."""

    def __init__(
        self,
        kernel: CpuKernel,
        plan: GuardPlan,
        value: Value | None = None,
        ok: Value | None = None,
    ) -> None:
        self._kernel, self._e, self._plan, self._value, self._ok = kernel, kernel.e, plan, value, ok
        is_wide = value is not None and str(value.ty.dtype).endswith("64")
        self._zero = vec.number(0, "int64" if is_wide else "int32")  # as wide as a comparison

    @contextmanager
    def tasks(self, units: Dim, elements: Dim) -> Iterator[tuple[Dim, Dim]]:
        """Yields the start and the length of each task's units, and then reports any failure."""
        e, plan = self._e, self._plan
        most = ix.min(ix.div(elements, plan.grain), units) if plan.grain else 1
        tasks = e.let(ix.max(ix.min(most, plan.tasks), 1), "tasks")
        flags = e.local("flags", vec.element(self._zero), plan.tasks)
        with e.range(tasks, "task", parallel=True) as task:
            self._flag = e.register(self._zero, "flag")
            yield e.share(units, task, tasks)
            e.put(flags, task, self._flag.get())
        if self._value is not None:
            failures = e.reduce(tasks, 1, self._zero, operator.or_, partial(e.get, flags))
            with e.when(failures > 0):
                self._report(self._value)

    def visit(self, count: Dim, body: Callable[[Coord], Index]) -> None:
        """Runs `body` on vectors that cover `count` elements, and tests the indices it returns."""

        e, lanes = self._e, self._plan.lanes
        found = e.register(vec.splat(self._zero, lanes), "found")

        def note(offsets: Coord) -> None:
            at = body(offsets)
            if self._ok is not None:
                failed = e.keep(vec.select(self._kernel.read(self._ok, at), self._zero, 1))
                found.set(found.get() | vec.pad_lanes(failed, lanes))

        e.for_lanes(count, lanes, note)
        self._flag.set(self._flag.get() | e.reduce_lanes(found.get(), operator.or_))

    def _report(self, value: Value) -> None:
        """Searches for the first element that fails, and stops the call."""
        kernel, shape = self._kernel, type_shape(value.ty)
        kernel.attrs[ops.FAILURE] = dict(kernel.call.attrs.items())
        with self._e.range(numel(shape)) as flat:
            at = Index(shape, flat=flat)
            offender = casts.convert(kernel.read(value, at), "int64")
            self._e.fail_unless(kernel.read(self._ok, at), offender)
