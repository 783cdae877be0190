"""A chain of narrow linear layers on a CPU, whose hidden activations never leave L1.

Each row tile passes through all the layers, while their weights stay in L2. Every sum has the order
of a single GEMM's, and so its bits.
"""

import itertools
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir, relax, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, Value, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, elementwise, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.microkernels import FMA
from tessera_tvm.schedules.cpu.panel_sweep import Sums, TileShape, each_panel
from tessera_tvm.schedules.cpu.register_tile import Tile, tile_rows
from tessera_tvm.schedules.families.gemm.cpu_blocked import BlockedGemm
from tessera_tvm.schedules.families.gemm.cpu_plans import GemmPlan
from tessera_tvm.schedules.family import Implementation, ShapeOf
from tessera_tvm.schedules.plan import Plan, Space, powers_of_two, typical

_TASK_TILES = 16


@dataclass(frozen=True)
class MlpPlan(Plan):
    rows: int  # the height of the register tiles
    lanes: int
    tiles: int  # row tiles per task
    parallel: bool

    PLAIN: ClassVar = {"rows": 1, "tiles": 1, "parallel": False}


def all_panels(call: ir.Call) -> list[Value]:
    """Returns the packed weights of each layer, in order."""
    return [*call.args[3::2], call.args[1]]


def flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    *rows, n = shape_of(call.ty)
    sizes = [*(type_shape(x.ty)[-2] for x in all_panels(call)), n]
    return 2 * numel(rows) * sum(a * b for a, b in itertools.pairwise(sizes))


def _choose(call: ir.Call, target: CpuTarget) -> MlpPlan:
    lanes, m = target.lanes(str(call.ty.dtype)), numel(type_shape(call.ty)[:-1])
    rows = min(tile_rows(target, type_shape(x.ty)[-1] // lanes, m) for x in all_panels(call))
    tiles = min(ix.ceil_div(typical(m), 4 * rows * target.cores), _TASK_TILES)
    return MlpPlan("a row tile's hidden activations stay in L1", rows, lanes, tiles, parallel=True)


def _space(default: MlpPlan, call: ir.Call, target: CpuTarget) -> Space[MlpPlan]:
    return Space(default, {"rows": range(1, default.rows + 1), "tiles": powers_of_two(1, 256)})


class _LastLayer:
    """The sizes of the last layer's GEMM."""

    def __init__(self, call: ir.Call) -> None:
        self.result = type_shape(call.ty)
        self.batch, self.m, self.n = 1, numel(self.result[:-1]), self.result[-1]

    def result_index(self, item: Dim, row: Dim, column: Coord) -> Index:
        return Index.in_row(self.result, row, column)


class _Emitter(BlockedGemm):
    """Emits the last layer as a GEMM, in which a row tile first computes its left operand."""

    def __init__(self, kernel: CpuKernel, plan: MlpPlan) -> None:
        count, _, width = type_shape(kernel.call.args[1].ty)[-3:]
        tile = plan.rows, width // plan.lanes, plan.lanes
        last = GemmPlan(plan.reason, *tile, plan.tiles, count, 1, 0, plan.parallel)
        super().__init__(kernel, last, _LastLayer(kernel.call), 1)

    def start_tile(self) -> None:
        """Computes the hidden layers. Unlike the last, they always take a tile's full height."""
        e, call, rows = self.e, self.kernel.call, range(self.plan.rows)
        self.source, self.row_length = (
            self.kernel.memory[call.args[0]],
            type_shape(call.args[0].ty)[-1],
        )
        numbers = (ix.min(ix.add(self.top, row), self.sizes.m - 1) for row in rows)
        offsets = [e.let(ix.mul(number, self.row_length), "row") for number in numbers]
        layers = zip(call.args[3::2], call.args[4::2], call.attrs["activations"], strict=True)
        for panels, bias, activation in layers:
            count, _, width = type_shape(panels.ty)[-3:]
            hidden = e.local("hidden", self.kernel.dtype, len(rows) * count * width)
            self._hidden_layer(panels, offsets, hidden)
            self.source, self.row_length = hidden, count * width
            self._activate(bias, str(activation))
            offsets = [row * self.row_length for row in rows]

    def _hidden_layer(self, panels: Value, offsets: list[Dim], hidden: tirx.Buffer) -> None:
        e, lanes, (count, _, width) = self.e, self.plan.lanes, type_shape(panels.ty)[-3:]
        zero = vec.splat(vec.number(0, self.kernel.dtype), lanes)
        with e.range(count, "p") as p:
            tile = Tile(e, len(offsets), width // lanes, lanes, lambda *_: zero)
            self._multiply_panel(tile, offsets, panels, p)
            for row, column, total in tile.results():
                e.put(hidden, ix.add(column, ix.mul(ix.add(p, row * count), width)), total)

    def _activate(self, bias: Value, name: str) -> None:
        e, kernel = self.e, self.kernel
        operand = relax.Var("hidden", bias.ty)
        call = ir.Call(ir.Op.get(f"relax.{name}"), [operand], None, [], None, bias.ty)
        with e.range(self.plan.rows, "row") as row:

            def activate(column: Coord) -> None:
                at = ix.add(column, ix.mul(row, self.row_length))
                total = e.keep(e.get(self.source, at) + e.get(kernel.memory[bias], column))
                e.put(self.source, at, elementwise.apply(e, call, [total]))

            e.for_lanes(type_shape(bias.ty)[-1], 2 * self.plan.lanes, activate)

    def _multiply_panel(self, tile: Tile, offsets: list[Dim], panels: Value, p: Dim) -> None:
        e, (k, width) = self.e, type_shape(panels.ty)[-2:]

        def left(row: int, step: Dim) -> Vector:
            return e.get(self.source, ix.add(offsets[row], step))

        def right(step: Dim, column: Coord) -> Vector:
            row = ix.add(ix.mul(p, k), step)
            return e.get(self.kernel.memory[panels], ix.add(column, ix.mul(row, width)))

        tile.accumulate(k, left, right, FMA.import_into(e, self.plan.lanes))

    def multiply(self, shape: TileShape, sums: Sums) -> None:
        offsets: list[Dim] = [row * self.row_length for row in range(shape.rows)]
        with each_panel(self.e, shape, sums) as (p, tile):
            self._multiply_panel(tile, offsets, self.kernel.call.args[1], p)


IMPLEMENTATION = Implementation(
    MlpPlan, _choose, lambda kernel, plan: _Emitter(kernel, plan).emit(), _space
)
