"""Finds the blocks of memory that a function's kernels write, and when each is live.

The pass `plan_memory` stores the blocks' offsets and the arena's size as function attributes.
"""

from dataclasses import dataclass

from tvm import ir, relax

from tessera_tvm.ir.graph import Graph, callee, is_collective, is_control, op_name, operands
from tessera_tvm.ir.ops import result_types
from tessera_tvm.ir.types import Dim, type_nbytes

OFFSETS, ARENA_BYTES = "tessera.offsets", "tessera.arena_bytes"
ALIGNMENT = 64


@dataclass(eq=False)
class Block:
    """The memory that one result of a kernel is written to."""

    size: Dim
    first: int  # the positions of the first and last bindings during which the block is live
    last: int
    output: int | None = None  # its position among the function's results, if it is one


def _can_overwrite(graph: Graph, var: ir.Var) -> bool:
    """Returns whether `var` is an intermediate value that has only one user."""
    value = graph.values.get(var)
    if value is None or len(graph.users[var]) > 1:
        return False
    if op_name(value) == "reshape":
        return _can_overwrite(graph, value.args[0])
    return callee(value) is not None or is_collective(value)


def find_blocks(graph: Graph) -> tuple[list[Block], dict[ir.Var, list[Block]]]:
    """Returns every block in order of creation, and the blocks that hold each variable."""
    blocks: list[Block] = []
    storage: dict[ir.Var, list[Block]] = {}
    for position, (var, value) in enumerate(graph.values.items()):
        sources = [block for x in operands(value) for block in storage.get(x, ())]
        if isinstance(value, ir.TupleGetItem):
            storage[var] = [sources[value.index]]
        elif op_name(value) == "tessera.all_reduce" and _can_overwrite(graph, value.args[0]):
            storage[var] = sources
        elif callee(value) is None and not is_control(value) and not is_collective(value):
            storage[var] = sources if op_name(value) in ("reshape", "tensor_to_shape") else []
        else:
            storage[var] = [Block(type_nbytes(ty), position, position) for ty in result_types(var)]
            blocks += storage[var]
        for block in sources:
            block.last = position
    for number, output in enumerate(graph.outputs):
        storage[output][0].output = number
    return blocks, storage


def block_offsets(function: relax.Function, blocks: list[Block]) -> dict[Block, int]:
    """Returns the planned offset of each block in the arena, or -1 for a block outside it."""
    return dict(zip(blocks, map(int, function.attrs[OFFSETS]), strict=True))


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT
