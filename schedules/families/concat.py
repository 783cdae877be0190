"""The concatenation family. Each part is computed straight into its place in the result."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from tvm import tirx

from tessera_tvm.ir.types import Dim, Value, is_empty, is_static, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix
from tessera_tvm.schedules.common.kernel import E, Kernel
from tessera_tvm.schedules.common.strides import Nest, Walk, stride_of
from tessera_tvm.schedules.cpu.copying import Copy
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.loops import LoopPlan, with_loop_plan
from tessera_tvm.schedules.cpu.row_loops import MAX_INTERLEAVED, for_vectors, store_interleaved
from tessera_tvm.schedules.family import Family
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import Chunks, ThreadPlan, with_thread_plan

_PARTS_PER_LAUNCH = 8


def _axis(kernel: Kernel[E]) -> int:
    return int(kernel.call.attrs.axis or 0) % len(kernel.shape)


def _parts(kernel: Kernel[E]) -> Iterator[tuple[Value, Callable[[Index], Index]]]:
    """Yields each part, and a function that maps an index in it to one in the result."""
    axis = _axis(kernel)

    def place(offset: Dim, at: Index) -> Index:
        coords = list(at.coords)
        coords[axis] = ix.add(coords[axis], offset)
        return Index(kernel.shape, coords)

    offset: Dim = 0
    for part in kernel.call.args[0].fields:
        if not is_empty(shape := type_shape(part.ty)):
            yield part, partial(place, offset)
            offset = ix.add(offset, shape[axis])


def _emit_interleaved(kernel: CpuKernel, plan: LoopPlan, width: int) -> None:
    """Computes narrow parts with vectors across the rows, and stores the rows whole."""
    axis, parts = _axis(kernel), [part for part, _ in _parts(kernel)]

    def index(part: Value, row: Sequence[Coord], column: Dim) -> Index:
        shape = type_shape(part.ty)
        return Index(shape, (*row, *ix.unravel(column, shape[axis:])))

    def walk(row: list[Coord]) -> Walk:
        loads = Walk(kernel.graph, [stride_of(ix.ravel(row, kernel.shape[:axis]))])
        for part in parts:
            loads.visit(part, index(part, row, 0))
        return loads

    def store(loops: Sequence[Coord]) -> None:
        row = nest.coords(loops)

        def compute(part: Value, column: Dim) -> Vector:
            return kernel.read(part, index(part, row, column))

        columns = [(numel(type_shape(x.ty)[axis:]), partial(compute, x)) for x in parts]
        store_interleaved(kernel, ix.mul(ix.ravel(row, kernel.shape[:axis]), width), columns)

    nest = Nest(kernel.shape[:axis], walk)
    for_vectors(kernel.e, replace(plan, grain=plan.grain // width), nest.axes, store)


def _emit_cpu(kernel: CpuKernel, plan: LoopPlan) -> None:
    width = numel(kernel.shape[_axis(kernel) :])
    static = all(is_static(type_shape(x.ty)[_axis(kernel) :]) for x, _ in _parts(kernel))
    if static and 1 < width <= min(plan.lanes, MAX_INTERLEAVED):
        return _emit_interleaved(kernel, plan, width)
    for part, place in _parts(kernel):
        Copy(kernel, plan, part, place).emit()


def _emit_gpu(kernel: GpuKernel, plan: ThreadPlan) -> None:
    e = kernel.e
    parts = [(Chunks(type_shape(x.ty), plan.lanes), x, place) for x, place in _parts(kernel)]
    for first in range(0, len(parts), _PARTS_PER_LAUNCH):
        group = parts[first : first + _PARTS_PER_LAUNCH]
        with e.for_each(sum(chunks.count for chunks, *_ in group), plan.threads) as item:
            start: Dim = 0
            for chunks, part, place in group:
                with e.when(tirx.And(item >= start, item < start + chunks.count)):
                    at = chunks.index(e, e.let(ix.max(item - start, 0), "number"))
                    kernel.write(place(at), kernel.read(part, at))
                start += chunks.count


CONCAT = Family(
    "concat",
    ["concat"],
    cpu=with_loop_plan(_emit_cpu),
    gpu=with_thread_plan(_emit_gpu),
    epilogue=False,
    flops=lambda call, shape_of: 0,
)
