"""What the inner loops of the `quantized_matmul` family know of their task. Offsets count words.

A core reads memory fastest as several long streams. So a task's panels are cut into four runs, and
a *bundle* is one panel of each.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.ir.types import Dim
from tessera_tvm.runtime.quantized_panels import BLOCK_LINES, PANEL
from tessera_tvm.schedules.common import Vector, ix
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.families.weight_only.activations import takes_bytes

STREAMS = 4
NEAR = 16 * PANEL  # how far ahead a stream is prefetched, if it is read only once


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

    def vectors(self, starts: list[Dim]) -> list[Dim]:
        """Returns where each vector starts, given where some lines do."""
        return [start + n for start in starts for n in range(0, PANEL, self.lanes)]


class Panels(NamedTuple):
    """The consecutive panels that a task multiplies by."""

    words: tirx.Buffer
    bits: int
    blocks: Dim
    first: Dim
    count: Dim  # type: ignore[assignment]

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


class Bundle(NamedTuple):
    panels: Panels
    number: Dim
    run: Dim  # the number of panels in a stream

    def numbers(self, e: CpuEmitter, stream: Dim, count: int) -> list[Dim]:
        """Returns the panels of some streams. A stream that has ended repeats the last panel."""
        numbers = (self.number + ix.add(stream, n) * self.run for n in range(count))
        return [e.let(ix.min(x, self.panels.count - 1), "number") for x in numbers]

    @contextmanager
    def tiles(self, e: CpuEmitter, width: int) -> Iterator[tuple[Dim, list[Dim]]]:
        """Loops over `width` streams at a time, and yields the first of them and their panels."""
        streams = ix.ceil_div(self.panels.count - self.number, self.run)
        with e.rolled([1 if width == STREAMS else ix.ceil_div(streams, width)], "tile") as (tile,):
            stream = ix.mul(tile, width)
            yield stream, self.numbers(e, stream, width)


@contextmanager
def each_bundle(e: CpuEmitter, panels: Panels) -> Iterator[Bundle]:
    run = e.let(ix.ceil_div(panels.count, STREAMS), "run")
    with e.rolled([run], "bundle") as (number,):
        yield Bundle(panels, number, run)


def store_sums(
    e: CpuEmitter,
    machine: Machine,
    sums: tirx.Buffer,
    start: Dim,
    numbers: list[Dim],
    totals: list[Vector],
) -> None:
    """Stores the vectors of some panels in the row of sums that begins at `start`."""
    for column, total in zip(machine.vectors([x * PANEL for x in numbers]), totals, strict=True):
        e.put(sums, ix.Lanes(start + column, machine.lanes), total)
