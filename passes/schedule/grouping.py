"""Decides which operators share a kernel.

First each anchor takes the elementwise operators that follow it, and on a CPU a last padding. Then,
from the outputs back, each other operator joins its consumer if that computes it exactly once; a
view joins all of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from tvm import ir

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.graph import Graph, dims, op_name, operands
from tessera_tvm.ir.types import is_empty, is_one, numel, same_dim, same_shape, type_shape
from tessera_tvm.passes.context import context
from tessera_tvm.schedules.common import elementwise, movement
from tessera_tvm.schedules.common.kernel import is_pointwise
from tessera_tvm.schedules.dispatch import family_of

Groups = dict[Any, list[Any]]  # a kernel's result -> the variables that it computes, in order

_LARGEST = 64  # operators in a kernel; bounds the depth of its expressions


@dataclass(frozen=True)
class _Use:
    """One way in which a kernel reads a value. Equal uses read it at the same places."""

    kernel: Any
    places: Hashable
    repeated: bool = False  # each element may be read many times


def single_operators(graph: Graph) -> Groups:
    values = graph.values.items()
    return {
        var: [var]
        for var, call in values
        if family_of(call, context().target) and op_name(call) != "reshape"
    }


def fused_operators(graph: Graph) -> Groups:
    position = {var: n for n, var in enumerate(graph.values)}
    members: Groups = defaultdict(list)
    uses: dict[Any, set[_Use]] = {}
    for var, call in reversed(graph.values.items()):
        if not is_pointwise(call) and (family := family_of(call, context().target)):
            fuses = family.epilogue and not isinstance(var.ty, ir.TupleType)
            chain = _epilogue(graph, var, position, uses) if fuses else [var]
            members[chain[-1]] = chain
            uses.update({member: {_Use(chain[-1], "result")} for member in chain})

    for var, call in reversed(graph.values.items()):
        if var in uses or not is_pointwise(call):
            continue
        wanted = {use for user in graph.users[var] for use in _uses_by(graph, user, var, uses)}
        accepted = {use for use in wanted if use and len(members[use.kernel]) < _LARGEST}
        once = len(wanted) == 1 and not any(use.repeated for use in accepted)
        if accepted == wanted and (once or op_name(call) in movement.VIEWS):
            uses[var] = accepted
        elif op_name(call) != "reshape":  # which needs no kernel, once its operand is stored
            uses[var] = {_Use(var, "result")}
        for kernel in {use.kernel for use in uses.get(var, ())}:
            members[kernel].append(var)
    return {
        root: _without_free_views(graph, sorted(group, key=position.__getitem__))
        for root, group in members.items()
    }


def _epilogue(graph: Graph, anchor: Any, position: dict[Any, int], taken: Any) -> list[Any]:
    """The anchor and the longest run of consumers of which only the last result is needed."""
    chain, best, shape = [anchor], 1, type_shape(anchor.ty)
    while len(chain) < _LARGEST // 2:
        waiting = {user for member in chain for user in graph.users[member]} - set(chain)
        if None in waiting or not waiting:
            break
        user = min(waiting, key=position.__getitem__)
        if user in taken:  # which can widen codes as it reads them, so fewer bytes are stored
            return chain[: _last_codes(graph, chain[:best]) or best]
        if waiting == {user} and _pads(graph.values[user], shape):
            return [*chain, user]
        if not _follows(graph.values[user], shape, chain):
            break
        chain.append(user)
        if _is_closed(graph, chain) and op_name(graph.values[user]) != "reshape":
            best = len(chain)
    return chain[:best]


def _is_closed(graph: Graph, chain: list[Any]) -> bool:
    return all(user in set(chain) for member in chain[:-1] for user in graph.users[member])


def _last_codes(graph: Graph, chain: list[Any]) -> int:
    """The length of the longest start of a chain that gives 8-bit integers; 0 if none does."""
    ends = (n for n, var in enumerate(chain, 1) if str(var.ty.dtype) in ("int8", "uint8"))
    return max((n for n in ends if _is_closed(graph, chain[:n])), default=0)


def _pads(call: Any, shape: Any) -> bool:
    """Whether results of this shape can be stored straight into the padded tensor."""
    target = context().target
    if op_name(call) != "nn.pad" or not isinstance(target, CpuTarget) or is_empty(shape):
        return False
    grows = all(isinstance(n, int) and n >= 0 for n in dims(call.attrs.pad_width))
    return grows and family_of(call, target) is not None


def _follows(call: Any, shape: Any, chain: list[Any]) -> bool:
    if op_name(call) == "reshape":  # vectors run along the last axis, so it must stay whole
        sizes = type_shape(call.ty)
        return bool(sizes and shape) and same_dim(sizes[-1], shape[-1])
    if op_name(call) not in elementwise.OPERATORS:
        return False
    inside = [arg for arg in call.args if arg in set(chain)]
    return all(same_shape(type_shape(arg.ty), type_shape(call.ty)) for arg in inside)


def _uses_by(graph: Graph, user: Any, var: Any, uses: Any) -> Iterator[_Use | None]:
    """How `user` would read `var` in each kernel that computes it; None if it must be stored."""
    if user not in uses:
        yield None
        return
    call = graph.values[user]
    name, family = op_name(call), family_of(call, context().target)
    assert family is not None
    for use in uses[user]:
        if name in elementwise.OPERATORS or name == "broadcast_to":
            grows = not same_dim(numel(type_shape(var.ty)), numel(type_shape(user.ty)))
            places = (use.places, _broadcast_axes(var)) if grows else use.places
            yield _Use(use.kernel, places, use.repeated or grows)
        elif is_pointwise(call):
            yield _Use(use.kernel, (use.places, user), use.repeated or name == "take")
        else:
            arguments = call.args[0].fields if isinstance(call.args[0], ir.Tuple) else call.args
            for slot in (n for n, arg in enumerate(arguments) if arg.same_as(var)):
                inlined = family.inlined is None or slot in family.inlined
                yield _Use(use.kernel, (user, slot)) if inlined else None


def _broadcast_axes(var: Any) -> tuple[bool, ...]:
    return tuple(map(is_one, type_shape(var.ty)))


def _without_free_views(graph: Graph, group: list[Any]) -> list[Any]:
    """Leave out reshapes of stored tensors, which are the same memory."""
    kept: dict[Any, None] = {}
    for var in group:
        call = graph.values[var]
        if op_name(call) != "reshape" or any(x in kept for x in operands(call)):
            kept[var] = None
    return list(kept)
