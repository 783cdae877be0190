"""Assigns memory to intermediate tensors.

Tensors of static size get fixed offsets in one arena, and share space if their lifetimes do not
overlap. Tensors of symbolic size are allocated at run time, for exactly their lifetime.
"""

import bisect

import tvm

from tessera_tvm.ir.graph import Graph, graph_functions
from tessera_tvm.ir.memory import ARENA_BYTES, OFFSETS, Block, aligned, find_blocks

_CACHED_BYTES = 32 << 20  # an arena up to this size may fit in cache


def _lowest_gap(size: int, taken: list[tuple[int, int, int]]) -> int:
    offset = 0
    for start, length, _ in taken:
        if offset + size <= start:
            break
        offset = max(offset, start + length)
    return offset


def _oldest_first(sizes: dict[Block, int]) -> tuple[dict[Block, int], int]:
    """Places blocks in order of creation. Returns their offsets, and the peak of live bytes."""
    offsets, peak = {}, 0
    live: list[tuple[int, int, int]] = []  # (offset, size, last use), by offset
    for block, size in sizes.items():
        live = [entry for entry in live if entry[2] >= block.first]
        offsets[block] = _lowest_gap(size, live)
        bisect.insort(live, (offsets[block], size, block.last))
        peak = max(peak, sum(entry[1] for entry in live))
    return offsets, peak


def _largest_first(sizes: dict[Block, int]) -> dict[Block, int]:
    offsets: dict[Block, int] = {}
    for block in sorted(sizes, key=lambda block: -sizes[block]):
        others = (x for x in offsets if x.first <= block.last and block.first <= x.last)
        taken = sorted((offsets[x], sizes[x], x.last) for x in others)
        offsets[block] = _lowest_gap(sizes[block], taken)
    return offsets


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
