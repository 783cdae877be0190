"""The loops that direct convolutions share: over tasks, and over a block's phases and rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tessera_tvm.ir.types import Dim, numel
from tessera_tvm.schedules.common import Coord, Index, Vector, elementwise, ix
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.direct.plan import BlockPlan


class Phase(NamedTuple):
    """One phase of a block. An ordinary convolution has only one. Lists have an entry per axis."""

    number: Dim
    first_tap: Dim  # in the filters
    taps: list[Dim]
    corner: list[Dim]  # where the window of the block's first position starts, in the patch
    origin: list[Dim]  # the coordinates of that position's result
    counts: list[Dim]  # the positions that have a result


def _grid(geometry: Geometry, sizes: Sequence[int]) -> list[Dim]:
    """Counts the blocks along each axis."""
    pairs = zip(geometry.axes, sizes, strict=True)
    return [ix.mul(ix.ceil_div(axis.positions, size), axis.residues) for axis, size in pairs]


class Block:
    """The results of one task: at most `sizes` positions on each axis, from `starts`."""

    def __init__(
        self,
        kernel: CpuKernel,
        geometry: Geometry,
        sizes: list[int],
        units: Sequence[int],
        number: Dim,
    ) -> None:
        self.kernel, self.e, self.geometry, self.axes = kernel, kernel.e, geometry, geometry.axes
        self.sizes, self.units, self.number = sizes, units, number
        numbers = ix.unravel(number, _grid(geometry, sizes))
        self.starts: list[Dim] = []
        self.residues: list[Dim] = []
        for axis, size, place in zip(self.axes, sizes, numbers, strict=True):
            self.starts.append(self.e.let(ix.mul(ix.div(place, axis.residues), size), "start"))
            self.residues.append(self.e.let(ix.mod(place, axis.residues), "residue"))
        self.counts = [self._clipped(n, axis.positions) for n, axis in enumerate(self.axes)]

    def _clipped(self, axis: int, positions: Dim) -> Dim:
        """Counts the block's positions on an axis that are among the first `positions`."""
        size, whole = self.sizes[axis], self.axes[axis].positions
        static = isinstance(positions, int) and isinstance(whole, int)
        if static and positions == whole and (whole % size == 0 or whole < size):
            return min(whole, size)
        return self.e.let(ix.max(ix.min(positions - self.starts[axis], size), 0), "count")

    def following(self) -> Block:
        """Returns the block that the same thread probably computes next. It may not exist."""
        return Block(self.kernel, self.geometry, self.sizes, self.units, ix.add(self.number, 1))

    def first_inputs(self) -> list[Dim]:
        """Returns the coordinates in the image of the first pixel read, which may be padding."""
        parts = zip(self.axes, self.starts, self.residues, strict=True)
        return [ix.mul(n, x.stride * x.residues) + residue + x.bounds[0] for x, n, residue in parts]

    def padded_counts(self) -> list[Dim]:
        """Returns the positions on each axis, rounded up to whole units."""
        return [ix.mul(ix.ceil_div(*x), x[1]) for x in zip(self.counts, self.units, strict=True)]

    @contextmanager
    def phases(self) -> Iterator[Phase]:
        e, shape = self.e, [axis.phases for axis in self.axes]
        taps_so_far = e.register(ix.expr(0), "taps_so_far")
        with e.range(numel(shape), "phase") as number:
            first_tap = 0 if isinstance(number, int) else e.let(taps_so_far.get(), "first_tap")
            phase = Phase(number, first_tap, [], [], [], [])
            for n, (axis, own) in enumerate(zip(self.axes, ix.unravel(number, shape), strict=True)):
                first, taps = axis.window(own)
                offset = ix.add(own, self.residues[n])
                even = isinstance(axis.extent, int) and axis.extent % axis.step == 0
                positions = axis.positions if even else ix.ceil_div(axis.extent - offset, axis.step)
                phase.taps.append(e.let(taps, "taps"))
                phase.corner.append(e.let(first - axis.bounds[0], "corner"))
                phase.origin.append(e.let(ix.add(ix.mul(self.starts[n], axis.step), offset)))
                phase.counts.append(self._clipped(n, positions))
            yield phase
            taps_so_far.set(ix.expr(ix.add(first_tap, numel(phase.taps))))

    def window_start(self, phase: Phase, position: Sequence[Dim]) -> list[Dim]:
        """Returns the coordinates in the patch at which a position's window starts."""
        parts = zip(self.axes, position, phase.corner, strict=True)
        return [ix.add(ix.mul(at, axis.stride), corner) for axis, at, corner in parts]

    def tap_offset(self, tap: Sequence[Dim]) -> list[Dim]:
        """Returns the coordinates of a tap within a window."""
        return [ix.mul(at, axis.dilation) for axis, at in zip(self.axes, tap, strict=True)]

    def for_channels(self, count: Dim, lanes: int, body: Callable[[Coord], None]) -> None:
        """Runs an epilogue over a pixel's channels, with several vectors at once if it is long."""
        together = elementwise.interleaving(self.kernel.graph) if isinstance(count, int) else 1
        self.e.for_lanes(count, lanes * together, body)

    def write(self, phase: Phase, position: Sequence[Coord], channel: Coord, value: Vector) -> None:
        parts = zip(self.axes, position, phase.origin, strict=True)
        coords = [ix.add(ix.mul(at, axis.step), origin) for axis, at, origin in parts]
        self.kernel.write(Index(self.kernel.shape, (*coords, channel)), value)


@contextmanager
def blocks(
    kernel: CpuKernel,
    geometry: Geometry,
    plan: BlockPlan,
    units: Sequence[int],
    *,
    outer: int = 1,
    inner: int = 1,
) -> Iterator[tuple[Dim, Block, Dim]]:
    """Loops in parallel over `outer` slices of channels, the blocks, and `inner` slices."""
    e, sizes = kernel.e, list(map(ix.mul, plan.sides(geometry), units))
    grid = outer, e.let(numel(_grid(geometry, sizes)), "blocks"), inner
    with e.range(numel(grid), "task", parallel=plan.parallel) as task:
        first, number, last = (e.let(number) for number in ix.unravel(task, grid))
        yield first, Block(kernel, geometry, sizes, units, number), last
