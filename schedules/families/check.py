"""The family of run-time guards (`ops.check`), which test a condition and copy a tensor.

It has no tuning space, since a check would fail on the random inputs that tuning uses.
"""

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Shape, is_one, numel, tensor_type, type_shape
from tessera_tvm.schedules.common import Index, casts, ix, movement, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.guard import Guard, GuardPlan, choose_guard
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import ThreadPlan

# A check on a CPU that copies nothing. Its result is a token, on which readers of the value wait.
check_in_place = ops.Operator("check_in_place", lambda call: tensor_type([1], "int32"))


def _choose_gpu(call: ir.Call, target: GpuTarget) -> ThreadPlan:
    return ThreadPlan("a failure is recorded on the device, and read at the end of the call")


def _goes_by_rows(kernel: CpuKernel, shape: Shape) -> bool:
    """Tells whether a vector must stay within a row, lest each lane need its own divisions."""
    has_views = any(op_name(call) in movement.OPERATORS for call in kernel.graph.values.values())
    return has_views and sum(not is_one(size) for size in shape) > 1 and not is_one(shape[-1])


def _emit_cpu(kernel: CpuKernel, plan: GuardPlan) -> None:
    e, (value, ok) = kernel.e, kernel.call.args
    shape, copies = type_shape(value.ty), op_name(kernel.call) == ops.CHECK.name
    guard, by_rows = Guard(kernel, plan, value, ok), _goes_by_rows(kernel, shape)

    def copy(at: Index) -> Index:
        if copies:
            kernel.write(at, kernel.read(value, at))
        return at

    with guard.tasks(numel(shape[:-1] if by_rows else shape), numel(shape)) as (start, length):
        if by_rows:
            with e.range(length, "row") as row:
                guard.visit(shape[-1], lambda n: copy(Index.in_row(shape, ix.add(start, row), n)))
        else:
            guard.visit(length, lambda n: copy(Index(shape, flat=ix.add(n, start))))
    if not copies:
        kernel.write(Index(kernel.shape, [0]), vec.number(0, "int32"))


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
    cpu=Implementation(GuardPlan, choose_guard, _emit_cpu),
    gpu=Implementation(ThreadPlan, _choose_gpu, _emit_gpu),
    epilogue=False,
    flops=lambda call, shape_of: 0,
)
