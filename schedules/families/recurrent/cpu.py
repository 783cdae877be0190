"""Recurrent layers on a CPU: a register tile across the batch, with the gates as its epilogue.

Directions and groups of sequences are independent, so each can run all of its steps as one task.
Alternatively every step is a parallel loop, in which a task also takes only a part of the units.
A core then keeps its part of the weights in its own cache. The sums run in order in any plan.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, is_static, numel, type_shape
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.microkernels import FMA
from tessera_tvm.schedules.cpu.register_tile import Tile, tile_rows
from tessera_tvm.schedules.families.recurrent.cell import Cell, Place, Stage
from tessera_tvm.schedules.families.recurrent.operator import weights_of
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Knobs, Plan, Space, typical

_LAUNCH_CYCLES = 3000  # of a parallel loop, including the exchange of the state between cores
_GATE_CYCLES = 25  # for one vector of one gate
_L2_RATE, _L3_RATE = 32, 16  # bytes per cycle
_TYPICAL_BATCH = 4  # a symbolic batch is planned for as a small one, which has the least to share


@dataclass(frozen=True)
class RecurrentPlan(Plan):
    rows: int  # the most sequences in a register tile
    registers: int  # that a tile and its operands may take
    lanes: int
    groups: int  # of sequences, at most
    parts: int  # of the units; with several, each step is a parallel loop
    parallel: bool

    PLAIN: ClassVar = {"rows": 1, "lanes": 1, "groups": 1, "parts": 1, "parallel": False}


def _tile_vectors(plan: RecurrentPlan, rows: int, total: int) -> int:
    """Returns the widest tile that fits the registers and divides `total` vectors."""
    most = max((plan.registers - 1) // (rows + 1) if rows > 1 else plan.registers // 2, 1)
    return max(n for n in range(1, most + 1) if total % n == 0)


def _cycles(call: ir.Call, target: CpuTarget, plan: RecurrentPlan) -> float:
    """Estimates the time of one step."""
    directions, batch, _ = type_shape(call.args[1].ty)
    batch = typical(batch) if isinstance(batch, int) else _TYPICAL_BATCH
    tiles = ix.ceil_div(batch, plan.rows)
    rows, groups, total = ix.ceil_div(batch, tiles), min(plan.groups, tiles), 0.0
    rounds = ix.ceil_div(directions * groups * plan.parts, target.cores if plan.parallel else 1)
    for weight in weights_of(call):
        _, gates, panels, depth, width = map(typical, type_shape(weight.ty))
        across = gates * width // plan.lanes
        vectors, own = _tile_vectors(plan, rows, across), across * ix.ceil_div(panels, plan.parts)
        # Two FMA ports with a latency of four cycles, and two load ports.
        step = max(rows * vectors / 2, (rows + vectors) / 2, 4) + 0.1 * (rows + vectors)
        # Every row tile streams the panel from L2 again.
        step = max(step, 1.25 * vectors * target.vector_bytes / _L2_RATE)
        per_vector = depth * step / vectors + rows * _GATE_CYCLES
        arithmetic = ix.ceil_div(tiles, groups) * own * per_vector
        size = own * depth * target.vector_bytes
        cached = min(size, target.l2_bytes // (rounds if plan.parts > 1 else 1))
        loads = 0 if size < target.l1_bytes else cached / _L2_RATE + (size - cached) / _L3_RATE
        total += rounds * (max(arithmetic, loads) + min(arithmetic, loads) / 4)
        total += _LAUNCH_CYCLES * (plan.parts > 1)
    return total


def _knobs(call: ir.Call, target: CpuTarget) -> Knobs:
    batch, panels = type_shape(call.args[1].ty)[1], type_shape(weights_of(call)[0].ty)[2]
    return {
        "rows": range(1, min(tile_rows(target, 2, 1 << 12), typical(batch)) + 1),
        "groups": range(1, min(target.cores, typical(batch)) + 1),
        "parts": range(1, min(target.cores, typical(panels)) + 1),
        "parallel": (False, True),
    }


def _choose(call: ir.Call, target: CpuTarget) -> RecurrentPlan:
    directions, batch, _ = type_shape(call.args[1].ty)
    knobs, lanes = _knobs(call, target), target.lanes(str(call.args[0].ty.dtype))

    def plan(rows: int, parts: int) -> RecurrentPlan:
        tiles = ix.ceil_div(typical(batch), rows)
        groups = min(max(target.cores // (directions * parts), 1), tiles)
        reason = "each step's units are split between cores, which keep their weights in cache"
        if parts == 1:
            reason = "a task runs all the steps of its sequences, with no synchronization"
        return RecurrentPlan(reason, rows, target.registers, lanes, groups, parts, True)

    heights = knobs["rows"] if isinstance(batch, int) else knobs["rows"][-1:]
    plans = (plan(rows, parts) for parts in knobs["parts"] for rows in heights)
    return min(plans, key=partial(_cycles, call, target))


def _space(default: RecurrentPlan, call: ir.Call, target: CpuTarget) -> Space[RecurrentPlan]:
    return Space(default, _knobs(call, target), cycles=partial(_cycles, call, target))


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: RecurrentPlan) -> None:
        self.kernel, self.e, self.plan, self.cell = kernel, kernel.e, plan, Cell(kernel)
        self.tiles = self.e.let(ix.ceil_div(self.cell.batch, plan.rows), "tiles")
        self.groups = self.e.let(ix.min(self.tiles, plan.groups), "groups")

    def emit(self) -> None:
        e, cell, plan = self.e, self.cell, self.plan
        grid = (cell.directions, plan.parts, self.groups)
        tasks = partial(e.range, numel(grid), "task", parallel=plan.parallel)
        with e.scratch("state", self.kernel.dtype, cell.state_size) as cell.state:
            self._each_sequence(cell.load_states)
            if plan.parts == 1:
                with tasks() as task, e.range(cell.steps, "step") as step:
                    for stage in cell.stages:
                        self._run(stage, step, *map(e.let, ix.unravel(task, grid)))
            else:
                with e.range(cell.steps, "step") as step:
                    for stage in cell.stages:
                        with tasks() as task:
                            self._run(stage, step, *map(e.let, ix.unravel(task, grid)))
            self._each_sequence(cell.store_states)

    def _each_sequence(self, copy: Callable[..., None]) -> None:
        e, cell = self.e, self.cell
        with e.range(cell.directions, "direction") as direction, e.range(cell.batch, "row") as row:
            copy(direction, row, lambda count, body: e.for_lanes(count, self.plan.lanes, body))

    def _heights(self) -> list[int]:
        """Returns the heights of the tiles to emit. Rows take the lowest one that they fit."""
        batch, rows = self.cell.batch, self.plan.rows
        if isinstance(batch, int):
            return sorted({batch // self.tiles, ix.ceil_div(batch, self.tiles)})
        return sorted({n for n in (1, 2, 4, rows - 1, rows) if 0 < n <= rows})

    def _run(self, stage: Stage, step: Dim, direction: Dim, part: Dim, group: Dim) -> None:
        """Computes one stage, for a part of the units and a group of the sequences."""
        e = self.e
        _, gates, panels, _, width = type_shape(stage.weight.ty)
        first_panel, panel_count = e.share(panels, part, self.plan.parts)
        first_tile, tile_count = e.share(self.tiles, group, self.groups)
        sums = e.local("sums", self.kernel.dtype, self.plan.rows * gates * width)
        # Odd steps take the panels backwards, to begin with those that are still in the cache.
        is_forward = vec.equal(ix.expr(ix.mod(step, 2)), 0)
        with e.range(panel_count, "panel") as nth, e.range(tile_count, "tile") as tile:
            nth = vec.select(is_forward, ix.expr(nth), ix.expr(panel_count - 1 - nth))
            panel = e.let(ix.add(first_panel, nth), "panel")
            top, rows = e.share(self.cell.batch, ix.add(first_tile, tile), self.tiles)
            at, heights = Place(direction, top, step), self._heights()
            with e.range(rows, "row") as row:  # these lines arrive while the tile multiplies
                for array, offset in self.cell.streams(at._replace(row=top + row), panel * width):
                    e.prefetch(array, offset)
            for lower, height in pairwise([0, *heights]):
                fits = (ix.expr(rows) > lower) & (ix.expr(rows) <= height)
                with e.when(fits), e.outlined("tile"):
                    self._multiply(stage, at, rows, height, panel, sums)
            with e.range(rows, "row") as row:
                start = ix.mul(row, gates * width)
                self._finish(stage, at._replace(row=ix.add(top, row)), panel, sums, start)

    def _multiply(
        self, stage: Stage, at: Place, rows: Dim, height: int, panel: Dim, sums: tirx.Buffer
    ) -> None:
        """Multiplies `rows` states by one panel of every gate, into `sums` as (row, gate, unit)."""
        e, lanes = self.e, self.plan.lanes
        shape = _, gates, _, depth, width = type_shape(stage.weight.ty)
        numbers = (ix.add(at.row, ix.min(row, rows - 1)) for row in range(height))
        sources = [e.let(stage.source(at._replace(row=row)), "source") for row in numbers]
        vectors = _tile_vectors(self.plan, height, gates * width // lanes)
        span, zero = vectors * lanes, vec.splat(vec.number(0, self.kernel.dtype), lanes)
        with e.range(gates * width // span, "sweep") as sweep:
            starts = {}
            for column in range(0, span, lanes):
                gate, unit = ix.unravel(ix.add(ix.mul(sweep, span), column), (gates, width))
                starts[column] = e.let(ix.ravel((at.direction, gate, panel, 0, unit), shape))

            def weights(k: Dim, column: Coord) -> Vector:
                start = ix.add(starts[ix.first(column)], ix.mul(k, width))
                return e.get(self.kernel.memory[stage.weight], ix.lanes_at(start, lanes))

            tile = Tile(e, height, vectors, lanes, lambda *_: zero)
            tile.accumulate(
                depth,
                lambda row, k: e.get(self.cell.state, ix.add(sources[row], k)),
                weights,
                FMA.import_into(e, lanes),
            )
            for row, unit, total in tile.results():
                e.put(sums, ix.add(unit, ix.add(ix.mul(sweep, span), row * gates * width)), total)

    def _finish(self, stage: Stage, at: Place, panel: Dim, sums: tirx.Buffer, start: Dim) -> None:
        """Applies the gates to one sequence's sums for one panel, which begin at `start`."""
        e, (_, gates, _, _, width) = self.e, type_shape(stage.weight.ty)
        # The gates are long chains of dependent instructions, so two vectors go through at once.
        lanes = min(2 * self.plan.lanes, width)
        first = ix.mul(panel, width)

        def finish(unit: Coord) -> None:
            places = (ix.add(unit, ix.add(start, gate * width)) for gate in range(gates))
            stage.finish(at, ix.add(unit, first), [e.keep(e.get(sums, x)) for x in places])

        if not is_static([stage.units]):
            e.for_lanes(ix.min(stage.units - first, width), lanes, finish)
            return
        count, rest = ix.min(stage.units - first, width), stage.units % lanes
        whole = ix.div(count if stage.units % width else width, lanes)
        with e.range(whole, "j") as j:
            finish(ix.lanes_at(ix.mul(j, lanes), lanes))
        if rest:
            with e.when(ix.expr(count) < width):
                finish(ix.lanes_at(stage.units % width - rest, rest))


IMPLEMENTATION = Implementation(
    RecurrentPlan, _choose, lambda kernel, plan: _Emitter(kernel, plan).emit(), _space
)
