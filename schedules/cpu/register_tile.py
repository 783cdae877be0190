"""The tile of accumulators in vector registers, which matmul, convolution and attention share."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim
from tessera_tvm.schedules.common import Coord, Emitter, Register, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.cpu.microkernels import FMA, MatrixMultiplyAdd, MicroKernel, MultiplyAdd
from tessera_tvm.schedules.plan import typical

UNROLL = 4  # steps along K in one iteration of the inner loop
MAX_VECTORS = 6  # the widest tile that tuning tries
MAX_STACK_BYTES = 256 << 10  # the most that a task's spilled accumulators may take

# Each row of a tile is a stream through memory, and takes an address register. More rows would
# exhaust those registers, and also the ways of an L1 set when rows are a multiple of 4 KB apart.
_MAX_ROWS = 8
_STEP_OVERHEAD = 2.5  # cycles; fitted to attention, where 24 accumulators beat 16 by a tenth


def tile_rows(target: CpuTarget, vectors: int, rows: Dim, micro: MicroKernel = FMA) -> int:
    """Returns the tile height that fits the registers and divides `rows` most evenly."""
    free = target.registers - vectors - 1 - micro.spare_registers(vectors)
    most = min(max(free // vectors, 1), _MAX_ROWS)
    most -= most % 2 if micro.is_matrix and most > 1 else 0  # it takes rows in pairs
    if not isinstance(rows, int):
        return most
    return ix.ceil_div(typical(rows), ix.ceil_div(typical(rows), most))


def tile_vectors(
    target: CpuTarget, dtype: str, rows: Dim, columns: Dim, micro: MicroKernel = FMA
) -> int:
    """Returns the tile width, in vectors, with the fewest estimated cycles for this M and N."""

    def cycles(vectors: int) -> float:
        height = tile_rows(target, vectors, rows, micro)
        # Two FMA ports with a latency of four cycles, and two load ports. The vectors stream from
        # L2 and the broadcasts from L1, which costs a little even when the ports keep up.
        step = max(height * vectors / 2, (height + vectors) / 2, 4) + 0.15 * vectors + 0.05 * height
        panels = ix.ceil_div(typical(columns), vectors * target.lanes(dtype))
        return (step + _STEP_OVERHEAD) * panels / height

    return min(range(1, 5), key=cycles)


class Tile:
    """`rows` by `vectors` accumulators, each initialized to `start(row, column)`."""

    def __init__(
        self,
        e: CpuEmitter,
        rows: int,
        vectors: int,
        lanes: int,
        start: Callable[[int, Coord], Vector],
    ) -> None:
        self.e, self.rows = e, rows
        self.columns = [ix.lanes_at(v * lanes, lanes, aligned=True) for v in range(vectors)]
        self.accs: list[list[Register]] = [
            [e.register(start(row, column)) for column in self.columns] for row in range(rows)
        ]

    def accumulate(
        self,
        steps: Dim,
        left: Callable[[int, Dim], Vector],
        right: Callable[[Dim, Coord], Vector],
        multiply_add: MultiplyAdd | MatrixMultiplyAdd,
        each_block: Callable[[Dim], None] | None = None,
    ) -> None:
        """Adds `left(row, k) * right(k, column)` for each k. `each_block` runs every `UNROLL`."""
        e = self.e
        if isinstance(multiply_add, MatrixMultiplyAdd):
            return self._accumulate_pairs(steps, left, right, multiply_add.multiply, each_block)

        def step(k: Dim) -> None:
            vectors = [e.keep(right(k, column), "right") for column in self.columns]
            for row, accs in enumerate(self.accs):
                scalar = e.keep(left(row, k), "left")
                for acc, vector in zip(accs, vectors, strict=True):
                    acc.set(multiply_add(scalar, vector, acc.get()))

        self._along_k(steps, step, each_block)

    def _accumulate_pairs(
        self,
        steps: Dim,
        left: Callable[[int, Dim], Vector],
        right: Callable[[Dim, Coord], Vector],
        multiply: MultiplyAdd,
        each_block: Callable[[Dim], None] | None,
    ) -> None:
        """Accumulates with a matrix instruction. Meanwhile two rows of four are two 2x2 blocks."""
        e = self.e
        spare = [[e.register(acc.get()) for acc in self.accs[-1]]] * (self.rows % 2)
        rows = self.accs + spare  # an odd last row is computed twice
        pairs = [list(zip(*rows[n : n + 2], strict=True)) for n in range(0, len(rows), 2)]

        def swap_corners() -> None:
            for upper, lower in itertools.chain(*pairs):
                both = [e.keep(upper.get()), e.keep(lower.get())]
                upper.set(vec.shuffle(both, [0, 1, 4, 5]))
                lower.set(vec.shuffle(both, [2, 3, 6, 7]))

        def step(k: Dim) -> None:
            halves = [
                [e.keep(right(k, ix.Lanes(ix.first(column) + n, 2)), "right") for n in (0, 2)]
                for column in self.columns
            ]
            for number, pair in enumerate(pairs):
                words = [left(min(2 * number + n, self.rows - 1), k) for n in (0, 1)]
                both = e.keep(vec.shuffle(words, [0, 1]), "left")
                for acc, half in zip(itertools.chain(*pair), itertools.chain(*halves), strict=True):
                    acc.set(multiply(both, half, acc.get()))

        swap_corners()
        self._along_k(steps, step, each_block)
        swap_corners()

    def _along_k(
        self, steps: Dim, step: Callable[[Dim], None], each_block: Callable[[Dim], None] | None
    ) -> None:
        e = self.e
        blocks = e.let(ix.div(steps, UNROLL), "blocks")
        if not isinstance(blocks, int) or blocks:
            with e.range(blocks, "k") as block:
                if each_block:
                    each_block(block)
                for n in range(UNROLL):
                    step(ix.add(ix.mul(block, UNROLL), n))
        if not ix.is_multiple(steps, UNROLL):
            rest = ix.mod(steps, UNROLL)
            with e.ranges([rest], "k") if isinstance(rest, int) else e.rolled([rest], "k") as (k,):
                step(ix.add(ix.mul(blocks, UNROLL), k))

    def set(self, value: Callable[[int, Coord], Vector]) -> None:
        for row, accs in enumerate(self.accs):
            for column, acc in zip(self.columns, accs, strict=True):
                acc.set(value(row, column))

    def results(self) -> Iterator[tuple[int, Coord, Vector]]:
        for row, accs in enumerate(self.accs):
            for column, acc in zip(self.columns, accs, strict=True):
                yield row, column, acc.get()


@dataclass(frozen=True)
class RowTiles:
    """Cuts rows into tiles of `height` or one fewer, so that no padding rows are computed."""

    rows: Dim
    height: int

    @property
    def count(self) -> Dim:
        return ix.ceil_div(self.rows, self.height)

    @property
    def tall(self) -> Dim:
        """The number of leading tiles that have the full height."""
        return ix.max(self.rows - self.count * (self.height - 1), 0)

    @property
    def overhangs(self) -> bool:
        """Whether the last tile may run past the end, even at the smaller height."""
        return not isinstance(self.rows, int) or self.count * (self.height - 1) > self.rows

    def start(self, tile: Dim) -> Dim:
        return ix.add(ix.mul(tile, self.height - 1), ix.min(tile, self.tall))

    def size(self, tile: Dim) -> Dim:
        return ix.min(self.start(ix.add(tile, 1)), self.rows) - self.start(tile)

    def dispatch(self, e: Emitter, tile: Dim, body: Callable[[int], None]) -> None:
        """Emits `body(height)` for each height that `tile` may have, under a branch if needed."""
        if self.height == 1 or (isinstance(self.rows, int) and self.tall in (0, self.count)):
            body(self.height if self.height == 1 or self.tall else self.height - 1)
            return
        with e.when(ix.expr(tile) < ix.expr(self.tall)):
            body(self.height)
        with e.otherwise():
            if isinstance(self.rows, int) or self.height <= 2:
                body(self.height - 1)
                return
            with e.when(ix.expr(self.rows) > 1):
                body(self.height - 1)
            with e.otherwise():  # a single row, as in LLM decoding
                body(1)
