"""The family of run-time guards (`ops.check`), which copy a tensor and test a condition.

It has no tuning space, since a check would fail on the random inputs that tuning uses.
"""

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget, GpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.types import numel
from tessera_tvm.schedules.common import Coord, Index, Vector, casts, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import ThreadPlan


def _choose_cpu(call: ir.Call, target: CpuTarget) -> LoopPlan:
    return LoopPlan("one thread, so that a failure can stop the call", target.lanes("int64"))


def _choose_gpu(call: ir.Call, target: GpuTarget) -> ThreadPlan:
    return ThreadPlan("a failure is recorded on the device, and read at the end of the call")


def _emit_cpu(kernel: CpuKernel, plan: LoopPlan) -> None:
    """Copies in vectors and notes any failure. Only then does it search for the first one."""
    e, (value, ok) = kernel.e, kernel.call.args
    kernel.attrs[ops.FAILURE] = dict(kernel.call.attrs.items())

    def failed(flat: Coord) -> Vector:
        at = Index(kernel.shape, flat=flat)
        kernel.write(at, kernel.read(value, at))
        return vec.select(kernel.read(ok, at), 0, vec.number(1, "int32"))

    count = numel(kernel.shape)
    failures = e.reduce(count, plan.lanes, vec.number(0, "int32"), vec.larger, failed)
    with e.when(failures > 0), e.range(count) as flat:
        at = Index(kernel.shape, flat=flat)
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
    [ops.CHECK.name],
    cpu=Implementation(LoopPlan, _choose_cpu, _emit_cpu),
    gpu=Implementation(ThreadPlan, _choose_gpu, _emit_gpu),
    epilogue=False,
    flops=lambda call, shape_of: 0,
)
