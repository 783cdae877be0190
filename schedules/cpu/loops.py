"""The plan and the loop nest of CPU kernels that walk a tensor one vector at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.types import Dim, Shape, is_one, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, borders, casts, ix, movement, vec
from tessera_tvm.schedules.cpu.emitter import CpuEmitter, CpuKernel
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Knobs, Plan, Space, powers_of_two

_LEAST_GRAIN = 1024  # a smaller task costs more to hand out than to do


@dataclass(frozen=True)
class LoopPlan(Plan):
    lanes: int = 1
    grain: int = 0  # elements per parallel task; 0 keeps the kernel on one thread

    PLAIN: ClassVar = {"lanes": 1, "grain": 0}


def task_grain(target: CpuTarget) -> int:
    """Returns how many elements make a task worth a thread: enough to fill the L1 cache."""
    return target.l1_bytes // 4


def choose_loops(call: ir.Call, target: CpuTarget) -> LoopPlan:
    lanes, grain = target.lanes(ops.result_dtype(call)), task_grain(target)
    elements = numel(type_shape(ops.result_types(call)[0]))
    # A concatenation runs one parallel loop for each part.
    loops = len(call.args[0].fields) if call.args and isinstance(call.args[0], ir.Tuple) else 1
    if isinstance(elements, int) and 4 * grain * loops <= elements < target.cores * grain * loops:
        share = 1 << (elements // (target.cores * loops) or 1).bit_length() - 1
        return LoopPlan(
            "one vector at a time, and a task for each thread", lanes, max(share, _LEAST_GRAIN)
        )
    return LoopPlan("one vector at a time, and an L1 cache of data per task", lanes, grain)


def loop_knobs(call: ir.Call, target: CpuTarget) -> Knobs:
    lanes = target.lanes(ops.result_dtype(call))
    return {
        "grain": [0, *powers_of_two(256, 1 << 18)],
        "lanes": powers_of_two(lanes // 2, 4 * lanes),
    }


def with_loop_plan(
    emit: Callable[[CpuKernel, LoopPlan], None], ordering: Sequence[str] = ()
) -> Implementation[LoopPlan, CpuTarget]:
    """Returns the implementation for an emitter that needs no other plan than a `LoopPlan`."""
    return Implementation(
        LoopPlan,
        choose_loops,
        emit,
        lambda plan, call, target: Space(plan, loop_knobs(call, target), ordering=ordering),
    )


def for_elements(
    e: CpuEmitter,
    plan: LoopPlan,
    shape: Shape,
    body: Callable[[Index], None],
    axes: int = 1,
    interleaving: int = 1,
) -> None:
    """Runs `body` on every index of a shape, in parallel, with vectors along the last `axes`.

    As far as a row allows, `body` gets `interleaving` vectors at once, as one wider vector.
    """
    while axes < len(shape) and is_one(numel(shape[-axes:])):
        axes += 1
    split = max(len(shape) - axes, 0)
    rows, length = numel(shape[:split]), numel(shape[split:])
    wide = plan.lanes * (interleaving if plan.lanes > 1 else 1)
    while wide > plan.lanes and (
        wide > plan.grain > 0 or (isinstance(length, int) and wide > length)
    ):
        wide //= 2
    span = plan.grain // wide * wide  # long rows are cut into pieces of this size
    whole = not span or (isinstance(length, int) and length <= span)
    pieces = 1 if whole else e.let(ix.ceil_div(length, span), "pieces")
    with e.tasks(ix.mul(rows, pieces), length if whole else ix.min(length, span), span) as unit:
        row, start = e.let(ix.div(unit, pieces), "row"), ix.mul(ix.mod(unit, pieces), span)

        def visit(column: Coord) -> None:
            body(Index.in_row(shape, row, column, axes))

        count = e.let(length if whole else ix.min(length - start, span), "count")
        is_even = isinstance(length, int) and length % wide == 0
        if is_even or wide > plan.lanes:
            with e.range(ix.div(count, wide), "j") as j:
                visit(ix.lanes_at(ix.add(start, ix.mul(j, wide)), wide, aligned=True))
            start, count = ix.add(start, ix.mul(ix.div(count, wide), wide)), ix.mod(count, wide)
        if not is_even:
            e.for_lanes(count, plan.lanes, visit, start)


def fill_border(kernel: CpuKernel, target: CpuTarget) -> None:
    """Writes the border of a kernel's finished output, if its epilogue ends with a pad."""
    call, whole = kernel.padding, type_shape(kernel.output.ty)
    inner, dtype = type_shape(call.args[0].ty), str(call.ty.dtype)
    e, widths, mode = kernel.e, dims(call.attrs.pad_width), str(call.attrs.pad_mode)
    plan = LoopPlan("", target.lanes(dtype), 8 * task_grain(target))
    fill = casts.convert(vec.number(call.attrs.pad_value, "float64"), dtype)

    def put(corner: list[Dim], at: Index) -> None:
        coords = list(map(ix.add, at.coords, corner))
        if mode == "constant":
            return kernel.store(Index(whole, coords), fill)
        source, axes = movement.unpadded(call, Index(whole, coords))
        for axis in axes:
            source[axis] = borders.repeated(mode, source[axis], inner[axis], max(widths))
        with e.when(ix.expr(numel(inner)) > 0):
            inside = ix.ravel(list(map(ix.add, source, widths[::2])), whole)
            e.put(kernel.results[0], ix.ravel(coords, whole), e.get(kernel.results[0], inside))

    for axis in range(len(whole)):
        before, after = widths[2 * axis : 2 * axis + 2]
        for start, width in ((0, before), (ix.add(inner[axis], before), after)):
            corner = [*widths[: 2 * axis : 2], start, *[0] * (len(whole) - axis - 1)]
            if width:
                strip = (*inner[:axis], width, *whole[axis + 1 :])
                for_elements(e, plan, strip, partial(put, corner))
