"""The `grouped_matmul` family: each run of rows is multiplied by a matrix of its own.

This is the GEMM of a mixture of experts, whose tokens are sorted by expert. The lengths of the runs
are data, so a task takes some packed panels of one matrix and finds its rows at run time.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar

import numpy as np
from tvm import ir, relax, tirx
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir import builder
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, Value, as_expr, is_float, numel, tensor_type, type_shape
from tessera_tvm.schedules.common import Coord, Index, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.microkernels import FMA
from tessera_tvm.schedules.cpu.register_tile import UNROLL, RowTiles, Tile, tile_rows, tile_vectors
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.plan import TYPICAL_SIZE, Plan, Space, powers_of_two, typical

_MAX_SEPARATE_GROUPS = 256  # a matmul for each of more would take too long to compile


def _result_type(call: ir.Call) -> relax.TensorType:
    x, weights = (arg.ty for arg in call.args[:2])
    columns = call.attrs["columns"] if is_packed(call) else type_shape(weights)[2]
    return tensor_type((type_shape(x)[0], columns), str(weights.dtype))


# `grouped_matmul(x, weights, ends)` multiplies the rows of x up to `ends[g]`, that no earlier group
# took, by `weights[g]`, and gives zeros for any rows that are left. The ends are int64, and their
# number is static. For its kernel, the weights are a `PACK` of matrices of so many `columns`.
grouped_matmul = Operator("grouped_matmul", _result_type)


def is_packed(call: ir.Call) -> bool:
    return bool(call.args[1].ty.ndim == 4)


def panel_width(target: CpuTarget, dtype: str, columns: int) -> int:
    return tile_vectors(target, dtype, TYPICAL_SIZE, columns) * target.lanes(dtype)


def as_matmuls(call: ir.Call) -> Value:
    """Computes a grouped matmul with one matmul, of a size found at run time, for each group."""
    x, weights, ends = call.args
    (rows, _), (groups, depth, columns) = builder.shape(x), builder.shape(weights)
    earlier = builder.constant(np.tri(groups, dtype=bool))
    furthest = R.max(R.where(earlier, ends, builder.scalar(0, "int64")), 1)
    furthest = R.maximum(furthest, builder.scalar(0, "int64"))
    edges = [as_expr(0), *(tirx.Var(f"end{group}", "int64") for group in range(groups))]
    builder.read_sizes(R.minimum(furthest, builder.size_tensor([rows])), edges[1:])

    def part(tensor: Value, start: Dim, stop: Dim, *sizes: Dim) -> Value:
        return R.reshape(R.strided_slice(tensor, [0], [start], [stop], assume_inbound=True), sizes)

    results = [
        R.matmul(part(x, a, b, b - a, depth), part(weights, n, n + 1, depth, columns))
        for n, (a, b) in enumerate(pairwise(edges))
    ]
    spare = R.broadcast_to(builder.scalar(0, builder.dtype(call)), (rows - edges[-1], columns))
    return R.reshape(R.concat([*results, spare], 0), (rows, columns))


def _accepts(call: ir.Call, target: Target) -> bool:
    """Declines what the `matmul` family does better: dot products, and passes along K."""
    if is_packed(call):
        return True
    (groups, depth, columns), dtype = type_shape(call.args[1].ty), str(call.ty.dtype)
    if not (isinstance(depth, int) and isinstance(columns, int) and depth * columns):
        return False
    assert isinstance(target, CpuTarget)
    if is_float(dtype) and groups > _MAX_SEPARATE_GROUPS:
        return True
    if not is_float(dtype) or (dtype == "bfloat16" and target.bfloat16_dot):
        return False
    panel_bytes = depth * panel_width(target, dtype, columns) * numpy_dtype(dtype).itemsize
    return panel_bytes <= target.l2_bytes // 2


@dataclass(frozen=True)
class GroupedPlan(Plan):
    rows: int  # the height of the register tile
    lanes: int
    panels: int  # per task
    splits: int  # the tasks that share one group's rows
    parallel: bool

    PLAIN: ClassVar = {"rows": 1, "panels": 1, "splits": 1, "parallel": False}


def _choose(call: ir.Call, target: CpuTarget) -> GroupedPlan:
    _, panels, _, width = map(typical, type_shape(call.args[1].ty))
    lanes = target.lanes(str(call.ty.dtype))
    return GroupedPlan(
        "one group alone has work for every thread; each panel is prefetched during the last",
        tile_rows(target, width // lanes, TYPICAL_SIZE),
        lanes,
        panels=max(panels // (4 * target.cores), 1),
        splits=ix.ceil_div(target.cores, panels),
        parallel=True,
    )


def _space(default: GroupedPlan, call: ir.Call, target: CpuTarget) -> Space[GroupedPlan]:
    knobs = {"panels": powers_of_two(1, 64), "splits": powers_of_two(1, 16)}
    return Space(default, {"rows": range(1, default.rows + 1), **knobs})


class _Emitter:
    def __init__(self, kernel: CpuKernel, plan: GroupedPlan) -> None:
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.x, self.weights, self.ends = kernel.call.args
        self.groups, self.panels, self.depth, self.width = type_shape(self.weights.ty)

    def emit(self) -> None:
        e, plan, edges = self.e, self.plan, self._edges()
        grid = self.groups + 1, plan.splits, ix.ceil_div(self.panels, plan.panels)
        with e.range(numel(grid), "task", parallel=plan.parallel) as task:
            group, split, run = (e.let(coord) for coord in ix.unravel(task, grid))
            top = e.let(e.get(edges, group), "top")
            tiles = RowTiles(e.let(e.get(edges, group + 1) - top, "rows"), plan.rows)
            first, count = e.share(tiles.count, split, plan.splits)
            self.spill = e.local("acc", self.kernel.dtype, plan.rows * self.width)
            with (
                e.range(ix.min(self.panels - run * plan.panels, plan.panels), "p") as p,
                e.range(count, "tile") as nth,
            ):
                panel, tile = (
                    e.let(run * plan.panels + p, "panel"),
                    e.let(ix.add(first, nth), "tile"),
                )
                start, size = e.let(top + tiles.start(tile), "start"), e.let(tiles.size(tile))
                rows = [ix.add(start, ix.min(row, size - 1)) for row in range(plan.rows)]
                tiles.dispatch(
                    e, tile, lambda n: self._multiply(rows[:n], group, panel, nth, count)
                )
                self._epilogue(start, size, panel)

    def _edges(self) -> tirx.Buffer:
        """Finds where each group starts. The rows that are left over form one more group."""
        e, rows = self.e, self.kernel.shape[0]
        edges = e.local("edges", "int64", self.groups + 2)
        e.put(edges, 0, as_expr(0))
        with e.range(self.groups, "group") as group:
            end = ix.min(self.kernel.read(self.ends, [group]), rows)
            e.put(edges, group + 1, ix.max(end, e.get(edges, group)))
        e.put(edges, self.groups + 1, as_expr(rows))
        return edges

    def _multiply(self, rows: list[Dim], group: Dim, panel: Dim, nth: Dim, count: Dim) -> None:
        """Multiplies the `nth` of `count` row tiles by a panel, and spills the accumulators."""
        kernel, e, lanes, size = self.kernel, self.e, self.plan.lanes, self.depth * self.width
        offsets = [e.let(row * self.depth, "row") for row in rows]
        source = e.let((group * self.panels + panel) * size, "source")
        line = LINE_BYTES // numpy_dtype(str(self.weights.ty.dtype)).itemsize
        pace = e.let(ix.ceil_div(UNROLL * self.width, count), "pace")
        ahead = e.let(source + size + nth * pace * (self.depth // UNROLL), "ahead")

        def prefetch(block: Dim) -> None:  # each tile fetches its share of the next panel
            e.prefetch(kernel.memory[self.weights], ahead + block * pace)
            with e.when(ix.expr(pace) > line):
                for offset in range(line, UNROLL * self.width, line):
                    e.prefetch(kernel.memory[self.weights], ahead + block * pace + offset)

        def read(tensor: Value, flat: Coord) -> ir.Expr:
            return kernel.read(tensor, Index(type_shape(tensor.ty), flat=flat))

        zero = vec.splat(vec.number(0, kernel.dtype), lanes)
        tile = Tile(e, len(rows), self.width // lanes, lanes, lambda *_: zero)
        # Beside skipping the last group, this loop makes the K loop the deepest, to which LLVM
        # gives its registers first.
        with e.range(vec.select(group < self.groups, e.opaque_one(), 0), "once"):
            tile.accumulate(
                self.depth,
                lambda row, k: read(self.x, ix.add(offsets[row], k)),
                lambda k, column: read(self.weights, ix.add(column, source + k * self.width)),
                FMA.import_into(e, lanes),
                prefetch,
            )
        for row, column, total in tile.results():
            e.put(self.spill, ix.add(column, row * self.width), total)

    def _epilogue(self, top: Dim, rows: Dim, panel: Dim) -> None:
        e, shape, start = self.e, self.kernel.shape, ix.mul(panel, self.width)
        width = self.width if shape[1] % self.width == 0 else ix.min(shape[1] - start, self.width)
        with e.range(rows, "row") as row:

            def store(column: Coord) -> None:
                total = e.get(self.spill, ix.add(column, row * self.width - start))
                self.kernel.write(Index(shape, (top + row, column)), total)

            e.for_lanes(width, self.plan.lanes, store, start)


GROUPED_MATMUL = Family(
    "grouped_matmul",
    [grouped_matmul.name],
    cpu=Implementation(
        GroupedPlan, _choose, lambda kernel, plan: _Emitter(kernel, plan).emit(), _space
    ),
    accepts=_accepts,
    reference=as_matmuls,
    inlined=(2,),
    flops=lambda call, shape_of: 2 * numel(shape_of(call.ty)) * shape_of(call.args[0].ty)[1],
)
