"""The inner loops of the `quantized_matmul` family, which all its kernels share as one routine.

A core reads memory fastest as several long streams. So a task's panels are cut into four runs, and
a *bundle* is one panel of each. Every strip of rows is multiplied by a bundle while that is in the
cache, and meanwhile prefetches its share of the next. Offsets count words.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.runtime.quantized_panels import BLOCK_LINES, PANEL
from tessera_tvm.schedules.common import Register, Vector, ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.families.weight_only.activations import (
    ROW_WORDS,
    TERM_WORDS,
    QuantizedRows,
    takes_bytes,
    takes_signed_weights,
    viewed,
)

STREAMS = 4
_NEAR = 16 * PANEL  # how far ahead a stream is prefetched, if it is read only once
_UNROLL = 4  # lines of 8-bit weights in one iteration
_GROUP_LINES = 4  # of 4-bit weights
_DIRECT_ROWS = 2  # so few rows take 4-bit weights from registers, and more from an expanded copy

Words = Callable[[int, int], Vector]  # returns 8-bit weights, given a line and a vector of the tile


class Machine(NamedTuple):
    """The constants of the inner loops."""

    dot: str  # the name of the micro-kernel
    lanes: int
    registers: int

    def fits(self, rows: int, panels: int) -> bool:
        """Tells whether a tile of this size stays in registers."""
        vectors = panels * PANEL // self.lanes
        if takes_bytes(self.dot):
            return 2 * rows * vectors + min(vectors, 2 * rows + 1) + 1 <= self.registers
        return rows * vectors + 2 * min(vectors, rows + 1) + 2 <= self.registers

    def tile_panels(self, rows: int) -> int:
        return next((n for n in (STREAMS, 2) if self.fits(rows, n)), 1)


class Panels(NamedTuple):
    """The consecutive panels that a task multiplies by."""

    words: tirx.Buffer
    bits: int
    blocks: Dim
    first: Dim
    count: Dim

    @property
    def size(self) -> Dim:
        return ix.mul(self.blocks, BLOCK_LINES[self.bits] * PANEL)

    def start(self, panel: Dim) -> Dim:
        return ix.mul(ix.add(self.first, panel), self.size)


class Block(NamedTuple):
    """The rows that a task multiplies, from the top of a strip, and the array for their sums."""

    top: Dim
    rows: Dim
    sums: tirx.Buffer  # a row has `PANEL` sums for each of the task's panels


class _Prefetch(NamedTuple):
    """Where a tile prefetches in each stream, from the start of its own panel."""

    lead: Dim
    pace: Dim  # for each line of 8-bit weights that it multiplies by


def multiply_block(
    e: CpuEmitter,
    machine: Machine,
    height: int,
    rows: QuantizedRows,
    panels: Panels,
    block: Block,
    expanded: tirx.Buffer | None,
) -> None:
    """Stores the sums of a block of rows, in strips of `height`, with some panels.

    For 4-bit weights, `expanded` has room for a bundle of 8-bit ones.
    """
    run = e.let(ix.ceil_div(panels.count, STREAMS), "run")
    strips = e.let(ix.ceil_div(block.rows, height), "strips")
    pace = e.let(ix.ceil_div(BLOCK_LINES[panels.bits], strips), "pace")
    with e.rolled([run], "bundle") as (bundle,):
        tiles = _Tiles(e, machine, rows._replace(height=height), panels, block, bundle, run)

        def by_strips() -> None:
            with e.rolled([strips], "strip") as (strip,):
                lead = panels.size + strip * pace * panels.blocks * BLOCK_LINES[8]
                if expanded is None:
                    lead = vec.select(strips > 1, lead, _NEAR)
                tile = partial(tiles.by_int8, expanded, _Prefetch(e.let(lead, "lead"), pace))
                tiles.for_strip(e.let(strip * height, "top"), height, tile)

        if expanded is None:
            return by_strips()
        with e.when(block.rows <= min(_DIRECT_ROWS, height)):
            tiles.for_strip(0, min(_DIRECT_ROWS, height), tiles.by_int4)
        with e.otherwise():
            expand_panels(e, machine.lanes, panels, tiles.numbers(0, STREAMS), expanded)
            by_strips()


def expand_panels(
    e: CpuEmitter, lanes: int, panels: Panels, numbers: Sequence[Dim], expanded: tirx.Buffer
) -> None:
    """Stores some of a task's panels of 4-bit weights, one after another, as 8-bit weights."""
    starts = [e.let(panels.start(number), "panel") for number in numbers]
    with e.rolled([2 * panels.blocks], "group") as (group,):
        for n, start in enumerate(starts):
            words = _int4_group(e, lanes, panels, [start], group)
            first = e.let((n * 2 * panels.blocks + group) * (2 * _GROUP_LINES * PANEL), "first")
            for vector, line in product(range(PANEL // lanes), range(2 * _GROUP_LINES)):
                at = ix.Lanes(first + (line * PANEL + vector * lanes), lanes)
                e.put(expanded, at, words(line, vector))


def _int4_group(
    e: CpuEmitter, lanes: int, panels: Panels, starts: Sequence[Dim], group: Dim
) -> Words:
    """Prefetches ahead of one group of 4-bit weights, and returns a function that expands them."""
    block = e.let((group >> as_expr(1)) * (BLOCK_LINES[4] * PANEL), "block")
    half = e.let(group & as_expr(1), "half")
    first = e.let(block + half * (_GROUP_LINES * PANEL), "first")
    for start, line in product(starts, range(_GROUP_LINES + 1)):
        e.prefetch(panels.words, start + first + (_NEAR + line * PANEL), level=1)
    columns = [start + n for start in starts for n in range(0, PANEL, lanes)]
    shift = vec.splat(vec.cast(half * 16, "int32"), lanes)
    steps, offsets = [], []
    for column in columns:
        pairs = e.get(panels.words, ix.Lanes(column + block + 2 * _GROUP_LINES * PANEL, lanes))
        parts = e.keep(viewed(pairs >> shift, "uint8"))
        picks = [n - n % 4 if n % 2 == 0 else 4 * lanes for n in range(4 * lanes)]
        steps.append(e.keep(viewed(vec.shuffle([parts, vec.like(0, parts)], picks), "uint16")))
        offsets.append(e.keep(vec.shuffle([parts], [n - n % 4 + 1 for n in range(4 * lanes)])))

    def words(line: int, vector: int) -> Vector:
        at = ix.Lanes(columns[vector] + first + line // 2 * PANEL, lanes)
        both = viewed(e.get(panels.words, at), "uint16")
        values = (both >> vec.like(4, both) if line % 2 else both) & vec.like(0x0F0F, both)
        # No byte of the product exceeds 255, so one 16-bit multiplication serves two weights.
        return viewed(viewed(e.keep(values) * steps[vector], "uint8") + offsets[vector], "int32")

    return words


class _Tile:
    """The accumulators of some rows and panels. A dot product of bytes has one for each term."""

    def __init__(self, e: CpuEmitter, machine: Machine, rows: int, panels: int) -> None:
        self.e, self.dot, self.lanes, self.rows = e, machine.dot, machine.lanes, rows
        self.vectors = panels * PANEL // machine.lanes
        multiply = microkernels.BY_NAME[machine.dot].import_into(e, machine.lanes)
        assert not isinstance(multiply, microkernels.MatrixMultiplyAdd)
        self.multiply = multiply
        zeros = vec.splat(vec.number(0, "int32"), machine.lanes)
        self.accs: dict[tuple[int, int, int], Register] = {}
        for row, vector in product(range(rows), range(self.vectors)):
            self.accs[0, row, vector] = first = e.register(zeros)
            self.accs[1, row, vector] = e.register(zeros) if takes_bytes(self.dot) else first

    def accumulate(self, terms: tirx.Buffer, start: Dim, words: Words, lines: int) -> None:
        """Multiplies by some lines of weights. The first row's terms for them lie at `start`."""
        e, every = self.e, range(self.vectors)
        # Either the rows' terms or the weights are held in registers, whichever are fewer.
        held = [[vector] for vector in every] if self.vectors > self.rows + 1 else [list(every)]
        for line, vectors in product(range(lines), held):
            loaded = [e.keep(words(line, vector)) for vector in vectors]
            for term in (1, 0):
                operands = [e.keep(self._operand(x, term)) for x in loaded]
                for row in range(self.rows):
                    word = e.get(terms, start + (row * ROW_WORDS + term * TERM_WORDS + line))
                    for vector, weights in zip(vectors, operands, strict=True):
                        acc, left = self.accs[term, row, vector], vec.splat(word, self.lanes)
                        acc.set(self.multiply(weights, left, acc.get()))

    def _operand(self, words: Vector, term: int) -> Vector:
        """Returns the weights that one term of the activations is multiplied by."""
        if takes_bytes(self.dot):
            flips = takes_signed_weights(self.dot)
            return words ^ vec.like(0x80808080 - (1 << 32), words) if flips else words
        pairs = viewed(words, "uint16")
        return viewed(
            pairs >> vec.like(8, pairs) if term else pairs & vec.like(255, pairs), "int32"
        )

    def sum(self, row: int, vector: int) -> Vector:
        high, low = (self.accs[term, row, vector].get() for term in (0, 1))
        if not takes_bytes(self.dot):
            return high
        return vec.add(vec.multiply(high, vec.like(256, high)), low)


class _Tiles:
    """Emits the tiles of one bundle."""

    def __init__(
        self,
        e: CpuEmitter,
        machine: Machine,
        rows: QuantizedRows,
        panels: Panels,
        block: Block,
        bundle: Dim,
        run: Dim,
    ) -> None:
        self.e, self.machine, self.rows, self.panels, self.block = e, machine, rows, panels, block
        self.bundle, self.run = bundle, run

    def numbers(self, stream: Dim, count: int) -> list[Dim]:
        """Returns the panels of some streams. A stream that has ended repeats the last panel."""
        numbers = (self.bundle + ix.add(stream, n) * self.run for n in range(count))
        return [self.e.let(ix.min(x, self.panels.count - 1), "number") for x in numbers]

    def for_strip(
        self, top: Dim, most: int, multiply: Callable[[_Tile, Dim, Dim, list[Dim]], None]
    ) -> None:
        """Stores the sums of a strip, with a tile of as many rows as it has, up to `most`."""
        e, panels, block, lanes = self.e, self.panels, self.block, self.machine.lanes
        live = e.let(ix.min(block.rows - top, most), "live")
        terms = e.let((block.top + top) * panels.blocks * ROW_WORDS, "terms")
        for rows in range(1, most + 1):
            width = self.machine.tile_panels(rows)
            streams = ix.ceil_div(panels.count - self.bundle, self.run)
            passes = 1 if width == STREAMS else ix.ceil_div(streams, width)
            with e.when(vec.equal(live, rows)), e.rolled([passes], "part") as (part,):
                stream, tile = ix.mul(part, width), _Tile(e, self.machine, rows, width)
                multiply(tile, terms, stream, numbers := self.numbers(stream, width))
                columns = [x * PANEL + n for x in numbers for n in range(0, PANEL, lanes)]
                for row, vector in product(range(rows), range(tile.vectors)):
                    at = ix.add(top, row) * panels.count * PANEL + columns[vector]
                    e.put(block.sums, ix.Lanes(at, lanes), tile.sum(row, vector))

    def _terms(self, first: Dim, step: Dim, lines: int) -> Dim:
        """Returns where the terms lie for one of the steps along K, which have so many lines."""
        steps = BLOCK_LINES[8] // lines
        block, rest = step >> as_expr(steps.bit_length() - 1), step & as_expr(steps - 1)
        return self.e.let(first + block * (self.rows.height * ROW_WORDS) + rest * lines, "terms")

    def by_int8(
        self,
        expanded: tirx.Buffer | None,
        prefetch: _Prefetch,
        tile: _Tile,
        terms: Dim,
        stream: Dim,
        numbers: list[Dim],
    ) -> None:
        e, panels, lanes = self.e, self.panels, self.machine.lanes
        starts = stored = [e.let(panels.start(number), "panel") for number in numbers]
        if expanded is not None:
            size = panels.blocks * (BLOCK_LINES[8] * PANEL)
            starts = [e.let(ix.add(stream, n) * size, "copy") for n in range(len(numbers))]
        source = panels.words if expanded is None else expanded
        columns = [start + n for start in starts for n in range(0, PANEL, lanes)]
        with e.rolled([panels.blocks * (BLOCK_LINES[8] // _UNROLL)], "step") as (step,):

            def words(line: int, vector: int) -> Vector:
                at = columns[vector] + step * (_UNROLL * PANEL) + line * PANEL
                return e.get(source, ix.Lanes(at, lanes))

            ahead = e.let(prefetch.lead + step * _UNROLL * prefetch.pace, "ahead")
            for start in stored:
                e.prefetch(panels.words, start + ahead, level=1)
            with e.when(prefetch.pace * _UNROLL > PANEL):
                for start, line in product(stored, range(1, _UNROLL)):
                    e.prefetch(panels.words, start + ahead + line * PANEL, level=1)
            tile.accumulate(self.rows.terms, self._terms(terms, step, _UNROLL), words, _UNROLL)

    def by_int4(self, tile: _Tile, terms: Dim, stream: Dim, numbers: list[Dim]) -> None:
        e, panels, lines = self.e, self.panels, 2 * _GROUP_LINES
        starts = [e.let(panels.start(number), "panel") for number in numbers]
        with e.rolled([2 * panels.blocks], "group") as (group,):
            words = _int4_group(e, self.machine.lanes, panels, starts, group)
            tile.accumulate(self.rows.terms, self._terms(terms, group, lines), words, lines)
