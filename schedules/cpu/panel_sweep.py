"""The inner loops of the CPU GEMMs, which multiply one tile of rows by some packed panels.

They know nothing of a kernel's shapes or epilogue, so that kernels can share them as a routine.
Offsets count steps along K. A step is one element, or as many as the micro-kernel takes at once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import Dim, as_expr, numel, same_dim, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, casts, ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuEmitter, CpuKernel
from tessera_tvm.schedules.cpu.register_tile import UNROLL, Tile
from tessera_tvm.schedules.cpu.routines import call_routine

_LARGE_RESULT = 1 << 15  # elements; a smaller one is likely to be in L2
_SHORTEST_CALL = 32  # steps along K; with fewer, a call costs too much beside the arithmetic


class TileShape(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    dot: str = ""  # the name of the micro-kernel

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


class Operand(NamedTuple):
    """An array, and the dtype of the elements that it stores."""

    array: tirx.Buffer
    dtype: str


class Rows(NamedTuple):
    """A tile of the left operand. A row has a run of steps along K for each position in `taps`."""

    source: Operand
    starts: tuple[Dim, ...]
    taps: tuple[Dim, ...] = ()
    tap_strides: tuple[Dim, ...] = ()
    step: int = 1  # the distance from one step of a row to the next


class Panels(NamedTuple):
    """Packed panels of the right operand."""

    source: Operand
    start: Dim
    stride: Dim = 0


class Prefetch(NamedTuple):
    """The cache lines to prefetch in each block of `UNROLL` steps, which lie `gap` apart.

    Beyond two `lines`, a gap of zero leaves out all but the first. With `streams`, only that many
    lie `gap` apart. The others follow those directly, and only if `is_fast` is positive.
    """

    array: tirx.Buffer
    start: Dim
    stride: Dim  # from one panel to the next
    pace: Dim  # from one block to the next
    lines: int = 1
    gap: Dim = 0
    streams: int = 0
    is_fast: Dim = 0


class Results(NamedTuple):
    """The tile of a tensor that the epilogue will touch, whose rows are prefetched."""

    array: tirx.Buffer
    start: Dim
    stride: Dim
    wanted: Dim  # 0 leaves them out


def epilogue_results(kernel: CpuKernel, corner: Index, wanted: Dim) -> tuple[Results, ...]:
    """Returns where the epilogue will store a tile's results, and any residual that it reads.

    There are at least two, wanted or not, so that most kernels can call the same routine.
    """
    size = numel(kernel.shape)
    arrays = [
        array
        for var, array in kernel.memory.items()
        if var not in set(kernel.call.args) and same_dim(numel(type_shape(var.ty)), size)
    ]
    arrays += kernel.results if kernel.padding is None else []
    if isinstance(size, int) and size < _LARGE_RESULT:
        arrays = []
    place = as_expr(kernel.e.let(corner.flat, "result")), as_expr(kernel.shape[-1])
    unwanted = [Results(kernel.results[0], *place, as_expr(0))] * (2 - len(arrays))
    return (*(Results(array, *place, wanted) for array in arrays), *unwanted)


class Sums(NamedTuple):
    """The accumulators of a row tile and `panels` panels, which are spilled side by side."""

    array: tirx.Buffer
    start: Dim
    stride: Dim  # from one row to the next
    panels: Dim = 1
    resumes: Dim = 0  # whether the array holds the sums of earlier passes
    results: tuple[Results, ...] = ()


@contextmanager
def each_panel(e: CpuEmitter, shape: TileShape, sums: Sums) -> Iterator[tuple[Dim, Tile]]:
    """Loops over the panels, and yields the number and the accumulators of each."""
    with e.rolled([sums.panels], "p") as (p,):
        start = e.let(ix.add(sums.start, ix.mul(p, shape.width)), "sums")

        def slot(row: int, column: Coord) -> Coord:
            return ix.add(column, ix.add(start, ix.mul(row, sums.stride)))

        zero = vec.splat(vec.number(0, str(sums.array.dtype)), shape.lanes)
        tile = Tile(e, shape.rows, shape.vectors, shape.lanes, lambda *_: zero)
        if not isinstance(sums.resumes, int) or sums.resumes:
            with e.when(as_expr(sums.resumes) > 0):
                tile.set(lambda row, column: e.get(sums.array, slot(row, column)))
        for results in sums.results:
            line = LINE_BYTES // numpy_dtype(str(results.array.dtype)).itemsize
            with e.when(as_expr(results.wanted) > 0):
                for row in range(shape.rows):
                    first = ix.add(results.start + p * shape.width, ix.mul(row, results.stride))
                    for offset in range(0, shape.width, line):
                        e.prefetch(results.array, ix.add(first, offset))
        yield p, tile
        for row, column, total in tile.results():
            e.put(sums.array, slot(row, column), total)


def sweep(
    e: CpuEmitter,
    shape: TileShape,
    sums: Sums,
    rows: Rows,
    panels: Panels,
    run: Dim,
    prefetches: tuple[Prefetch, ...],
    shortest_call: int = 0,
) -> None:
    """Multiplies the rows by each panel, with `run` steps along K for each tap.

    This calls a routine, unless a sum is known to be short, or shorter than `shortest_call`.
    """
    steps = ix.mul(numel(rows.taps), run)
    blocks, rest = ix.div(run, UNROLL), 0 if ix.is_multiple(run, UNROLL) else ix.mod(run, UNROLL)
    if isinstance(steps, int) and steps < max(shortest_call, _SHORTEST_CALL):
        return _gemm_tile(e, shape, sums, rows, panels, (blocks, rest), prefetches)
    rest = rest if isinstance(rest, int) and not rest else as_expr(rest)
    call_routine(e, _gemm_tile, shape, sums, rows, panels, (as_expr(blocks), rest), prefetches)


def _gemm_tile(
    e: CpuEmitter,
    shape: TileShape,
    sums: Sums,
    rows: Rows,
    panels: Panels,
    run: tuple[Dim, Dim],
    prefetches: tuple[Prefetch, ...],
) -> None:
    """`run` holds the whole blocks of `UNROLL` steps, and the steps that are left."""
    multiply_add = microkernels.BY_NAME[shape.dot].import_into(e, shape.lanes)
    steps = ix.add(ix.mul(run[0], UNROLL), run[1])

    def read(operand: Operand, at: Coord) -> Vector:
        stored = e.get(operand.array, at)
        if shape.dot:  # it takes whole words
            return stored
        return vec.cast(casts.from_storage(stored, operand.dtype), str(sums.array.dtype))

    def left(shift: Dim, row: int, k: Dim) -> Vector:
        return read(rows.source, ix.add(ix.add(rows.starts[row], shift), ix.mul(k, rows.step)))

    def right(start: Dim, k: Dim, column: Coord) -> Vector:
        return read(panels.source, ix.add(column, ix.add(start, ix.mul(k, shape.width))))

    def prefetch(p: Dim, done: Dim, block: Dim) -> None:
        for x in prefetches:
            _prefetch(e, x, ix.add(ix.add(x.start, ix.mul(p, x.stride)), done), block)

    with each_panel(e, shape, sums) as (p, tile), e.rolled(rows.taps, "tap") as tap:
        shift = e.let(sum(map(ix.mul, tap, rows.tap_strides)), "shift")
        done = e.let(ix.mul(ix.ravel(tap, rows.taps), ix.mul(steps, shape.width)), "done")
        start = e.let(ix.add(ix.add(panels.start, ix.mul(p, panels.stride)), done), "panel")
        operands = partial(left, shift), partial(right, start)
        tile.accumulate(steps, *operands, multiply_add, partial(prefetch, p, done))


def _prefetch(e: CpuEmitter, lines: Prefetch, start: Dim, block: Dim) -> None:
    streams = lines.streams or lines.lines
    line = LINE_BYTES // numpy_dtype(str(lines.array.dtype)).itemsize

    def fetch(number: int) -> None:
        at = ix.add(ix.add(start, ix.mul(block, lines.pace)), ix.mul(number % streams, lines.gap))
        e.prefetch(lines.array, ix.add(at, number // streams * line))

    fetch(0)
    if lines.lines == 2:  # this costs less than a branch
        fetch(1)
    elif lines.lines > 2:
        with e.when(as_expr(lines.gap) > 0):
            for number in range(1, streams):
                fetch(number)
            if streams < lines.lines:
                with e.when(as_expr(lines.is_fast) > 0):
                    for number in range(streams, lines.lines):
                        fetch(number)
