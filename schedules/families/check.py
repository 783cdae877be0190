"""The family of run-time guards (`ops.check`), which test a condition and copy a tensor.

It has no tuning space, since a check would fail on the random inputs that tuning uses.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Dim, Shape, is_one, numel, tensor_type, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, casts, ix, movement, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, task_grain
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import ThreadPlan

# A check on a CPU that copies nothing. Its result is a token, on which readers of the value wait.
check_in_place = ops.Operator("check_in_place", lambda call: tensor_type([1], "int32"))


@dataclass(frozen=True)
class CheckPlan(LoopPlan):
    tasks: int = 1  # at most

    PLAIN: ClassVar = LoopPlan.PLAIN | {"tasks": 1}


def _choose_cpu(call: ir.Call, target: CpuTarget) -> CheckPlan:
    reason = "tasks note any failure, and one thread then finds the first"
    lanes = target.lanes(str(call.args[0].ty.dtype))
    return CheckPlan(reason, lanes, task_grain(target), 4 * target.cores)


def _choose_gpu(call: ir.Call, target: GpuTarget) -> ThreadPlan:
    return ThreadPlan("a failure is recorded on the device, and read at the end of the call")


def _goes_by_rows(kernel: CpuKernel, shape: Shape) -> bool:
    """Tells whether a vector must stay within a row, lest each lane need its own divisions."""
    has_views = any(op_name(call) in movement.OPERATORS for call in kernel.graph.values.values())
    return has_views and sum(not is_one(size) for size in shape) > 1 and not is_one(shape[-1])


def _emit_cpu(kernel: CpuKernel, plan: CheckPlan) -> None:
    """Tests in vectors and notes any failure. Only then does it search for the first one."""
    e, (value, ok) = kernel.e, kernel.call.args
    kernel.attrs[ops.FAILURE] = dict(kernel.call.attrs.items())
    shape = type_shape(value.ty)
    count, by_rows = numel(shape), _goes_by_rows(kernel, shape)
    zero = vec.number(0, "int64" if str(value.ty.dtype).endswith("64") else "int32")

    def failed(at: Index) -> Vector:
        if op_name(kernel.call) == ops.CHECK.name:
            kernel.write(at, kernel.read(value, at))
        return vec.select(kernel.read(ok, at), zero, 1)

    def any_failed(length: Dim, index: Callable[[Coord], Index]) -> Vector:
        return e.reduce(length, plan.lanes, zero, operator.or_, lambda n: failed(index(n)))

    tasks = e.let(ix.max(ix.min(ix.div(count, plan.grain), plan.tasks), 1) if plan.grain else 1)
    units = numel(shape[:-1]) if by_rows else count
    flags = e.local("flags", vec.element(zero), plan.tasks)
    with e.range(tasks, "task", parallel=True) as task:
        start, length = e.share(units, task, tasks)
        flag = e.register(zero, "flag")
        if by_rows:
            with e.range(length, "row") as row:
                found = any_failed(shape[-1], partial(Index.in_row, shape, ix.add(start, row)))
                flag.set(flag.get() | found)
        else:
            flag.set(any_failed(length, lambda n: Index(shape, flat=ix.add(n, start))))
        e.put(flags, task, flag.get())
    failures = e.reduce(tasks, 1, zero, operator.or_, partial(e.get, flags))
    if op_name(kernel.call) == check_in_place.name:
        kernel.write(Index(kernel.shape, [0]), vec.number(0, "int32"))
    with e.when(failures > 0), e.range(count) as flat:
        at = Index(shape, flat=flat)
        e.fail_unless(kernel.read(ok, at), casts.convert(kernel.read(value, at), "int64"))


def _emit_gpu(kernel: GpuKernel, plan: ThreadPlan) -> None:
    """Records a failure. Later kernels still run, so they must clamp indices or test for it."""
    e, (value, ok) = kernel.e, kernel.call.args
    kernel.attrs[ops.FAILURE] = dict(kernel.call.attrs.items())
    with e.for_each(numel(kernel.shape), plan.threads) as flat:
        at = Index(kernel.shape, flat=flat)
        element = kernel.read(value, at)
        kernel.write(at, element)
        with e.when(tirx.Not(kernel.read(ok, at))):
            e.call("call.fail_check", casts.convert(element, "int64"))


CHECK = Family(
    "check",
    [ops.CHECK.name, check_in_place.name],
    cpu=Implementation(CheckPlan, _choose_cpu, _emit_cpu),
    gpu=Implementation(ThreadPlan, _choose_gpu, _emit_gpu),
    epilogue=False,
    flops=lambda call, shape_of: 0,
)
