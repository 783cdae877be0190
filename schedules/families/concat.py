"""The concatenation family. Each part is computed straight into its place in the result."""

from collections.abc import Callable, Iterator
from functools import partial

from tvm import tirx

from tessera_tvm.ir.types import Dim, Shape, Value, is_empty, type_shape
from tessera_tvm.schedules.common import Index, ix
from tessera_tvm.schedules.common.kernel import E, Kernel
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, for_elements, with_loop_plan
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import Chunks, ThreadPlan, with_thread_plan

_PARTS_PER_LAUNCH = 8


def _parts(kernel: Kernel[E]) -> Iterator[tuple[Shape, Callable[[Index], None]]]:
    """Yields each part's shape, and a function that copies the part's elements at an index."""
    axis = int(kernel.call.attrs.axis or 0) % len(kernel.shape)

    def copy(part: Value, offset: Dim, at: Index) -> None:
        coords = list(at.coords)
        coords[axis] = ix.add(coords[axis], offset)
        kernel.write(Index(kernel.shape, coords), kernel.read(part, at))

    offset: Dim = 0
    for part in kernel.call.args[0].fields:
        if not is_empty(shape := type_shape(part.ty)):
            yield shape, partial(copy, part, offset)
            offset = ix.add(offset, shape[axis])


def _emit_cpu(kernel: CpuKernel, plan: LoopPlan) -> None:
    for shape, copy in _parts(kernel):
        for_elements(kernel.e, plan, shape, copy)


def _emit_gpu(kernel: GpuKernel, plan: ThreadPlan) -> None:
    e, parts = kernel.e, [(Chunks(shape, plan.lanes), copy) for shape, copy in _parts(kernel)]
    for first in range(0, len(parts), _PARTS_PER_LAUNCH):
        group = parts[first : first + _PARTS_PER_LAUNCH]
        with e.for_each(sum(chunks.count for chunks, _ in group), plan.threads) as item:
            start: Dim = 0
            for chunks, copy in group:
                with e.when(tirx.And(item >= start, item < start + chunks.count)):
                    copy(chunks.index(e, e.let(ix.max(item - start, 0), "number")))
                start += chunks.count


CONCAT = Family(
    "concat",
    ["concat"],
    cpu=with_loop_plan(_emit_cpu),
    gpu=with_thread_plan(_emit_gpu),
    epilogue=False,
    flops=lambda call, shape_of: 0,
)
