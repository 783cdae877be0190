"""Plans where intermediate tensors live.

Those of static size get fixed offsets in one arena, and share space when their lifetimes do not
overlap. Those of symbolic size are taken from the runtime's arena for exactly their lifetime.
"""

from __future__ import annotations

import bisect
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import ir, relax

from tessera_tvm.ir.graph import Graph, is_collective, is_control, op_name, operands
from tessera_tvm.ir.types import Dim, nbytes, type_shape
from tessera_tvm.passes.rewrite import graph_functions
from tessera_tvm.passes.schedule.plans import callee

OFFSETS, ARENA_BYTES = "tessera.offsets", "tessera.arena_bytes"
ALIGNMENT = 64
_CACHED_BYTES = 32 << 20


@dataclass(eq=False)
class Block:
    """The memory that one result of a kernel is written to."""

    size: Dim
    first: int  # the bindings between which it is needed, inclusive
    last: int
    output: int | None = None  # which of the function's results it is


def _is_spent(graph: Graph, var: Any) -> bool:
    """Whether the one user of a value may overwrite it."""
    value = graph.values.get(var)
    if value is None or len(graph.users[var]) > 1:
        return False
    if op_name(value) == "reshape":
        return _is_spent(graph, value.args[0])
    return callee(value) is not None or is_collective(value)


def find_blocks(graph: Graph) -> tuple[list[Block], dict[Any, list[Block]]]:
    """Every block in order of birth, and the blocks behind each variable."""
    blocks: list[Block] = []
    behind: dict[Any, list[Block]] = {}
    for position, (var, value) in enumerate(graph.values.items()):
        sources = [block for x in operands(value) for block in behind.get(x, ())]
        if isinstance(value, ir.TupleGetItem):
            behind[var] = [sources[value.index]]
        elif op_name(value) == "tessera.all_reduce" and _is_spent(graph, value.args[0]):
            behind[var] = sources
        elif callee(value) is None and not is_control(value) and not is_collective(value):
            behind[var] = sources if op_name(value) in ("reshape", "tensor_to_shape") else []
        else:
            types = [var.ty] if isinstance(var.ty, relax.TensorType) else var.ty.fields
            sizes = [nbytes(type_shape(ty), str(ty.dtype)) for ty in types]
            behind[var] = [Block(size, position, position) for size in sizes]
            blocks += behind[var]
        for block in sources:
            block.last = position
    for number, output in enumerate(graph.outputs):
        behind[output][0].output = number
    return blocks, behind


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def _lowest_gap(size: int, taken: list[tuple[int, int, int]]) -> int:
    offset = 0
    for start, length, _ in taken:
        if offset + size <= start:
            break
        offset = max(offset, start + length)
    return offset


def _oldest_first(sizes: dict[Block, int]) -> tuple[dict[Block, int], int]:
    """The offsets, and the most that is needed at once."""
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
        offsets[block] = _lowest_gap(
            sizes[block], sorted((offsets[x], sizes[x], 0) for x in others)
        )
    return offsets


def _offsets(blocks: list[Block]) -> tuple[list[int], int]:
    """In order of birth, the lowest addresses are reused most, and stay in cache.

    But small blocks can then scatter large ones, so a large and wasteful arena goes by size.
    """
    sizes = {x: aligned(x.size) for x in blocks if x.output is None and isinstance(x.size, int)}

    def end(offsets: dict[Block, int]) -> int:
        return max((offset + sizes[block] for block, offset in offsets.items()), default=0)

    offsets, peak = _oldest_first(sizes)
    if end(offsets) > max(1.2 * peak, _CACHED_BYTES):
        offsets = min(offsets, _largest_first(sizes), key=end)
    return [offsets.get(block, -1) for block in blocks], end(offsets)


def plan_memory(module: Any) -> Any:
    """Record each block's offset (-1 if it has none) and the arena's size on the function."""
    functions = dict(module.functions_items())
    for name, function in graph_functions(module):
        offsets, size = _offsets(find_blocks(Graph(function))[0])
        functions[name] = function.with_attrs({OFFSETS: offsets, ARENA_BYTES: size})
    return tvm.IRModule(functions)
