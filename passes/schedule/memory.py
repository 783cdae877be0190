"""Assigns memory to intermediate tensors.

Tensors of static size get fixed offsets in one arena, and share space if their lifetimes do not
overlap. Tensors of symbolic size are allocated at run time, for exactly their lifetime.
"""

import bisect
import heapq

import numpy as np
import tvm

from tessera_tvm.ir.graph import Graph, graph_functions
from tessera_tvm.ir.memory import ARENA_BYTES, OFFSETS, Block, aligned, find_blocks

_CACHED_BYTES = 32 << 20  # an arena up to this size may fit in cache


def _oldest_first(sizes: dict[Block, int]) -> tuple[dict[Block, int], int]:
    """Places blocks in order of creation. Returns their offsets, and the peak of live bytes."""
    offsets, used, peak = dict.fromkeys(sizes, 0), 0, 0
    live: list[tuple[int, int, int]] = []  # a heap of (last use, start, end)
    gaps = [(0, sum(sizes.values()))]  # the free (start, end) ranges, in order
    for block, size in sizes.items():
        while live and live[0][0] < block.first:
            _, start, end = heapq.heappop(live)
            _free(gaps, start, end)
            used -= end - start
        if size:
            n = next(n for n, (start, end) in enumerate(gaps) if end - start >= size)
            start, end = gaps[n]
            gaps[n : n + 1] = [(start + size, end)] if start + size < end else []
            heapq.heappush(live, (block.last, start, start + size))
            offsets[block], used = start, used + size
            peak = max(peak, used)
    return offsets, peak


def _free(gaps: list[tuple[int, int]], start: int, end: int) -> None:
    """Adds a range to the gaps, and merges it with those that it touches."""
    n = bisect.bisect(gaps, (start, end))
    if n < len(gaps) and gaps[n][0] == end:
        end = gaps.pop(n)[1]
    if n and gaps[n - 1][1] == start:
        gaps[n - 1] = gaps[n - 1][0], end
    else:
        gaps.insert(n, (start, end))


def _largest_first(sizes: dict[Block, int]) -> dict[Block, int]:
    blocks = sorted(sizes, key=lambda block: -sizes[block])
    firsts, lasts = np.array([x.first for x in blocks]), np.array([x.last for x in blocks])
    starts, ends = np.zeros((2, len(blocks)), np.int64)
    for n, block in enumerate(blocks):
        (live,) = ((lasts[:n] >= block.first) & (firsts[:n] <= block.last)).nonzero()
        # These blocks may overlap each other. With their ends and their starts sorted apart, an end
        # lies before the next start only where all of them leave a gap.
        gap_starts, gap_ends = np.sort(np.append(ends[live], 0)), np.sort(starts[live])
        (fitting,) = (gap_starts[:-1] + sizes[block] <= gap_ends).nonzero()
        starts[n] = gap_starts[fitting[0] if len(fitting) else -1]
        ends[n] = starts[n] + sizes[block]
    return dict(zip(blocks, starts.tolist(), strict=True))


def _offsets(blocks: list[Block]) -> tuple[list[int], int]:
    """Returns each block's offset and the arena's size.

    Placing blocks in order of creation reuses the lowest addresses most, so they stay in cache. But
    small blocks can then fragment the arena, so a large and wasteful one is also tried by size.
    """
    sizes = {x: aligned(x.size) for x in blocks if x.output is None and isinstance(x.size, int)}

    def end(offsets: dict[Block, int]) -> int:
        return max((offset + sizes[block] for block, offset in offsets.items()), default=0)

    offsets, peak = _oldest_first(sizes)
    if end(offsets) > max(1.2 * peak, _CACHED_BYTES):
        offsets = min(offsets, _largest_first(sizes), key=end)
    return [offsets.get(block, -1) for block in blocks], end(offsets)


def plan_memory(module: tvm.IRModule) -> tvm.IRModule:
    """Records on each function its arena's size, and each block's offset or -1 if it has none."""
    functions = dict(module.functions_items())
    for name, function in graph_functions(module):
        offsets, size = _offsets(find_blocks(Graph(function))[0])
        functions[name] = function.with_attrs({OFFSETS: offsets, ARENA_BYTES: size})
    return tvm.IRModule(functions)
