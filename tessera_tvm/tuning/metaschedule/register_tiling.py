"""A schedule rule that computes a reduction in tiles of accumulators that stay in registers.

Unlike MetaSchedule's `MultiLevelTiling`, it takes tiles that do not divide their axes, may pack an
operand or run vectors along any axis, and never changes the order of a sum. The loops are:

    parallel tasks
        pack operands
        tiles of the task
            reduction axes, in their own order
                the tile: unrolled axes, and then the vector axis
            write the tile, through any elementwise consumer

A *blocked* design puts a group of tiles in place of each tile. They take turns at a few steps of
the first reduction axis, and so share what those steps load into L1.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from tvm import ir, s_tir, tirx
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.schedule import ExprRV, LoopRV, SBlockRV

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.codegen.cpu.adders import AS_FMA, is_plain_addition
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.schedules.common.traces import TVM_ERRORS
from tessera_tvm.tuning.metaschedule.tiles import Layout, Reduction, Tile

# MetaSchedule's later rules skip a loop that has any annotation, and a block that has the second.
_SCHEDULED, _TILED = "tessera.scheduled", "meta_schedule.tiling_structure"
_ANY = 1 << 30  # as a limit on a factor

Ranking = tuple[Layout, list[Tile]]


class Variant(NamedTuple):
    """Chooses one design, and the decisions that it starts with."""

    layout: int  # a position in each reduction's `layouts`
    tile: int  # a position in that layout's `tiles`
    depth: int  # about how many steps of the reduction a turn takes; 0 if it is not blocked


@derived_object
class RegisterTiling(ms.schedule_rule.PyScheduleRule):
    """`rankings` remembers each block's layouts and tiles, for a function's rules to share."""

    def __init__(
        self, target: CpuTarget, variant: Variant, rankings: dict[str, list[Ranking]]
    ) -> None:
        self.target, self.variant, self.rankings = target, variant, rankings

    def _initialize_with_tune_context(self, context: ms.TuneContext) -> None:
        pass

    def clone(self) -> RegisterTiling:
        return RegisterTiling(self.target, self.variant, self.rankings)

    def apply(self, sch: s_tir.Schedule, block: SBlockRV) -> list[s_tir.Schedule]:
        node = sch.get(block)
        if (reduction := Reduction.of(node, self.target)) is None:
            return [sch]
        if (name := node.name_hint) not in self.rankings:
            self.rankings[name] = [(x, reduction.tiles(x)) for x in reduction.layouts()]
        variant, ranking = self.variant, self.rankings[name]
        layout, tiles = ranking[variant.layout % len(ranking)]
        tile = tiles[variant.tile % len(tiles)]
        try:
            _schedule(tiled := sch.copy(), block, reduction, layout, tile, variant)
        except TVM_ERRORS:  # TVM cannot prove that it is safe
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


def _vectorize_copy(sch: s_tir.Schedule, loops: Sequence[LoopRV], axis: int, lanes: int) -> None:
    _, vector = sch.split(loops[axis], [None, lanes])
    _vectorize(sch, [vector, *loops[axis + 1 :]], 0, unroll=False)


def _sample(sch: s_tir.Schedule, values: list[int], weights: list[float], first: int) -> ExprRV:
    return sch.sample_categorical(values, [x / sum(weights) for x in weights], values.index(first))


def _balance_additions(
    sch: s_tir.Schedule, block: SBlockRV, loop: LoopRV, target: CpuTarget, at_first: bool
) -> None:
    """Lets the search run some additions as FMAs. It may start with half of the adders' work."""
    nodes = nodes_in(sch.get(block).body, ir.Expr)
    additions = sum(map(is_plain_addition, nodes))
    if additions and not {"fma", "neon"}.isdisjoint(target.features):
        work = additions + sum(isinstance(x, tirx.Min | tirx.Max) for x in nodes)
        first = min(work // 2, additions) if at_first else 0
        counts = list(range(additions + 1))
        sch.annotate(loop, AS_FMA, _sample(sch, counts, [1] * len(counts), first))


def _schedule(
    sch: s_tir.Schedule,
    block: SBlockRV,
    reduction: Reduction,
    layout: Layout,
    tile: Tile,
    variant: Variant,
) -> None:
    loops, axes = sch.get_loops(block), sch.get(block).iter_vars
    extents = [getattr(sch.get(loop).extent, "value", None) for loop in loops]
    if extents != [axis.dom.extent.value for axis in axes]:
        return
    is_spatial = [axis.iter_type == tirx.IterVar.DataPar for axis in axes]
    reduced = [loop for loop, spatial in zip(loops, is_spatial, strict=True) if not spatial]
    write = sch.cache_write(block, 0, "local")
    _move_last(sch, block, layout.axis)

    tasks = reduction.tasks(tile, layout, by_panel=variant.tile % 2 == 1)
    cuts = [tasks, reduction.counts(tile)]
    if variant.depth:
        groups, steps = reduction.blocks(tile, tasks, variant.depth)
        cuts.insert(1, groups)
        turns = [reduction.reduced[0] // steps, steps]
        reduced[:1] = sch.split(reduced[0], sch.sample_perfect_tile(reduced[0], 2, _ANY, turns))
    levels = []
    for n, loop in enumerate(x for x, spatial in zip(loops, is_spatial, strict=True) if spatial):
        sizes = reduction.sizes(n, layout)
        weights = [
            (1 if n == layout.axis else 1 / size) / (5 if reduction.extents[n] % size else 1)
            for size in sizes
        ]
        tiles, inner = sch.split(loop, [None, _sample(sch, sizes, weights, tile[n])])
        shares = [b // a for a, b in itertools.pairwise([1, *(cut[n] for cut in cuts)])]
        factors = sch.sample_perfect_tile(tiles, len(cuts), _ANY, shares)
        levels.append((*sch.split(tiles, factors), inner))
    outer, middle, *group, inner = zip(*levels, strict=True)
    sch.reorder(*outer, *middle, reduced[0], *itertools.chain(*group), *reduced[1:], *inner)
    task = sch.fuse(*outer)
    sch.reverse_compute_at(write, middle[-1], preserve_unit_loops=True)
    for array in layout.packed:
        _pack(sch, block, reduction, array.name, layout.axis, task)

    _vectorize(sch, inner, layout.axis, unroll=True)
    _balance_additions(sch, block, inner[layout.axis], reduction.target, variant.tile % 3 < 2)
    written = sch.get_loops(write)[-len(inner) :]
    if variant.depth:
        _vectorize_copy(sch, written, layout.axis, reduction.lanes)
    else:
        _vectorize(sch, written, layout.axis, unroll=True)
    sch.parallel(task)
    sch.annotate(task, _SCHEDULED, 1)
    consumers = sch.get_consumers(write)
    if len(consumers) == 1 and len(sch.get_producers(consumers[0])) == 1:
        consumer = sch.get(consumers[0])
        shape = tuple(getattr(x.dom.extent, "value", None) for x in consumer.iter_vars)
        if consumer.init is None and shape == reduction.extents:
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
    _vectorize_copy(sch, sch.get_loops(copy)[-len(loads[0].array.shape) :], dim, reduction.lanes)
    sch.annotate(copy, _TILED, "SS")
