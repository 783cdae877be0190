"""The family of kernels without an anchor: chains of elementwise and data movement operators."""

from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.cpu.copying import Copy
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, with_loop_plan
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import Chunks, ThreadPlan, with_thread_plan


def _emit_cpu(kernel: CpuKernel, plan: LoopPlan) -> None:
    Copy(kernel, plan, kernel.output).emit()


def _emit_gpu(kernel: GpuKernel, plan: ThreadPlan) -> None:
    chunks = Chunks(kernel.shape, plan.lanes, kernel.contiguous_axes())
    with kernel.e.for_each(chunks.count, plan.threads) as number:
        kernel.write(chunks.index(kernel.e, number))


POINTWISE = Family(
    "pointwise",
    cpu=with_loop_plan(_emit_cpu),
    gpu=with_thread_plan(_emit_gpu),
    accepts=lambda call, target: movement.is_supported(call),
)
