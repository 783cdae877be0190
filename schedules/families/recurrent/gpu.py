"""Recurrent layers on a GPU: a block for each sequence and direction, and a thread for a unit."""

from collections.abc import Callable
from functools import partial

from tessera_tvm.ir.types import Dim, type_shape
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.families.recurrent.cell import Cell, Place, Stage
from tessera_tvm.schedules.gpu.emitter import GpuKernel
from tessera_tvm.schedules.gpu.threads import ThreadPlan, with_thread_plan


def _emit(kernel: GpuKernel, plan: ThreadPlan) -> None:
    e, cell = kernel.e, Cell(kernel)
    cell.state = e.scratch("state", kernel.dtype, (cell.state_size,))

    def for_each(count: Dim, body: Callable[[Dim], None]) -> None:
        with e.range(ix.ceil_div(count, plan.threads), "turn") as turn:
            unit = e.let(turn * plan.threads + e.thread, "unit")
            with e.when(unit < count):
                body(unit)
        e.barrier()

    def compute(stage: Stage, at: Place, unit: Dim) -> None:
        _, gates, _, depth, width = type_shape(stage.weight.ty)
        source, panel = e.let(stage.source(at), "source"), e.let(ix.div(unit, width), "panel")
        sums = [e.register(vec.number(0, kernel.dtype)) for _ in range(gates)]
        with e.range(depth, "k") as k:
            factor = e.keep(e.get(cell.state, ix.add(source, k)))
            for gate, total in enumerate(sums):
                index = (at.direction, gate, panel, k, ix.mod(unit, width))
                total.set(kernel.read(stage.weight, index) * factor + total.get())
        stage.finish(at, unit, [total.get() for total in sums])

    with e.launch(ix.mul(cell.batch, cell.directions), plan.threads) as block:
        row, direction = (e.let(c) for c in ix.unravel(block, (cell.batch, cell.directions)))
        cell.load_states(direction, row, for_each)
        with e.range(cell.steps, "step") as step:
            for stage in cell.stages:
                for_each(stage.units, partial(compute, stage, Place(direction, row, step)))
        cell.store_states(direction, row, for_each)


IMPLEMENTATION = with_thread_plan(_emit)
