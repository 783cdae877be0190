"""What a kernel costs, where nothing can be measured."""

from __future__ import annotations

from tvm import ir

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.ir.types import nbytes
from tessera_tvm.schedules import costs
from tessera_tvm.tuning.tasks import Task, shape_at

HERTZ = 2e9  # the cost models count cycles, and only their ratios matter to a search


def bandwidth(target: Target) -> float:
    """Bytes a second from memory."""
    return 10e9 * min(target.cores, 16) if isinstance(target, CpuTarget) else target.bandwidth


def least_bytes(task: Task) -> int:
    """Of the operands and results, at the first sizes."""
    ty = task.call.ty
    types = [*(x.ty for x in task.tensors), *(ty.fields if isinstance(ty, ir.TupleType) else [ty])]
    return sum(nbytes(shape_at(x, task.sizes[0]), str(x.dtype)) for x in types)


def flops(task: Task) -> float:
    if task.implementation.tiling is None:
        return 0
    return float(costs.flops(task.anchor, lambda ty: tuple(shape_at(ty, task.sizes[0]))))


def seconds(task: Task) -> float:
    """A roofline, for one call of the kernel."""
    target = task.options.target
    width = target.cores * target.vector_bytes if isinstance(target, CpuTarget) else 0
    rate = width or vars(target)["sms"] * (2048 if task.key.dtype.endswith("16") else 256)
    return max(flops(task) / rate / HERTZ, least_bytes(task) / bandwidth(target)) + 2e-6
