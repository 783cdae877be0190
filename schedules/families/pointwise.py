"""The family of kernels without an anchor: chains of elementwise and data movement operators."""

from tessera_tvm.ir.graph import op_name, permutation
from tessera_tvm.ir.types import numel
from tessera_tvm.schedules.common import Coord, Index, ix, movement, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, with_loop_plan
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import Chunks, ThreadPlan, with_thread_plan


def _transposed_axis(kernel: CpuKernel) -> int | None:
    """If the kernel ends with a transpose, returns the axis along which its input is contiguous."""
    call, last = kernel.call, len(kernel.shape) - 1
    if op_name(call) == "permute_dims":
        axis = permutation(call).index(last)
        return axis if axis != last else None
    moved = kernel.graph.values.get(call.args[0]) if op_name(call) == movement.PACK.name else None
    if op_name(moved) == "permute_dims" and permutation(moved)[-2] == last - 1:
        return last - 1
    return None


def _emit_transposed(kernel: CpuKernel, plan: LoopPlan, axis: int) -> None:
    """Reads square tiles and transposes them in registers, so no cache line is fetched twice."""
    e, side, shape = kernel.e, plan.lanes, kernel.shape
    grid = [n // side if a in (axis, len(shape) - 1) else n for a, n in enumerate(shape)]
    with e.tasks(numel(grid), side * side, plan.grain) as unit:
        corner = [e.let(coord) for coord in ix.unravel(unit, grid)]

        def index(down: Coord, across: Coord) -> Index:
            coords = list(corner)
            coords[axis] = ix.add(down, ix.mul(corner[axis], side))
            coords[-1] = ix.add(across, ix.mul(corner[-1], side))
            return Index(shape, coords)

        square = e.local("square", kernel.dtype, side * side)
        lanes = ix.Lanes(0, side, aligned=True)
        with e.range(side, "row") as row:
            value = vec.splat(kernel.read(kernel.anchor, index(lanes, row)), side)
            e.put(square, ix.Lanes(ix.mul(row, side), side), value)
        rows = [e.keep(e.get(square, ix.Lanes(row * side, side))) for row in range(side)]
        for number, value in enumerate(e.transpose(rows)):
            kernel.store(index(number, lanes), value)


def _emit_cpu(kernel: CpuKernel, plan: LoopPlan) -> None:
    axis = _transposed_axis(kernel) if plan.lanes > 1 and kernel.dtype != "bool" else None
    sides = () if axis is None else (kernel.shape[axis], kernel.shape[-1])
    if axis is not None and all(isinstance(n, int) and n % plan.lanes == 0 for n in sides):
        return _emit_transposed(kernel, plan, axis)
    for_elements(kernel.e, plan, kernel.shape, kernel.write, kernel.contiguous_axes())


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
