"""Decides the first tiles that MetaSchedule's `MultiLevelTiling` is tried with on a GPU.

Most random decisions exceed a limit of the device, or leave most of it idle.
"""

import itertools
import math
from collections.abc import Sequence

from tvm import s_tir

_SPATIAL_LEVELS = 5  # blocks, virtual threads, threads, and two levels within a thread
_MOST_ACROSS = 32  # threads along the last axis, unless it is the only one


def _divisor(size: int, most: int) -> int:
    return max(n for n in range(1, max(most, 1) + 1) if size % n == 0)


def _spatial(extents: Sequence[int], threads: int, work: int) -> list[list[int]]:
    """Gives a block up to `threads` threads, each with up to `work` results along two axes."""
    decisions: list[list[int]] = []
    for n, extent in enumerate(reversed(extents)):
        across = _divisor(extent, _MOST_ACROSS if not n and len(extents) > 1 else threads)
        own = _divisor(extent // across, work if n < 2 else 1)
        # Along the last axis, virtual threads keep neighbouring threads on neighbouring elements.
        virtual, inner = (1, own) if n else (own, 1)
        decisions.insert(0, [extent // across // own, virtual, across, 1, inner])
        threads //= across
    return decisions


def _reduced(extents: Sequence[int], depth: int) -> list[list[int]]:
    """Stages about `depth` steps in shared memory. Cutting one axis keeps a sum's order."""
    steps = _divisor(extents[0], depth // math.prod(extents[1:]))
    return [[extents[0] // steps, steps, 1], *([1, n, 1] for n in extents[1:])]


def with_tiles(trace: s_tir.Trace, threads: int, work: int, depth: int) -> s_tir.Trace:
    """Replaces the tile sizes of each block that a design's trace tiles."""
    steps = [x for x in trace.insts if x.kind.name in ("SamplePerfectTile", "Reorder")]
    for is_reorder, block in itertools.groupby(steps, lambda x: x.kind.name == "Reorder"):
        if is_reorder:
            continue
        extents = {x: math.prod(map(int, trace.get_decision(x))) for x in block}
        spatial = [x for x in extents if len(x.outputs) == _SPATIAL_LEVELS]
        reduced = [x for x in extents if x not in spatial]
        decisions = _spatial([extents[x] for x in spatial], threads, work)
        decisions += _reduced([extents[x] for x in reduced], depth) if reduced else []
        for step, decision in zip((*spatial, *reduced), decisions, strict=True):
            trace = trace.with_decision(step, decision, remove_postproc=True)
    return trace
