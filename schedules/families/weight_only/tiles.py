"""The inner loops of the `quantized_matmul` family, which all its kernels share as one routine.

Every strip of rows is multiplied by a bundle of panels while that is in the cache, and meanwhile
prefetches its share of the next. Offsets count words.
"""

from itertools import product
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.runtime.quantized_panels import BLOCK_LINES, PANEL
from tessera_tvm.schedules.common import Register, Vector, ix, vec
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.families.weight_only import int4
from tessera_tvm.schedules.families.weight_only.activations import (
    ROW_WORDS,
    TERM_WORDS,
    QuantizedRows,
    multiplier,
    takes_bytes,
    takes_signed_weights,
    viewed,
)
from tessera_tvm.schedules.families.weight_only.task import (
    NEAR,
    STREAMS,
    Block,
    Machine,
    Panels,
    each_bundle,
    store_sums,
)

_UNROLL = 4  # lines of weights in one step along K
_STEPS = BLOCK_LINES[8] // _UNROLL  # in a block


class _Strip(NamedTuple):
    """A strip of rows, and where it prefetches in each stream, from the start of its own panel."""

    terms: tirx.Buffer
    start: Dim
    height: int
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
    if expanded is None or not (few := int4.most_direct_rows(machine)):
        return _by_strips(e, machine, height, rows.terms, panels, block, expanded)
    with e.when(block.rows <= few):
        int4.multiply_directly(e, machine, rows._replace(height=height), panels, block, expanded)
    with e.otherwise():
        _by_strips(e, machine, height, rows.terms, panels, block, expanded)


def _by_strips(
    e: CpuEmitter,
    machine: Machine,
    height: int,
    terms: tirx.Buffer,
    panels: Panels,
    block: Block,
    expanded: tirx.Buffer | None,
) -> None:
    strips = e.let(ix.ceil_div(block.rows, height), "strips")
    pace = e.let(ix.ceil_div(BLOCK_LINES[panels.bits], strips), "pace")
    with each_bundle(e, panels) as bundle:
        if expanded is not None:
            int4.expand_panels(e, machine.lanes, panels, bundle.numbers(e, 0, STREAMS), expanded)
        with e.rolled([strips], "strip") as (number,):
            top = e.let(number * height, "top")
            live = e.let(ix.min(block.rows - top, height), "live")
            lead = panels.size + number * pace * panels.blocks * BLOCK_LINES[8]
            lead = vec.select(strips > 1, lead, NEAR) if expanded is None else lead
            start = e.let((block.top + top) * panels.blocks * ROW_WORDS, "terms")
            strip = _Strip(terms, start, height, e.let(lead, "lead"), pace)
            for rows in range(1, height + 1):
                width = machine.tile_panels(rows)
                with e.when(vec.equal(live, rows)), bundle.tiles(e, width) as (stream, numbers):
                    tile = _Tile(e, machine, rows, width)
                    tile.multiply(strip, panels, numbers, expanded, stream)
                    for row in range(rows):
                        first = (top + row) * panels.count * PANEL
                        store_sums(e, machine, block.sums, first, numbers, tile.sums(row))


class _Tile:
    """The accumulators of some rows and panels. A dot product of bytes has one for each term."""

    def __init__(self, e: CpuEmitter, machine: Machine, rows: int, panels: int) -> None:
        self.e, self.machine, self.rows = e, machine, rows
        self.vectors = range(panels * PANEL // machine.lanes)
        self.multiply_add = multiplier(e, machine.dot, machine.lanes)
        zeros = vec.splat(vec.number(0, "int32"), machine.lanes)
        self.accs: dict[tuple[int, int, int], Register] = {}
        for row, vector in product(range(rows), self.vectors):
            self.accs[0, row, vector] = first = e.register(zeros)
            self.accs[1, row, vector] = e.register(zeros) if takes_bytes(machine.dot) else first

    def multiply(
        self,
        strip: _Strip,
        panels: Panels,
        numbers: list[Dim],
        expanded: tirx.Buffer | None,
        stream: Dim,
    ) -> None:
        """Multiplies by some panels, or by their copies in `expanded`, from that of `stream`."""
        e = self.e
        starts = stored = [e.let(panels.start(number), "panel") for number in numbers]
        if expanded is not None:
            size = panels.blocks * (BLOCK_LINES[8] * PANEL)
            starts = [e.let(ix.add(stream, n) * size, "copy") for n in range(len(numbers))]
        weights, columns = (
            panels.words if expanded is None else expanded,
            self.machine.vectors(starts),
        )
        with e.rolled([panels.blocks * _STEPS], "step") as (step,):
            ahead = e.let(strip.lead + step * _UNROLL * strip.pace, "ahead")
            for start in stored:
                e.prefetch(panels.words, start + ahead, level=1)
            with e.when(strip.pace * _UNROLL > PANEL):
                for start, line in product(stored, range(1, _UNROLL)):
                    e.prefetch(panels.words, start + ahead + line * PANEL, level=1)
            block, rest = step >> as_expr(_STEPS.bit_length() - 1), step & as_expr(_STEPS - 1)
            terms = e.let(
                strip.start + block * (strip.height * ROW_WORDS) + rest * _UNROLL, "terms"
            )
            for line in range(_UNROLL):
                places = [column + step * (_UNROLL * PANEL) + line * PANEL for column in columns]
                self._accumulate(strip.terms, terms + line, weights, places)

    def _accumulate(
        self, terms: tirx.Buffer, start: Dim, weights: tirx.Buffer, places: list[Dim]
    ) -> None:
        """Multiplies by one line of each panel. The first row's first term lies at `start`."""
        e, lanes = self.e, self.machine.lanes
        # Either the rows' terms or the weights are held in registers, whichever are fewer.
        is_wide = len(self.vectors) > self.rows + 1
        for vectors in [[x] for x in self.vectors] if is_wide else [list(self.vectors)]:
            loaded = [e.keep(e.get(weights, ix.Lanes(places[x], lanes))) for x in vectors]
            for term in (1, 0):
                operands = [e.keep(self._operand(x, term)) for x in loaded]
                for row in range(self.rows):
                    word = e.get(terms, start + (row * ROW_WORDS + term * TERM_WORDS))
                    for vector, operand in zip(vectors, operands, strict=True):
                        acc = self.accs[term, row, vector]
                        acc.set(self.multiply_add(operand, vec.splat(word, lanes), acc.get()))

    def _operand(self, words: Vector, term: int) -> Vector:
        """Returns the weights that one term of the activations is multiplied by."""
        if takes_bytes(self.machine.dot):
            flips = takes_signed_weights(self.machine.dot)
            return words ^ vec.like(0x80808080 - (1 << 32), words) if flips else words
        pairs = viewed(words, "uint16")
        half = pairs >> vec.like(8, pairs) if term else pairs & vec.like(255, pairs)
        return viewed(half, "int32")

    def sums(self, row: int) -> list[Vector]:
        highs, lows = ([self.accs[term, row, x].get() for x in self.vectors] for term in (0, 1))
        if not takes_bytes(self.machine.dot):
            return highs
        pairs = zip(highs, lows, strict=True)
        return [vec.add(vec.multiply(high, vec.like(256, high)), low) for high, low in pairs]
