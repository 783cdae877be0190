"""Traces a module for `tessera.compile`, and refuses one whose next call would differ.

Compiled code runs no Python, so state in a Python variable would be reset at every call. A second
trace reveals such state, wherever it is kept.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tessera_tvm.base.errors import ExportError, TesseraError
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.lang.calls import ModuleCall
from tessera_tvm.lang.nodes import Node
from tessera_tvm.lang.operators import Op
from tessera_tvm.lang.partitioning import is_plan_only
from tessera_tvm.lang.scope import call_site
from tessera_tvm.lang.sharded import digest_of
from tessera_tvm.lang.snapshots import Change, Snapshot
from tessera_tvm.lang.tensors import Tensor

_HINT = (
    "keep state in a tensor that is made before compiling, and write `x.assign(new)` in place of"
    " `x = new`; give anything else that changes as an argument"
)


class Trace(NamedTuple):
    result: object
    changed: dict[Node, Node]  # maps each assigned tensor's old node to its new one
    ends: list[Node]  # the results, then the old nodes, then the new ones


def _trace_once(call: ModuleCall, args: Sequence[object], named: Mapping[str, object]) -> Trace:
    args, named = pytree.tree_map(lambda x: x, (args, named))  # the module may mutate containers
    try:
        result = pytree.tree_map_only(Tensor, _frozen, call.record(args, named))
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


def _frozen(x: Tensor) -> Tensor:
    """Returns a tensor that keeps the present value of `x` when assignments are undone."""
    copy = object.__new__(Tensor)
    vars(copy).update(vars(x))
    return copy


def _structure(op: Op | None) -> object:
    """Returns a key to compare operators by, since identity fails once the cache evicts one."""
    if op is None or op.tape is None:
        return op and (op.definition.name, op.parameters, op.results)
    return op.tape.outputs, [(_structure(inner), reads) for inner, reads, _ in op.tape.steps]


def _are_alike(a: Node, b: Node) -> bool:
    if (a.spec, a.index, len(a.inputs)) != (b.spec, b.index, len(b.inputs)):
        return False
    if a.is_step or b.is_step:
        return a.op is b.op or _structure(a.op) == _structure(b.op)
    first, second = a.value(), b.value()
    return first is not None and second is not None and digest_of(first) == digest_of(second)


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


def _require_repeatable(first: Trace, second: Trace, between: Snapshot) -> None:
    if node := _first_difference(first, second):
        raise ExportError(
            f"the next call would compute a {node.spec} differently, which compiled code cannot:"
            " the module reads a variable that it also replaces, or draws numbers in Python",
            where=node.site.location(),
            hints=_HINT,
        )
    for name, old, new in between.changes():
        if isinstance(old, int | float) and isinstance(new, int | float) and abs(new - old) > 0:
            raise ExportError(
                f"the module changes the number `{name}` at each call, which compiled code cannot",
                where=call_site().location(),
                hints=_HINT,
            )


def _must_undo(change: Change) -> bool:
    """Tells whether tracing replaced a tensor or leaked a placeholder. A new layer may stay."""
    old, new = ([x for x in pytree.tree_leaves(v) if isinstance(x, Tensor)] for v in change[1:])
    return bool(old) or any(x.is_symbolic for x in new)


def trace(call: ModuleCall, args: Sequence[object], named: Mapping[str, object]) -> Trace:
    """Returns the trace of the first call. A program for inspection is not traced twice."""
    before = Snapshot(call.function)
    try:
        first = _trace_once(call, args, named)
        if not is_plan_only():
            between = Snapshot(call.function)
            try:
                second = _trace_once(ModuleCall(call.name, call.function, call.owned), args, named)
                _require_repeatable(first, second, between)
            finally:
                between.restore()
    except BaseException:
        before.restore()
        raise
    before.restore(_must_undo)
    return first
