"""The `block_matmul` family: float32 activations times weights that are quantized in blocks.

A task takes one panel. For a few rows, it multiplies the values as it unpacks them, and scales each
block's sum once. For more, it dequantizes the panel, and runs the float32 GEMM's inner loops on it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.quantized import BLOCK_MATMUL as OPERATOR
from tessera_tvm.ir.quantized import as_float_matmul
from tessera_tvm.ir.types import Dim, as_expr, numel, type_shape
from tessera_tvm.runtime.block_panels import WIDTH, WORD_BITS
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.cpu.panel_sweep import Operand, Panels, Rows, Sums, TileShape, sweep
from tessera_tvm.schedules.cpu.register_tile import RowTiles, tile_rows
from tessera_tvm.schedules.family import Family, Implementation, ShapeOf
from tessera_tvm.schedules.plan import TYPICAL_SIZE, Plan

_FEW_ROWS = 3  # up to here, unpacking for each row costs less than dequantizing once
_TASK_ROWS = 192  # enough to repay the dequantizing
_PARALLEL_WORK = 1 << 16  # multiply-adds
_CHAINS = 8  # independent sums, which hide the latency of two FMA ports
_AHEAD = 1024  # words between a load and its prefetch


@dataclass(frozen=True)
class BlockPlan(Plan):
    lanes: int
    rows: int  # of the register tile
    vectors: int
    parallel: bool

    PLAIN: ClassVar = {"parallel": False}


def _flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    return 2 * numel(shape_of(call.ty)) * shape_of(call.args[0].ty)[-1]


def _choose(call: ir.Call, target: CpuTarget) -> BlockPlan:
    work, vectors = _flops(call, type_shape) // 2, 4 if target.registers >= 32 else 2
    lanes = min(target.lanes("float32"), WIDTH // vectors)
    parallel = target.cores > 1 and not (isinstance(work, int) and work < _PARALLEL_WORK)
    rows = tile_rows(target, vectors, TYPICAL_SIZE)
    return BlockPlan("a panel of weights for each task", lanes, rows, vectors, parallel)


class _BlockGemm:
    def __init__(self, kernel: CpuKernel, plan: BlockPlan) -> None:
        call = kernel.call
        self.kernel, self.e, self.plan = kernel, kernel.e, plan
        self.left, self.words, self.grids = (kernel.memory[x] for x in call.args)
        *rows, self.k = type_shape(call.args[0].ty)
        self.m, self.n = numel(rows), kernel.shape[-1]
        self.panels, self.blocks = type_shape(call.args[2].ty)[:2]
        self.block, self.bits = self.k // self.blocks, int(call.attrs["bits"])
        self.per_word = WORD_BITS // self.bits
        self.columns = range(0, WIDTH, plan.lanes)

    def emit(self) -> None:
        if isinstance(self.m, int):
            return self._few_rows() if self.m <= _FEW_ROWS else self._many_rows()
        with self.e.when(ix.expr(self.m) <= _FEW_ROWS):
            self._few_rows()
        with self.e.otherwise():
            self._many_rows()

    def _vector(self, array: tirx.Buffer, line: Dim, column: int) -> Vector:
        at = ix.lanes_at(ix.add(ix.mul(line, WIDTH), column), self.plan.lanes, aligned=True)
        return self.e.keep(self.e.get(array, at))

    def _grid(self, panel: Dim, block: Dim, column: int) -> list[Vector]:
        """Loads the scales and the zero points."""
        line = ix.mul(ix.add(ix.mul(panel, self.blocks), block), 2)
        return [self._vector(self.grids, ix.add(line, n), column) for n in (0, 1)]

    def _lines(self, panel: Dim, block: Dim) -> Iterator[tuple[Dim, Dim]]:
        """Opens a loop over a block's lines of words. Yields a line, and its first value's k."""
        e, count = self.e, self.block // self.per_word
        with e.rolled([count], "line") as (n,):
            k = e.let(ix.add(ix.mul(block, self.block), ix.mul(n, self.per_word)), "k")
            line = ix.add(ix.mul(ix.add(ix.mul(panel, self.blocks), block), count), n)
            line = e.let(line, "line")
            for column in range(0, WIDTH, LINE_BYTES // 4):
                e.prefetch(self.words, ix.add(ix.mul(line, WIDTH), _AHEAD + column))
            yield line, k

    def _field(self, words: Vector, n: int) -> Vector:
        """Returns each word's nth value, divided by `_factor(n)`. That saves a shift."""
        shift = n * self.bits
        if n == self.per_word - 1:
            field = words >> vec.like(shift, words)
        else:
            field = words & vec.like((1 << self.bits) - 1 << shift, words)
        return self.e.keep(vec.cast(vec.reinterpret(field, "int32"), "float32"))

    def _factor(self, n: int) -> float:
        return 1.0 if n == self.per_word - 1 else 2.0 ** (-n * self.bits)

    def _few_rows(self) -> None:
        e = self.e
        with (
            e.scratch("scaled", "float32", _FEW_ROWS * self.k) as scaled,
            e.scratch("totals", "float32", _FEW_ROWS * self.blocks) as totals,
        ):
            self._prepare_rows(scaled, totals)
            with e.range(self.panels, "panel", parallel=self.plan.parallel) as panel:
                sums = e.local("sums", "float32", WIDTH)
                with e.rolled([self.m], "row") as (row,):
                    with e.outlined("unpack_and_multiply"):
                        self._multiply_row(panel, row, scaled, totals, sums)
                    self._store(panel, row, sums, 0)

    def _prepare_rows(self, scaled: tirx.Buffer, totals: tirx.Buffer) -> None:
        """Sums each block of the left operand, and applies `_factor` to each of its elements."""
        e, count = self.e, WORD_BITS // 2  # every block is a multiple of this long
        numbers = [vec.number(self._factor(n % self.per_word), "float32") for n in range(count)]
        factors = e.keep(vec.shuffle(numbers, list(range(count))))
        with e.rolled([ix.mul(self.m, self.blocks)], "block") as (block,):
            total = e.register(vec.like(0, factors))
            with e.range(self.block // count, "j") as j:
                at = ix.lanes_at(ix.add(ix.mul(block, self.block), ix.mul(j, count)), count)
                x = e.keep(e.get(self.left, at))
                total.set(total.get() + x)
                e.put(scaled, at, x * factors)
            e.put(totals, block, -e.reduce_lanes(total.get(), vec.add))

    def _multiply_row(
        self, panel: Dim, row: Dim, scaled: tirx.Buffer, totals: tirx.Buffer, sums: tirx.Buffer
    ) -> None:
        e, lanes = self.e, self.plan.lanes
        zero = vec.splat(vec.number(0, "float32"), lanes)
        chains = max(_CHAINS // len(self.columns), 1)
        results = {column: e.register(zero) for column in self.columns}
        with e.rolled([self.blocks], "block") as (block,):
            parts = {column: [e.register(zero) for _ in range(chains)] for column in self.columns}
            for line, k in self._lines(panel, block):
                start = e.let(ix.add(ix.mul(row, self.k), k), "start")
                xs = [e.keep(e.get(scaled, ix.add(start, n))) for n in range(self.per_word)]
                for column, chain in parts.items():
                    words = self._vector(self.words, line, column)
                    for n, x in enumerate(xs):
                        part = chain[n % chains]
                        part.set(self._field(words, n) * vec.splat(x, lanes) + part.get())
            negated = vec.splat(
                e.keep(e.get(totals, ix.add(ix.mul(row, self.blocks), block))), lanes
            )
            for column, chain in parts.items():
                scales, zeros = self._grid(panel, block, column)
                total = e.keep(sum((part.get() for part in chain), zeros * negated))
                results[column].set(total * scales + results[column].get())
        for column, result in results.items():
            e.put(sums, ix.lanes_at(column, lanes), result.get())

    def _many_rows(self) -> None:
        e, plan, tiles = self.e, self.plan, RowTiles(self.m, self.plan.rows)
        width, parts = plan.vectors * plan.lanes, e.let(ix.ceil_div(self.m, _TASK_ROWS), "parts")
        with e.range(ix.mul(parts, self.panels), "task", parallel=plan.parallel) as task:
            part, panel = (e.let(x) for x in ix.unravel(task, (parts, self.panels)))
            sums = e.local("sums", "float32", plan.rows * WIDTH)
            with e.scratch("weights", "float32", self.k * WIDTH) as weights:
                self._dequantize(panel, weights, width)
                first, count = e.share(tiles.count, part, parts)
                right = Panels(Operand(weights, "float32"), as_expr(0), as_expr(self.k * width))
                place = Sums(sums, *map(as_expr, (0, WIDTH, WIDTH // width)))
                with e.range(count, "tile") as nth:
                    tile = e.let(ix.add(first, nth), "tile")
                    top = e.let(tiles.start(tile), "top")

                    def multiply(height: int) -> None:
                        numbers = (ix.min(ix.add(top, n), self.m - 1) for n in range(height))
                        starts = tuple(as_expr(ix.mul(n, self.k)) for n in numbers)
                        rows = Rows(Operand(self.left, "float32"), starts)
                        shape = TileShape(height, plan.vectors, plan.lanes)
                        sweep(e, shape, place, rows, right, self.k, ())

                    tiles.dispatch(e, tile, multiply)
                    with e.rolled([tiles.size(tile)], "row") as (row,):
                        self._store(panel, ix.add(top, row), sums, ix.mul(row, WIDTH))

    def _dequantize(self, panel: Dim, weights: tirx.Buffer, width: int) -> None:
        """Writes a panel in float32, as narrower panels of `width` columns."""
        e, lanes = self.e, self.plan.lanes
        with e.rolled([self.blocks], "block") as (block,):
            for line, k in self._lines(panel, block):
                for column in self.columns:
                    scales, zeros = self._grid(panel, block, column)
                    words = self._vector(self.words, line, column)
                    start = column // width * width * self.k + column % width
                    for n in range(self.per_word):
                        value = self._field(words, n) * vec.like(self._factor(n), zeros) - zeros
                        at = ix.add(ix.mul(ix.add(k, n), width), start)
                        e.put(weights, ix.lanes_at(at, lanes, aligned=True), e.keep(value) * scales)

    def _store(self, panel: Dim, row: Dim, sums: tirx.Buffer, offset: Dim) -> None:
        e, start = self.e, ix.mul(panel, WIDTH)

        def store(column: Coord) -> None:
            value = e.get(sums, ix.add(column, offset - start))
            self.kernel.write(Index.in_row(self.kernel.shape, row, column), value)

        count = WIDTH if self.n % WIDTH == 0 else ix.min(self.n - start, WIDTH)
        e.for_lanes(count, self.plan.lanes, store, start, rolled=True)


BLOCK_MATMUL = Family(
    "block_matmul",
    [OPERATOR.name],
    cpu=Implementation(BlockPlan, _choose, lambda kernel, plan: _BlockGemm(kernel, plan).emit()),
    accepts=lambda call, target: not target.strict,
    reference=as_float_matmul,
    inlined=(),
    flops=_flops,
)
