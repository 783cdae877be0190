"""The inner loops of the `quantized_matmul` family for Intel AMX. They give the sums of `tiles.py`.

A left tile is one block of a strip of eight rows, so the two terms of a row are neighbours, in it
and in the accumulator. Two strips are multiplied by two panels at a time, and a lone strip by four.
Offsets count words.
"""

from typing import NamedTuple

from tvm import tirx

from tessera_tvm.ir import loops
from tessera_tvm.ir.types import Dim, as_expr
from tessera_tvm.runtime.quantized_panels import PANEL
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.cpu import amx
from tessera_tvm.schedules.cpu.amx import TileAt
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.cpu.panel_sweep import Results
from tessera_tvm.schedules.families.weight_only.int4 import expand_panels
from tessera_tvm.schedules.families.weight_only.task import STREAMS, Block, Panels

STRIP = amx.ROWS // 2
MOST_ROWS = 2 * STRIP  # of one call

_TILE = amx.ROWS * PANEL
_LEAD = 2  # steps along K by which tiles are prefetched into L1
_UPCOMING_LINES = 4  # in each step


class Upcoming(NamedTuple):
    """The weights to prefetch into L2 for the next task, at `pace` words for each step along K."""

    words: tirx.Buffer
    start: Dim
    pace: Dim
    columns: Dim  # of the results that are prefetched too, for each panel


def expanded_size(panels: Panels) -> Dim:
    return ix.ceil_div(panels.count, STREAMS) * panels.blocks * (STREAMS * _TILE)


def expand(e: CpuEmitter, panels: Panels, expanded: tirx.Buffer) -> None:
    """Stores all of a task's panels of 4-bit weights as 8-bit ones."""
    size = e.let(panels.blocks * (STREAMS * _TILE), "size")
    with e.rolled([ix.ceil_div(panels.count, STREAMS)], "bundle") as (bundle,):
        numbers = [ix.min(bundle * STREAMS + n, panels.count - 1) for n in range(STREAMS)]
        part = loops.buffer("part", (size,), "int32")
        e.add(tirx.DeclBuffer(part, data=tirx.address_of(loops.load(expanded, bundle * size))))
        expand_panels(e, PANEL, panels, numbers, part)


def multiply_strips(
    e: CpuEmitter,
    terms: tirx.Buffer,
    panels: Panels,
    block: Block,
    upcoming: Upcoming,
    results: tuple[Results, ...],
) -> None:
    """Stores the sums of up to `MOST_ROWS` rows with some panels of 8-bit weights.

    `block.sums` must have room for whole strips.
    """
    spilled = e.local("spilled", "int32", len(amx.SUMS) * _TILE)
    with e.when(block.rows > STRIP):
        _sweep(e, 2, terms, panels, block, spilled, upcoming, results)
    with e.otherwise():
        _sweep(e, 1, terms, panels, block, spilled, None, ())


def _sweep(
    e: CpuEmitter,
    strips: int,
    terms: tirx.Buffer,
    panels: Panels,
    block: Block,
    spilled: tirx.Buffer,
    upcoming: Upcoming | None,
    results: tuple[Results, ...],
) -> None:
    """Cuts the panels into runs, which are read side by side. A short one repeats a panel."""
    streams, blocks = len(amx.SUMS) // strips, panels.blocks
    run = e.let(ix.ceil_div(panels.count, streams), "run")
    lefts = [e.let((ix.div(block.top, STRIP) + n) * blocks * _TILE, "strip") for n in range(strips)]
    with e.rolled([run], "bundle") as (bundle,):
        numbers = [e.let(ix.min(bundle + n * run, panels.count - 1)) for n in range(streams)]
        rights = [e.let(panels.start(number), "panel") for number in numbers]
        for tile in amx.SUMS:
            amx.clear(e, tile)
        with e.rolled([blocks], "k") as (k,):
            ahead = e.let(vec.select(k + _LEAD < blocks, k + _LEAD, k + _LEAD - blocks), "ahead")

            def tiles(array: tirx.Buffer, starts: list[Dim], step: Dim) -> list[TileAt]:
                return [TileAt(array, e.let(x + step * _TILE, "tile"), PANEL) for x in starts]

            left, right = tiles(terms, lefts, k), tiles(panels.words, rights, k)
            later = tiles(panels.words, rights, k + _LEAD)
            if upcoming is None:
                _one_by_four(e, left[0], right, later)
            else:
                amx.load_tiles(e, (*amx.LEFT, *amx.RIGHT), (*left, *right))
                amx.multiply_block(e, "tdpbsud", (*later, *tiles(terms, lefts, ahead)))
                _prefetch(e, upcoming, bundle * blocks + k, results, numbers, k)
        _store_sums(e, strips, numbers, panels.count, spilled, block.sums)


def _one_by_four(e: CpuEmitter, left: TileAt, right: list[TileAt], later: list[TileAt]) -> None:
    (strip, spare), registers = amx.LEFT, (*amx.RIGHT, amx.LEFT[1], amx.RIGHT[0])
    amx.load_tiles(e, (strip, *amx.RIGHT, spare), (left, *right[:3]))
    for tile, register, upcoming in zip(amx.SUMS, registers, later, strict=True):
        if tile == amx.SUMS[-1]:
            amx.load_tile(e, register, right[-1])
        amx.multiply(e, "tdpbsud", tile, strip, register, upcoming)


def _prefetch(
    e: CpuEmitter,
    upcoming: Upcoming,
    step: Dim,
    results: tuple[Results, ...],
    numbers: list[Dim],
    k: Dim,
) -> None:
    """Prefetches a few of the next weights, and two rows of what the epilogue will touch."""
    start = e.let(upcoming.start + step * upcoming.pace, "upcoming")
    for line in range(_UPCOMING_LINES):
        e.prefetch(upcoming.words, start + ix.div(upcoming.pace, _UPCOMING_LINES) * line)
    for x in results:
        with e.when(tirx.And(k < STRIP, as_expr(x.wanted) > 0)):
            for number in numbers:
                for row in (2 * k, 2 * k + 1):
                    e.prefetch(x.array, x.start + row * x.stride + number * upcoming.columns)


def _store_sums(
    e: CpuEmitter,
    strips: int,
    numbers: list[Dim],
    count: Dim,
    spilled: tirx.Buffer,
    sums: tirx.Buffer,
) -> None:
    """Joins the sums of each row's high and low terms."""
    for tile in amx.SUMS:
        amx.store_tile(e, tile, TileAt(spilled, tile * _TILE, PANEL))
    with e.rolled([STRIP], "row") as (row,):
        for tile in amx.SUMS:
            strip, stream = divmod(tile, len(amx.SUMS) // strips)
            first = tile * _TILE + row * (2 * PANEL)
            high, low = (e.get(spilled, ix.Lanes(first + n * PANEL, PANEL)) for n in (0, 1))
            at = ((strip * STRIP + row) * count + numbers[stream]) * PANEL
            e.put(sums, ix.Lanes(at, PANEL), vec.add(vec.multiply(high, vec.like(256, high)), low))
