"""The loops that read 4-bit weights. Their sums are those of the same weights in 8 bits.

For many rows, the weights are first expanded to 8 bits. That would take longer than multiplying by
one or two rows, so there the 4-bit values are multiplied as they are, and each group's sums then
take its step and its offset.
"""

import operator
from collections.abc import Sequence
from functools import partial
from itertools import product

from tvm import tirx

from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.runtime.quantized_panels import BIAS, BLOCK_LINES, GROUP, PANEL
from tessera_tvm.schedules.common import Vector, ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.families.weight_only.activations import (
    ROW_WORDS,
    QuantizedRows,
    byte_terms,
    integers_of,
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

_LINES = 4  # of one group's values
_STEPS = 2 * _LINES  # the dot products that take those
_RECORD = 2 * PANEL  # the words for one group of one row: its high bytes, its low bytes, its sum


class _Group:
    """One group of weights in each panel. A `column` is the offset of a vector in a first line."""

    def __init__(self, e: CpuEmitter, lanes: int, panels: Panels, number: Dim) -> None:
        self.e, self.lanes, self.words = e, lanes, panels.words
        block = e.let((number >> as_expr(1)) * (BLOCK_LINES[4] * PANEL), "block")
        half = e.let(number & as_expr(1), "half")
        self.first = e.let(block + half * (_LINES * PANEL), "first")
        self.last_line = block + 2 * _LINES * PANEL
        self.shift = vec.splat(vec.cast(half * 16, "int32"), lanes)

    def prefetch(self, panel: Dim) -> None:
        for line in range(_LINES + 1):
            self.e.prefetch(self.words, panel + self.first + (NEAR + line * PANEL), level=1)

    def values(self, column: Dim, step: int) -> Vector:
        """Returns words of four values, each in a byte."""
        at = ix.Lanes(column + self.first + step // 2 * PANEL, self.lanes)
        both = viewed(self.e.get(self.words, at), "uint16")
        half = both >> vec.like(4, both) if step % 2 else both
        return self.e.keep(half & vec.like(0x0F0F, both))

    def factors(self, column: Dim, dtype: str, pattern: str) -> Vector:
        """Returns words whose bytes, as `pattern` says, hold the step (s), the offset (o) or 0."""
        words = self.e.get(self.words, ix.Lanes(column + self.last_line, self.lanes))
        parts, size = self.e.keep(viewed(words >> self.shift, "uint8")), 4 * self.lanes
        picks = [
            size if x == "0" else n + "so".index(x) for n in range(0, size, 4) for x in pattern
        ]
        return self.e.keep(viewed(vec.shuffle([parts, vec.like(0, parts)], picks), dtype))


def expand_panels(
    e: CpuEmitter, lanes: int, panels: Panels, numbers: Sequence[Dim], expanded: tirx.Buffer
) -> None:
    """Stores some of a task's panels of 4-bit weights, one after another, as 8-bit weights."""
    starts = [e.let(panels.start(number), "panel") for number in numbers]
    with e.rolled([2 * panels.blocks], "group") as (number,):
        group = _Group(e, lanes, panels, number)
        for n, start in enumerate(starts):
            group.prefetch(start)
            first = e.let((n * 2 * panels.blocks + number) * (_STEPS * PANEL), "first")
            for column in range(0, PANEL, lanes):
                steps = group.factors(start + column, "uint16", "s0s0")
                offsets = group.factors(start + column, "uint8", "oooo")
                for step in range(_STEPS):
                    # No byte of the product exceeds 255, so one multiplication serves two weights.
                    weights = viewed(group.values(start + column, step) * steps, "uint8") + offsets
                    at = ix.Lanes(first + (step * PANEL + column), lanes)
                    e.put(expanded, at, viewed(weights, "int32"))


def most_direct_rows(machine: Machine) -> int:
    """Returns how many rows `multiply_directly` takes. It needs a dot product of bytes."""
    return 2 if takes_bytes(machine.dot) or machine.dot == "pmaddwd_int16" else 0


def multiply_directly(
    e: CpuEmitter,
    machine: Machine,
    rows: QuantizedRows,
    panels: Panels,
    block: Block,
    records: tirx.Buffer,
) -> None:
    """Stores the sums of very few rows. `records` is workspace."""
    with e.rolled([block.rows], "row") as (row,):
        _write_records(e, machine.dot, rows, block.top + row, panels.blocks, records, row)
    for count in range(1, most_direct_rows(machine) + 1):
        with (
            e.when(vec.equal(block.rows, count)),
            each_bundle(e, panels) as bundle,
            bundle.tiles(e, STREAMS // count) as (_, numbers),
        ):
            for row, totals in enumerate(_tile(e, machine, count, panels, numbers, records)):
                start = row * panels.count * PANEL
                store_sums(e, machine, block.sums, start, numbers, totals)


def _write_records(
    e: CpuEmitter,
    dot: str,
    rows: QuantizedRows,
    row: Dim,
    blocks: Dim,
    records: tirx.Buffer,
    place: Dim,
) -> None:
    start = e.let(rows.start(row, blocks), "start")
    with e.rolled([2 * blocks], "group") as (group,):
        at = start + (group >> as_expr(1)) * rows.height * ROW_WORDS + (group & as_expr(1)) * _STEPS
        integers = e.keep(integers_of(e, dot, rows.terms, e.let(at, "at"), GROUP))
        record = e.let((place * 2 * blocks + group) * _RECORD, "record")
        for number, term in enumerate(byte_terms(e, integers)):
            e.put(records, ix.Lanes(record + number * _STEPS, _STEPS), term)
        total = e.reduce_lanes(e.keep(vec.cast(integers, "int32")), operator.add)
        e.put(records, record + 2 * _STEPS, total)


def _tile(
    e: CpuEmitter,
    machine: Machine,
    rows: int,
    panels: Panels,
    numbers: list[Dim],
    records: tirx.Buffer,
) -> list[list[Vector]]:
    """Returns the sums of each row with each vector of some panels."""
    zeros = vec.splat(vec.number(0, "int32"), machine.lanes)
    starts = [e.let(panels.start(number), "panel") for number in numbers]
    columns = machine.vectors(starts)
    accs = [[e.register(zeros) for _ in columns] for _ in range(rows)]
    together = min(PANEL // machine.lanes, 2)  # vectors that share each broadcast
    with e.rolled([2 * panels.blocks], "group") as (number,):
        group = _Group(e, machine.lanes, panels, number)
        places = [e.let((row * 2 * panels.blocks + number) * _RECORD) for row in range(rows)]
        for first in range(0, len(columns), together):
            if first * machine.lanes % PANEL == 0:
                group.prefetch(columns[first])
            sums = _group_sums(machine, group, columns[first : first + together], records, places)
            for (row, vector), total in sums.items():
                acc = accs[row][first + vector]
                acc.set(vec.add(acc.get(), total))
    return [[acc.get() for acc in row] for row in accs]


def _group_sums(
    machine: Machine, group: _Group, columns: list[Dim], records: tirx.Buffer, places: list[Dim]
) -> dict[tuple[int, int], Vector]:
    """Returns one group's sums by row and vector, given where each row's record lies."""
    e, lanes, zeros = group.e, machine.lanes, vec.splat(vec.number(0, "int32"), machine.lanes)
    # Without a dot product of bytes, the sums are pairs of int16. Eight steps fit those.
    in_pairs = not takes_bytes(machine.dot)
    multiply = multiplier(e, microkernels.PMADDUBSW_INT16.name if in_pairs else machine.dot, lanes)
    tile = list(product(range(len(places)), range(len(columns))))
    partials = {at: [e.register(zeros), e.register(zeros)] for at in tile}

    def word(row: int, offset: int) -> Vector:
        return vec.splat(e.get(records, places[row] + offset), lanes)

    def finished(row: int, vector: int) -> Vector:
        factors = partial(group.factors, columns[vector], "int32")
        high, low = (x.get() for x in partials[row, vector])
        bias = vec.like(BIAS if takes_signed_weights(machine.dot) else 0, zeros)
        total = e.keep((factors("o000") - bias) * word(row, 2 * _STEPS))
        if not in_pairs:
            return e.keep(total + (high * vec.like(256, high) + low) * factors("s000"))
        scale = multiplier(e, machine.dot, lanes)
        return e.keep(scale(high, factors("0s0s"), scale(low, factors("s0s0"), total)))

    for step in range(_STEPS):
        values = [viewed(group.values(column, step), "int32") for column in columns]
        for term, (row, vector) in product(range(2), tile):
            acc = partials[row, vector][term]
            acc.set(multiply(values[vector], word(row, term * _STEPS + step), acc.get()))
    return {at: finished(*at) for at in tile}
