"""Decides which operators are fused into one kernel.

First each anchor takes its epilogue: the elementwise operators that follow it and, on a CPU, a
final pad. Then, from the outputs backwards, each remaining operator joins its consumer's kernel if
that would compute each element only once. A view joins the kernels of all its consumers.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.graph import Graph, dims, op_name, operands
from tessera_tvm.ir.types import (
    Shape,
    Value,
    is_empty,
    is_one,
    numel,
    same_dim,
    same_shape,
    type_shape,
)
from tessera_tvm.passes.context import context
from tessera_tvm.schedules.common import elementwise, movement
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.family import Family

Groups = dict[ir.Var, list[ir.Var]]  # by a kernel's result, the values that it computes, in order

_MAX_OPERATORS = 64  # in one kernel; this bounds the nesting of its expressions


class _Use(NamedTuple):
    """One way in which a kernel reads a value. Two uses are equal if they read the same indices."""

    kernel: ir.Var
    indices: Hashable
    repeated: bool = False  # each element may be read many times


_Uses = dict[ir.Var, set[_Use]]
_Reads = dict[Value, list[_Use | None]]  # by operand


def single_operators(graph: Graph) -> Groups:
    calls = ((var, call) for var, call in graph.values.items() if op_name(call) != "reshape")
    return {var: [var] for var, call in calls if family_of(call, context().target)}


def fused_operators(graph: Graph) -> Groups:
    position = {var: n for n, var in enumerate(graph.values)}
    members: Groups = defaultdict(list)
    uses: _Uses = {}
    reads: dict[ir.Var, _Reads] = {}  # by anchor
    for var, call in reversed(graph.values.items()):
        if not is_pointwise(call) and (family := family_of(call, context().target)):
            fuses = family.epilogue and not isinstance(var.ty, ir.TupleType)
            chain = _epilogue(graph, var, position, uses) if fuses else [var]
            members[chain[-1]], reads[var] = chain, _anchor_reads(var, call, family, chain[-1])
            uses.update({member: {_Use(chain[-1], "result")} for member in chain})

    for var, call in reversed(graph.values.items()):
        if var in uses or not is_pointwise(call):
            continue
        users = graph.users[var]
        wanted = {use for user in users for use in _uses_by(graph, user, var, uses, reads)}
        accepted = {use for use in wanted if use and len(members[use.kernel]) < _MAX_OPERATORS}
        once = len(wanted) == 1 and not any(use.repeated for use in accepted)
        if accepted == wanted and (once or op_name(call) in movement.VIEWS):
            uses[var] = accepted
        elif op_name(call) != "reshape":  # a reshape of a stored tensor needs no kernel
            uses[var] = {_Use(var, "result")}
        for kernel in {use.kernel for use in uses.get(var, ())}:
            members[kernel].append(var)
    return {
        root: _without_free_views(graph, sorted(group, key=position.__getitem__))
        for root, group in members.items()
    }


def _epilogue(graph: Graph, anchor: ir.Var, order: dict[ir.Var, int], taken: _Uses) -> list[ir.Var]:
    """Returns the anchor and the longest chain of consumers of which only the last is stored."""
    chain, best, shape = [anchor], 1, type_shape(anchor.ty)
    while len(chain) < _MAX_OPERATORS // 2:
        waiting = {user for member in chain for user in graph.users[member]} - set(chain)
        if None in waiting or not waiting:
            break
        user = min(waiting, key=order.__getitem__)
        if user in taken:  # that kernel can dequantize as it reads, so fewer bytes are stored
            return chain[: _quantized_prefix(graph, chain[:best]) or best]
        if waiting == {user} and _pads(graph.values[user], shape):
            return [*chain, user]
        if not _follows(graph.values[user], shape, chain):
            break
        chain.append(user)
        if _is_closed(graph, chain) and op_name(graph.values[user]) != "reshape":
            best = len(chain)
    return chain[:best]


def _is_closed(graph: Graph, chain: list[ir.Var]) -> bool:
    """Tells whether only the last value of a chain is used outside it."""
    inside = set(chain)
    return all(user in inside for member in chain[:-1] for user in graph.users[member])


def _quantized_prefix(graph: Graph, chain: list[ir.Var]) -> int:
    """Returns the length of the longest prefix of a chain that ends in 8-bit integers, or 0."""
    ends = (n for n, var in enumerate(chain, 1) if str(var.ty.dtype) in ("int8", "uint8"))
    return max((n for n in ends if _is_closed(graph, chain[:n])), default=0)


def _pads(call: ir.Call, shape: Shape) -> bool:
    """Tells whether a call is a pad into which results of this shape can be stored directly."""
    target = context().target
    if op_name(call) != "nn.pad" or not isinstance(target, CpuTarget) or is_empty(shape):
        return False
    grows = all(isinstance(n, int) and n >= 0 for n in dims(call.attrs.pad_width))
    return grows and family_of(call, target) is not None


def _follows(call: ir.Call, shape: Shape, chain: list[ir.Var]) -> bool:
    if op_name(call) == "reshape":  # vectors run along the last axis, so it must stay whole
        sizes = type_shape(call.ty)
        return bool(sizes and shape) and same_dim(sizes[-1], shape[-1])
    if op_name(call) not in elementwise.OPERATORS:
        return False
    inside = [arg for arg in call.args if any(map(arg.same_as, chain))]
    return all(same_shape(type_shape(arg.ty), type_shape(call.ty)) for arg in inside)


def _uses_by(
    graph: Graph, user: ir.Var, var: ir.Var, uses: _Uses, reads: dict[ir.Var, _Reads]
) -> Iterator[_Use | None]:
    """Yields how `user` would read `var` in each of its kernels, or None if it must be stored."""
    if user not in uses:
        yield None
        return
    call = graph.values[user]
    name = op_name(call)
    for use in uses[user]:
        if name in elementwise.OPERATORS or name == "broadcast_to":
            sizes = type_shape(var.ty), type_shape(user.ty)
            grows = not (same_shape(*sizes) or same_dim(*map(numel, sizes)))
            indices = (use.indices, _broadcast_axes(var)) if grows else use.indices
            yield _Use(use.kernel, indices, use.repeated or grows)
        elif is_pointwise(call):
            yield _Use(use.kernel, (use.indices, user), use.repeated or _repeats(call, var))
        else:
            yield from reads[user].get(var, ())


def _anchor_reads(anchor: ir.Var, call: ir.Call, family: Family, kernel: ir.Var) -> _Reads:
    """Returns how an anchor would read each of its operands, with None if it must be stored."""
    reads: _Reads = defaultdict(list)
    is_list = call.args and isinstance(call.args[0], ir.Tuple)
    arguments = call.args[0].fields if is_list else call.args
    for slot, arg in enumerate(arguments):
        inlined = family.inlined is None or slot in family.inlined
        indices = (anchor, None if family.reads_together else slot)
        reads[arg].append(_Use(kernel, indices) if inlined else None)
    return reads


def _repeats(call: ir.Call, operand: ir.Var) -> bool:
    """Tells whether a data movement operator may read an element of an operand many times."""
    if op_name(call) not in movement.TAKES:
        return op_name(call) == movement.WINDOWS.name
    source, indices = call.args
    once = same_dim(numel(type_shape(indices.ty)), numel(type_shape(call.ty)))
    return operand.same_as(source) or not once


def _broadcast_axes(var: ir.Var) -> tuple[bool, ...]:
    return tuple(map(is_one, type_shape(var.ty)))


def _without_free_views(graph: Graph, group: list[ir.Var]) -> list[ir.Var]:
    """Drops the reshapes of stored tensors from a group, since they only alias memory."""
    kept: dict[ir.Var, None] = {}
    for var in group:
        call = graph.values[var]
        if op_name(call) != "reshape" or any(x in kept for x in operands(call)):
            kept[var] = None
    return list(kept)
