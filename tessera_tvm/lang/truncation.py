"""Drops histories to keep a loop's memory flat, and refuses gradients that need a dropped one."""

from collections.abc import Callable, Collection, Sequence

from tessera_tvm.lang.dependencies import Search, is_differentiable, retained_bytes
from tessera_tvm.lang.errors import graph_error
from tessera_tvm.lang.nodes import (
    MAX_HISTORY_BYTES,
    Dependencies,
    Node,
    Numbering,
    Summary,
    Truncation,
    history,
)

Reason = tuple[str, str]  # why a history was dropped, and how the user can keep it

_UNCOUNTED_VALUES = 4  # a history's largest values are the batch, and no sign of a loop
_MAX_INNER_STEPS = 16  # a longer run of updates is taken for a training loop

IN_PLACE: Reason = "a parameter was updated in place", "write `w = w - step`"
UPDATED: Reason = "it was updated by a gradient", "pass keep_history=True to each graph.backward"
STEP: Reason = "a training step returned", "use @graph.module, or take the gradient in the step"
TOO_LONG: Reason = "it grew too large to keep", "put the whole computation in a @graph.module"
MOVED: Reason = "it moved to another device", "move the inputs, and compute on one device"
RESHARDED: Reason = "it took another layout", "call dist.shard within a @graph.module"
LOCAL: Reason = "it passed dist.local or dist.from_local", "work on the distributed tensor"
CHECKPOINT: Reason = "a checkpoint enclosed it", "take the gradient of the function by itself"


def _truncation(dependencies: Dependencies, reason: Reason) -> Truncation | None:
    return Truncation(dependencies._replace(intact=0), *reason) if dependencies.every else None


def _drop(node: Node, search: Search, reason: Reason) -> None:
    if node.inputs:
        node.truncation = _truncation(search.of(node), reason)
    node.drop_history()


def _cache_summaries(search: Search) -> None:
    """Caches the search, so that a tensor which every step of a loop reads is searched once."""
    for node in search.held:
        if node.inputs and not node.summary and node in search:
            node.summary = Summary(search.of(node))


def truncate(nodes: Collection[Node], reason: Reason) -> None:
    """Drops the histories of nodes that have values."""
    search = Search(x for x in nodes if x.inputs)
    for node in nodes:
        _drop(node, search, reason)
    _cache_summaries(search)


def truncate_if_large(node: Node) -> None:
    node.reset_growth()
    sizes = sorted(map(retained_bytes, history([node])))[:-_UNCOUNTED_VALUES]
    if sum(sizes) > MAX_HISTORY_BYTES and node.value() is not None:
        truncate([node], TOO_LONG)


def note_copy(copy: Node, original: Node, reason: Reason) -> None:
    """Records that `copy`, which has no history, depends on `original`."""
    copy.truncation = _truncation(Search([original]).with_itself(original), reason)


def note_checkpoint(outputs: Sequence[Node], ends: Sequence[Node], steps: Collection[Node]) -> None:
    """Records that a checkpoint's outputs replace `ends`, and hide the held nodes among `steps`."""
    inner, numbering = set(steps), Numbering()
    bits = {x: numbering.add(x) for x in steps if x.is_held}
    for output, end in zip(outputs, ends, strict=True):
        bits[end] = bits.get(end, 0) | numbering.add(output)
    for output, end in zip(outputs, ends, strict=True):
        behind = history([end], lambda x: x not in inner or not is_differentiable(x))[:-1]
        mask = sum(bits.get(x, 0) for x in behind)
        output.truncation = _truncation(Dependencies(numbering, mask, mask, 0), CHECKPOINT)


def _trained_mask(search: Search) -> int:
    return sum(bit for node, bit in search.held.items() if node.is_trained)


def is_derived(node: Node) -> bool:
    """Tells whether a node was computed from a trained tensor, as a fast weight is in MAML."""
    if not node.inputs or node.is_update:
        return False
    search = Search([node])
    return bool(search.of(node).intact & _trained_mask(search))


def _truncate_updates(updated: Collection[Node], search: Search, reason: Reason) -> None:
    """Drops the histories of updated nodes, and of the optimizer's state behind them."""
    for node in search.nodes if updated else ():
        if node.from_gradient and node.value() is not None:
            _drop(node, search, IN_PLACE if node.is_update else UPDATED)
    for node in updated:
        if node.inputs:
            _drop(node, search, reason)
        node.from_gradient = False


def after_assignments(nodes: Collection[Node]) -> None:
    """Truncates each update. Another assignment keeps its history if that is small and usable."""
    search = Search(nodes)
    _truncate_updates([x for x in nodes if x.is_update], search, IN_PLACE)
    others = [x for x in nodes if x.inputs]
    size = search.nbytes if any(search.of(x).intact for x in others) else 0
    for node in others:
        if search.of(node).intact and size <= MAX_HISTORY_BYTES:
            node.reset_growth()
            node.summary = Summary(search.of(node), size)
            node.data = node.value()  # otherwise a later gradient would rerun the whole loop
        else:
            _drop(node, search, TOO_LONG)
    _cache_summaries(search)


def after_steps(updated: Collection[Node]) -> None:
    """Truncates tensors such as `w - rate * gradient`, unless they are inner steps.

    An inner step, as in meta-learning, starts from a trained tensor that the user still holds.
    """
    search = Search(updated)
    trained, count = _trained_mask(search), search.updates + 1
    is_inner = count <= _MAX_INNER_STEPS and any(search.of(x).intact & trained for x in updated)
    if is_inner and (size := search.nbytes) <= MAX_HISTORY_BYTES:
        for node in (*updated, *(x for x in search.nodes if x.from_gradient and x.is_held)):
            node.reset_growth()
        for node in updated:
            node.summary, node.from_gradient = Summary(search.of(node), size, count), False
    else:
        _truncate_updates(updated, search, UPDATED)
    _cache_summaries(search)


def require_history(
    outputs: Sequence[Node], wrt: Collection[Node], stops: Callable[[Node], bool]
) -> None:
    """Raises if the outputs depend on `wrt` by a path that a gradient cannot follow."""
    oldest = min(x.serial for x in wrt)
    reached = history(outputs, lambda x: x.serial <= oldest or stops(x) or not is_differentiable(x))
    reached = [x for x in reached if (x.truncation or x.is_update) and not stops(x)]
    search = Search(x for x in reached if x.is_update and x.inputs and x.serial > oldest)
    masks: dict[Numbering, int] = {}
    for node in reached:
        is_pending_update = node.is_update and node in search
        lost = _truncation(search.of(node), IN_PLACE) if is_pending_update else node.truncation
        if lost is None:
            continue
        if (numbering := lost.dependencies.numbering) not in masks:
            masks[numbering] = numbering.mask_of(wrt)
        if masks[numbering] & lost.dependencies.every:
            raise graph_error(
                f"the gradient needs the history of a {node.spec} from {node.site.location()},"
                f" which ended when {lost.cause}",
                f"{lost.hint}; if that tensor is meant to be a constant, use op.stop_gradient",
            )
