"""The blocks of memory that a function's kernels write, and the attributes that place them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvm import ir, relax

from tessera_tvm.ir.graph import Graph, callee, is_collective, is_control, op_name, operands
from tessera_tvm.ir.types import Dim, nbytes, type_shape

OFFSETS, ARENA_BYTES = "tessera.offsets", "tessera.arena_bytes"
ALIGNMENT = 64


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
