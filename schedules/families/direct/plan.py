"""Chooses the block of results that one task of a direct convolution computes.

A larger block copies less of its neighbours' inputs, and a smaller one fits a nearer cache and
leaves more tasks. No choice of block changes the order of a sum.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.cpu.register_tile import MAX_STACK_BYTES
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.plan import Knobs, Plan, Space, powers_of_two

_SIDES = ("images", "depth", "height", "width")
_LAUNCH_CYCLES = 8000  # a shorter convolution is not worth waking the thread pool for
_TASK_CYCLES = 200


@dataclass(frozen=True)
class BlockPlan(Plan):
    lanes: int
    tile: int  # positions of the last axis that are computed together
    channels: int  # per task, in the unit that the family's kernel states
    # The sides of a block. An image of fewer axes has the last ones. Sides count `Work.units`.
    images: int = 1
    depth: int = 1
    height: int = 1
    width: int = 1
    parallel: bool = False
    prefetch: bool = False  # whether a task that has all the channels prefetches for the next

    PLAIN: ClassVar = dict.fromkeys(_SIDES, 1) | {"parallel": False, "prefetch": False}

    def sides(self, geometry: Geometry) -> list[int]:
        return [getattr(self, name) for name in _side_names(geometry)]


class Work(NamedTuple):
    """What a kernel needs for a block, given one way to divide the channels among tasks."""

    tile: int
    channels: int
    slices: int  # tasks for each block
    units: Sequence[int]  # on each axis, a block has a multiple of so many positions
    cycles: Callable[[Sequence[int]], float]  # of a task, by its positions on each axis
    nbytes: Callable[[Sequence[int]], int]  # of its arrays, likewise
    budget: int  # the bytes that stay in the intended cache
    limit: int = MAX_STACK_BYTES
    prefetch: bool = False  # whether the kernel multiplies for long enough to hide its prefetches

    def positions(self, sides: Sequence[int]) -> list[int]:
        return [side * unit for side, unit in zip(sides, self.units, strict=True)]


# Returns a kernel's choices of `Work`, for a geometry in a dtype.
Options = Callable[[Geometry, str, CpuTarget], list[Work]]


def fitting(options: Iterable[Work]) -> list[Work]:
    """Keeps the choices whose smallest block is within their limit."""
    return [work for work in options if work.nbytes(work.units) <= work.limit]


def last_axis_units(geometry: Geometry, unit: int) -> list[int]:
    return [*[1] * (len(geometry.axes) - 1), unit]


def _side_names(geometry: Geometry) -> list[str]:
    return [_SIDES[0], *_SIDES[len(_SIDES) + 1 - len(geometry.axes) :]]


class _Blocking:
    """The cost model of the blocks for one choice of `Work`."""

    def __init__(self, geometry: Geometry, work: Work, cores: int, least_bytes: int) -> None:
        self.work, self.cores = work, cores
        # If the smallest block nearly fills its cache, a large window is better off in the next.
        self.budget = min(max(work.budget, 3 * least_bytes), work.limit)
        self.whole = list(map(ix.ceil_div, geometry.typical_positions, work.units))
        self.repeats = work.slices * math.prod(axis.residues for axis in geometry.axes)

    def tasks(self, sides: Sequence[int]) -> int:
        return self.repeats * math.prod(map(ix.ceil_div, self.whole, sides))

    def nbytes(self, sides: Sequence[int]) -> int:
        return self.work.nbytes(self.work.positions(sides))

    def total(self, sides: Sequence[int]) -> float:
        """Estimates the cycles on one thread. The blocks at the far edges are smaller."""
        positions = self.work.positions(sides)
        counts = list(map(ix.ceil_div, self.whole, sides))
        filled = math.prod(self.whole) / math.prod(counts) / math.prod(sides)
        return self.tasks(sides) * (self.work.cycles(positions) * filled + _TASK_CYCLES)

    def cycles(self, sides: Sequence[int]) -> float:
        idle = (-self.tasks(sides) % self.cores) / self.cores + 0.25 * (self.cores > 1)
        return self.total(sides) / self.cores + idle * self.work.cycles(self.work.positions(sides))

    def candidates(self) -> Iterator[list[int]]:
        """Yields ever smaller blocks, each time cutting the axis where that costs least."""
        sides = self.whole
        yield sides
        while cuts := [self._cut(sides, n) for n, side in enumerate(sides) if side > 1]:
            total, tasks = self.total(sides), self.tasks(sides)
            prices = [(self.total(x) - total) / math.log(self.tasks(x) / tasks) for x in cuts]
            sides = cuts[prices.index(min(prices))]
            yield sides

    def _cut(self, sides: list[int], axis: int) -> list[int]:
        count = ix.ceil_div(self.whole[axis], sides[axis] * 4 // 5)
        return [*sides[:axis], ix.ceil_div(self.whole[axis], count), *sides[axis + 1 :]]

    def rank(self, sides: Sequence[int]) -> tuple[int, int, float]:
        """Orders blocks by whether they fit, then by the threads left idle, then by time."""
        excess = max(self.nbytes(sides) - self.budget, 0)
        return excess, max(self.cores - self.tasks(sides), 0), self.cycles(sides)


def with_block_plan(
    options: Options, emit: Callable[[CpuKernel, BlockPlan], None]
) -> Implementation[BlockPlan, CpuTarget]:
    """Returns the implementation of a kernel that computes one block in each task."""

    def models(call: ir.Call, target: CpuTarget) -> dict[int, _Blocking]:
        geometry = Geometry.of(call)
        choices = fitting(options(geometry, str(call.ty.dtype), target))
        least = min(work.nbytes(work.units) for work in choices)
        return {work.channels: _Blocking(geometry, work, target.cores, least) for work in choices}

    def choose(call: ir.Call, target: CpuTarget) -> BlockPlan:
        blocks = ((x, sides) for x in models(call, target).values() for sides in x.candidates())
        model, sides = min(blocks, key=lambda block: block[0].rank(block[1]))
        geometry = Geometry.of(call)
        symbolic = not all(isinstance(axis.extent, int) for axis in geometry.axes)
        return BlockPlan(
            f"{model.tasks(sides)} tasks, each in {model.nbytes(sides) >> 10} KB of cache",
            target.lanes(str(call.ty.dtype)),
            model.work.tile,
            model.work.channels,
            prefetch=model.work.prefetch and model.work.slices == 1 and model.tasks(sides) > 2,
            parallel=symbolic or model.total(sides) > _LAUNCH_CYCLES,
            **dict(zip(_side_names(geometry), sides, strict=True)),
        )

    def space(default: BlockPlan, call: ir.Call, target: CpuTarget) -> Space[BlockPlan]:
        geometry, by_channels = Geometry.of(call), models(call, target)
        knobs: Knobs = {"channels": sorted(by_channels), "parallel": (False, True)}
        knobs["prefetch"] = sorted({False, default.prefetch})
        for name, whole in zip(
            _side_names(geometry), by_channels[default.channels].whole, strict=True
        ):
            knobs[name] = sorted({ix.ceil_div(whole, n) for n in (3, *powers_of_two(1, 2 * whole))})

        def fits(plan: BlockPlan) -> bool:
            model = by_channels[plan.channels]
            return model.nbytes(plan.sides(geometry)) <= model.work.limit

        def cycles(plan: BlockPlan) -> float:
            model = by_channels[plan.channels]
            return (model.cycles if plan.parallel else model.total)(plan.sides(geometry))

        return Space(default, knobs, fits, cycles=cycles)

    return Implementation(BlockPlan, choose, emit, space)
