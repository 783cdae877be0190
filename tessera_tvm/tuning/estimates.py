"""Estimates what a kernel costs, for targets on which nothing can be measured."""

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.ir.ops import result_types
from tessera_tvm.ir.types import nbytes
from tessera_tvm.schedules import costs
from tessera_tvm.tuning.tasks import Task, shape_at

_HERTZ = 2e9  # a nominal clock rate, since only ratios of times matter to a search
_LAUNCH_SECONDS = 2e-6


def bandwidth(target: Target) -> float:
    """Returns a typical memory bandwidth for the target, in bytes per second."""
    return 10e9 * min(target.cores, 16) if isinstance(target, CpuTarget) else target.bandwidth


def tensor_bytes(task: Task) -> int:
    """Returns the size of a kernel's operands and results, at the task's first set of sizes."""
    types = [*(x.ty for x in task.tensors), *result_types(task.call)]
    return sum(nbytes(shape_at(x, task.sizes[0]), str(x.dtype)) for x in types)


def flops(task: Task) -> float:
    if task.implementation.tiling is None:  # only tiled kernels, such as GEMMs, are compute-bound
        return 0
    return float(costs.flops(task.anchor, lambda ty: tuple(shape_at(ty, task.sizes[0]))))


def seconds(task: Task) -> float:
    """Returns a roofline estimate of one call of the kernel."""
    target = task.options.target
    if isinstance(target, CpuTarget):
        flops_per_cycle = target.cores * target.vector_bytes
    else:
        flops_per_cycle = target.sms * (2048 if task.key.dtype.endswith("16") else 256)
    compute, memory = flops(task) / flops_per_cycle / _HERTZ, tensor_bytes(task) / bandwidth(target)
    return max(compute, memory) + _LAUNCH_SECONDS
