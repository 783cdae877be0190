"""Traces a module for `tessera.compile`, and refuses one whose next call would compute otherwise.

Compiled code runs no Python, so state in a Python variable would start afresh at every call. A
second trace shows such state, wherever it is kept.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from tessera_tvm.base.errors import ExportError, TesseraError
from tessera_tvm.distributed import partitioner
from tessera_tvm.distributed.values import digest_of
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.lang.nodes import Node
from tessera_tvm.lang.operators import Op
from tessera_tvm.lang.scope import here
from tessera_tvm.lang.snapshots import Change, Snapshot
from tessera_tvm.lang.tape import is_step
from tessera_tvm.lang.tensors import Tensor

if TYPE_CHECKING:
    from tessera_tvm.lang.modules import Call

_HINT = (
    "keep state in a tensor that is made before compiling, and write `x.assign(new)` in place of"
    " `x = new`; give anything else that changes as an argument"
)


class Trace(NamedTuple):
    result: object
    changed: dict[Node, Node]  # from the old value of each assigned tensor to its new one
    ends: list[Node]  # the results, then the old and the new values


def _once(call: Call, args: Sequence[object], named: dict[str, object]) -> Trace:
    args, named = pytree.tree_map(lambda x: x, (args, named))  # it may change their containers
    try:
        result = call.module.record(call, args, named)
        result = pytree.tree_map_only(Tensor, _present_value, result)
        changed = {old: tensor._node for tensor, old, _ in call.assigned.values()}
    except TesseraError:
        raise
    except Exception as error:
        message = f"the module raised {type(error).__name__}: {error}"
        where, hint = locations.of_exception(error), "check that it runs on these inputs"
        raise ExportError(message, where=where, hints=hint) from error
    finally:
        call.undo_assignments()
    results = (x._node for x in pytree.tree_leaves(result) if isinstance(x, Tensor))
    return Trace(result, changed, [*results, *changed, *changed.values()])


def _present_value(x: Tensor) -> Tensor:
    """A tensor that keeps this value when the assignments to `x` are undone."""
    copy = object.__new__(Tensor)
    vars(copy).update(vars(x))
    return copy


def _signature(op: Op | None) -> Any:
    """Equal operators are one object only for as long as a cache holds them."""
    if op is None or op.tape is None:
        return op and (op.definition.name, op.parameters, op.results)
    return op.tape.outputs, [(_signature(inner), reads) for inner, reads, _ in op.tape.steps]


def _are_alike(a: Node, b: Node) -> bool:
    if (a.spec, a.index, len(a.inputs)) != (b.spec, b.index, len(b.inputs)):
        return False
    if is_step(a) or is_step(b):
        return a.op is b.op or _signature(a.op) == _signature(b.op)
    values = a.value(), b.value()
    return all(x is not None for x in values) and len(set(map(digest_of, values))) == 1


def _first_difference(first: Trace, second: Trace) -> Node | None:
    waiting = list(zip(first.ends, second.ends, strict=False))
    seen = set(waiting)
    while waiting:
        a, b = waiting.pop()
        if a is b:
            continue
        if a in first.changed or not _are_alike(a, b):
            return b
        unseen = [pair for pair in zip(a.inputs, b.inputs, strict=True) if pair not in seen]
        seen.update(unseen)
        waiting += unseen
    longer = max(first.ends, second.ends, key=len)
    return longer[-1] if len(first.ends) != len(second.ends) else None


def _is_count(change: Change) -> bool:
    _, before, after = change
    return (
        isinstance(before, int | float)
        and isinstance(after, int | float)
        and abs(after - before) > 0
    )


def _require_repeatable(first: Trace, second: Trace, between: Snapshot) -> None:
    if node := _first_difference(first, second):
        raise ExportError(
            f"the next call would compute a {node.spec} differently, which compiled code cannot:"
            " the module reads a variable that it also replaces, or draws numbers in Python",
            where=node.place.location(),
            hints=_HINT,
        )
    for name, _, _ in filter(_is_count, between.changes()):
        raise ExportError(
            f"the module changes the number `{name}` at each call, which compiled code cannot do",
            where=here().location(),
            hints=_HINT,
        )


def _is_left_by_tracing(change: Change) -> bool:
    """A layer or a table that the first call made may stay."""
    before, after = (
        [x for x in pytree.tree_leaves(side) if isinstance(x, Tensor)] for side in change[1:]
    )
    return bool(before) or any(x.is_symbolic for x in after)


def trace(call: Call, args: Sequence[object], named: dict[str, object]) -> Trace:
    """A plan is only looked at, so it is of the first call and is never refused."""
    function = call.module._function
    before = Snapshot(function)
    try:
        first = _once(call, args, named)
        if not partitioner.is_planning():
            between = Snapshot(function)
            try:
                second = _once(type(call)(call.module, None), args, named)
                _require_repeatable(first, second, between)
            finally:
                between.restore()
    except BaseException:
        before.restore()
        raise
    before.restore(_is_left_by_tracing)
    return first
