"""Decides how long a history is kept, and refuses a gradient that needs one which has gone."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.lang.dependencies import (
    Cut,
    Dependencies,
    Numbering,
    Search,
    Summary,
    is_differentiable,
    weight_of,
)
from tessera_tvm.lang.nodes import MOST_HISTORY_BYTES, Node, history
from tessera_tvm.lang.scope import mistake

Reason = tuple[str, str]  # why a history ended, and how to keep it

_FREE_VALUES = 4  # the largest of a history, which are the batch and not a sign of a loop
_MOST_UPDATES = 16  # inner steps; a longer run of them is taken for a training loop

IN_PLACE: Reason = "a parameter was updated in place", "write `w = w - step`"
UPDATED: Reason = "it was updated by a gradient", "pass keep_history=True to each graph.backward"
STEP: Reason = "a training step returned", "use @graph.module, or take the gradient in the step"
TOO_LONG: Reason = "it grew too large to keep", "put the whole computation in a @graph.module"
MOVED: Reason = "it moved to another device", "move the inputs, and compute on one device"
RELAID: Reason = "it took another layout", "call dist.shard within a @graph.module"
LOCAL: Reason = "it passed dist.local or dist.from_local", "work on the distributed tensor"
CHECKPOINT: Reason = "a checkpoint enclosed it", "take the gradient of the function by itself"


def _cut(dependencies: Dependencies, reason: Reason) -> Cut | None:
    numbering, every, direct, _ = dependencies
    return Cut(Dependencies(numbering, every, direct, 0), *reason) if every else None


def _release(node: Node, search: Search, reason: Reason) -> None:
    if node.inputs:
        node.cut = _cut(search.of(node), reason)
    node.release()


def _remember(search: Search) -> None:
    """A tensor that every step of a loop reads has its history searched only once."""
    for node in search.held:
        if node.inputs and not node.summary and node in search:
            node.summary = Summary(search.of(node))


def forget(nodes: Collection[Node], reason: Reason) -> None:
    """End the histories of nodes that have values."""
    search = Search(x for x in nodes if x.inputs)
    for node in nodes:
        _release(node, search, reason)
    _remember(search)


def copied(copy: Node, original: Node, reason: Reason) -> None:
    """Note that a value without a history was made from another."""
    copy.cut = _cut(Search([original]).with_itself(original), reason)


def enclosed(outputs: Sequence[Node], ends: Sequence[Node], steps: Collection[Node]) -> None:
    """A checkpoint's outputs stand for its `ends`, and hide those and its other held `steps`."""
    inner, numbering = set(steps), Numbering()
    bits = {x: numbering.add(x) for x in steps if x.is_held}
    for output, end in zip(outputs, ends, strict=True):
        bits[end] = bits.get(end, 0) | numbering.add(output)
    for output, end in zip(outputs, ends, strict=True):
        behind = history([end], lambda x: x not in inner or not is_differentiable(x))[:-1]
        mask = sum(bits.get(x, 0) for x in behind)
        output.cut = _cut(Dependencies(numbering, mask, mask, 0), CHECKPOINT)


def forget_if_heavy(node: Node) -> None:
    node.depth, node.bulk = 0, frozenset()
    weights = sorted(map(weight_of, history([node], lambda _: False)))[:-_FREE_VALUES]
    if sum(weights) > MOST_HISTORY_BYTES and node.value() is not None:
        forget([node], TOO_LONG)


def _trained(search: Search) -> int:
    return sum(bit for node, bit in search.held.items() if node.is_trained)


def is_derived(node: Node) -> bool:
    """Whether it was computed from a tensor that is being trained, as a fast weight is."""
    if not node.inputs or node.is_update:
        return False
    search = Search([node])
    return bool(search.of(node).intact & _trained(search))


def _keep(node: Node, summary: Summary) -> None:
    node.summary, node.depth, node.bulk = summary, 0, frozenset()


def _end_updates(updated: Collection[Node], search: Search, reason: Reason) -> None:
    """The optimizer's state behind them starts afresh too."""
    for node in search.nodes if updated else ():
        if node.from_gradient and node.value() is not None:
            _release(node, search, IN_PLACE if node.is_update else UPDATED)
    for node in updated:
        if node.inputs:
            _release(node, search, reason)
        node.from_gradient = False


def after_assignments(nodes: Collection[Node]) -> None:
    """Updates lose their history. Other assignments keep it while it is light, and of use."""
    search = Search(nodes)
    _end_updates([x for x in nodes if x.is_update], search, IN_PLACE)
    others = [x for x in nodes if x.inputs]
    weight = search.weight if any(search.of(x).intact for x in others) else 0
    for node in others:
        if search.of(node).intact and weight <= MOST_HISTORY_BYTES:
            _keep(node, Summary(search.of(node), weight))
            node.data = node.value()  # or a later gradient would compute the whole loop again
        else:
            _release(node, search, TOO_LONG)
    _remember(search)


def after_steps(updated: Collection[Node]) -> None:
    """For tensors such as `w - rate * gradient`. An inner step keeps its history.

    It is one if it started from a trained tensor that the user still holds.
    """
    search = Search(updated)
    trained, count = _trained(search), search.updates + 1
    is_inner = count <= _MOST_UPDATES and any(search.of(x).intact & trained for x in updated)
    if is_inner and (weight := search.weight) <= MOST_HISTORY_BYTES:
        for node in (x for x in search.nodes if x.from_gradient and x.is_held):
            node.depth, node.bulk = 0, frozenset()
        for node in updated:
            _keep(node, Summary(search.of(node), weight, count))
            node.from_gradient = False
    else:
        _end_updates(updated, search, UPDATED)
    _remember(search)


def _refusal(node: Node, cut: Cut) -> TesseraError:
    return mistake(
        f"the gradient needs the history of a {node.spec} from {node.place.location()},"
        f" which ended when {cut.cause}",
        f"{cut.hint}; if that tensor is meant to be a constant, use op.stop_gradient",
        "E_GRAPH_INVALID",
    )


def require_history(
    outputs: Sequence[Node], wrt: Collection[Node], stops: Callable[[Node], bool]
) -> None:
    """Raise if the outputs depend on `wrt` by a path that a gradient cannot follow."""
    oldest = min(x.serial for x in wrt)
    reached = history(outputs, lambda x: x.serial <= oldest or stops(x) or not is_differentiable(x))
    reached = [x for x in reached if (x.cut or x.is_update) and not stops(x)]
    search = Search(x for x in reached if x.is_update and x.inputs and x.serial > oldest)
    masks: dict[Numbering, int] = {}
    for node in reached:
        if (
            cut := _cut(search.of(node), IN_PLACE)
            if node.is_update and node in search
            else node.cut
        ):
            numbering = cut.dependencies.numbering
            if numbering not in masks:
                masks[numbering] = numbering.mask_of(wrt)
            if masks[numbering] & cut.dependencies.every:
                raise _refusal(node, cut)
