"""A schedule rule that computes a reduction in tiles of accumulators that stay in registers.

Unlike MetaSchedule's `MultiLevelTiling`, it takes tiles that do not divide their axes, may pack an
operand or run vectors along any axis, and never changes the order of a sum. The loops are:

    parallel tasks
        pack operands
        tiles of the task
            reduction axes, in their own order
                the tile: unrolled axes, and then the vector axis
            write the tile, through any elementwise consumer
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence

from tvm import s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import LoopRV, SBlockRV

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.tuning.metaschedule.tiles import Layout, Reduction, Tile

# MetaSchedule's later rules skip a loop that has any annotation, and a block that has the second.
_SCHEDULED, _TILED = "tessera.scheduled", "meta_schedule.tiling_structure"
_ANY_FACTOR = 1 << 30

Ranking = tuple[Layout, list[Tile]]


@derived_object
class RegisterTiling(ms.schedule_rule.PyScheduleRule):
    """Gives each reduction its `layout`-th best layout, and decides on its `rank`-th best tile.

    `rankings` remembers each block's layouts and tiles, for the rules of one function to share.
    """

    def __init__(
        self, target: CpuTarget, layout: int, rank: int, rankings: dict[str, list[Ranking]]
    ) -> None:
        self.target, self.layout, self.rank, self.rankings = target, layout, rank, rankings

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def clone(self) -> RegisterTiling:
        return RegisterTiling(self.target, self.layout, self.rank, self.rankings)

    def apply(self, sch: s_tir.Schedule, block: SBlockRV) -> list[s_tir.Schedule]:
        node = sch.get(block)
        if (reduction := Reduction.of(node, self.target)) is None:
            return [sch]
        if (name := node.name_hint) not in self.rankings:
            self.rankings[name] = [(x, reduction.tiles(x)) for x in reduction.layouts()]
        layout, tiles = self.rankings[name][self.layout % len(self.rankings[name])]
        tile = tiles[self.rank % len(tiles)]
        tasks = reduction.tasks(tile, layout, bool(layout.packed) or self.rank % 2 == 1)
        try:
            _schedule(tiled := sch.copy(), block, reduction, layout, tile, tasks)
        except s_tir.ScheduleError:  # TVM cannot prove that it is safe
            return [sch]
        return [tiled]


def _move_last(sch: s_tir.Schedule, block: SBlockRV, dim: int) -> None:
    """Makes a dimension of the array that a block writes the contiguous one."""
    if dim != (rank := len(sch.get(block).writes[0].region)) - 1:
        order = tirx.IndexMap.from_func(lambda *at: [*at[:dim], *at[dim + 1 :], at[dim]], ndim=rank)
        sch.transform_layout(block, ("write", 0), order)


def _vectorize(sch: s_tir.Schedule, loops: Sequence[LoopRV], axis: int, unroll: bool) -> None:
    others = [loop for n, loop in enumerate(loops) if n != axis]
    sch.reorder(*others, loops[axis])
    for loop in others if unroll else ():
        sch.unroll(loop)
    sch.vectorize(loops[axis])
    sch.annotate(loops[axis], _SCHEDULED, 1)


def _schedule(
    sch: s_tir.Schedule,
    block: SBlockRV,
    reduction: Reduction,
    layout: Layout,
    tile: Tile,
    tasks: Tile,
) -> None:
    loops, axes = sch.get_loops(block), sch.get(block).iter_vars
    extents = [getattr(sch.get(loop).extent, "value", None) for loop in loops]
    if extents != [axis.dom.extent.value for axis in axes]:
        return
    is_spatial = [axis.iter_type == tirx.IterVar.DataPar for axis in axes]
    reduced = [loop for loop, spatial in zip(loops, is_spatial, strict=True) if not spatial]
    write = sch.cache_write(block, 0, "local")
    _move_last(sch, block, layout.axis)

    levels = []
    for n, loop in enumerate(x for x, spatial in zip(loops, is_spatial, strict=True) if spatial):
        sizes = reduction.sizes(n, layout)
        weights = [1 if n == layout.axis else 1 / size for size in sizes]
        odds = [weight / sum(weights) for weight in weights]
        size = sch.sample_categorical(sizes, odds, decision=sizes.index(tile[n]))
        tiles, inner = sch.split(loop, [None, size])
        shares = [tasks[n], math.ceil(reduction.extents[n] / tile[n]) // tasks[n]]
        factors = sch.sample_perfect_tile(tiles, 2, _ANY_FACTOR, decision=shares)
        levels.append((*sch.split(tiles, factors), inner))
    outer, middle, inner = zip(*levels, strict=True)
    sch.reorder(*outer, *middle, *reduced, *inner)
    task = sch.fuse(*outer)
    sch.reverse_compute_at(write, middle[-1], preserve_unit_loops=True)
    for array in layout.packed:
        _pack(sch, block, reduction, array.name, layout.axis, task)

    _vectorize(sch, inner, layout.axis, unroll=True)
    _vectorize(sch, sch.get_loops(write)[-len(inner) :], layout.axis, unroll=True)
    sch.parallel(task)
    sch.annotate(task, _SCHEDULED, 1)
    consumers = sch.get_consumers(write)
    if len(consumers) == 1 and sch.get(consumers[0]).init is None:
        with contextlib.suppress(s_tir.ScheduleError):
            sch.reverse_compute_inline(consumers[0])
    for tiled in (block, write):
        sch.annotate(tiled, _TILED, "SSRS")


def _pack(
    sch: s_tir.Schedule, block: SBlockRV, reduction: Reduction, name: str, axis: int, task: LoopRV
) -> None:
    """Copies the part of an operand that a task reads, with the vector axis innermost."""
    loads = [x for x in reduction.loads if x.array.name == name]
    dim = next(x.dims[axis] for x in loads if x.dims[axis] is not None)
    assert dim is not None
    names = [region.source.name for region in sch.get(block).reads]
    copy = sch.cache_read(block, names.index(name), "global", [block])
    # Loads with different strides, as in x[i, k] * x[j, k], need all of it, so it is copied once.
    if len({x.strides for x in loads}) == 1:
        sch.compute_at(copy, task, preserve_unit_loops=True)
    _move_last(sch, copy, dim)
    loops = sch.get_loops(copy)[-len(loads[0].array.shape) :]
    _, lanes = sch.split(loops[dim], [None, reduction.lanes])
    _vectorize(sch, [lanes, *loops[dim + 1 :]], 0, unroll=False)
    sch.annotate(copy, _TILED, "SS")
