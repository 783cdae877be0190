"""Decides what to compute together, and when."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.base.tensors import is_torch
from tessera_tvm.distributed import partitioner
from tessera_tvm.lang import programs, truncation
from tessera_tvm.lang.nodes import CPU, Node, history
from tessera_tvm.lang.scope import SCOPE, mistake
from tessera_tvm.lang.tape import is_step, record
from tessera_tvm.runtime import recording


def _is_known(node: Node) -> bool:
    return node.value() is not None


def _stored(node: Node, value: Any) -> Any:
    """In the layout, and at the alignment, that were asked for."""
    is_row_major = node.layout == "row_major"
    if (is_row_major and node.alignment == 1) or is_torch(value):
        return value
    memory = np.empty(value.nbytes + 64, np.uint8)
    start, order = -memory.ctypes.data % 64, "C" if is_row_major else "F"
    moved: Any = np.ndarray(value.shape, value.dtype, memory, start, order=order)  # type: ignore[arg-type]
    moved[...] = value
    return moved


def evaluate(roots: Iterable[Node], with_exchanges: bool = False) -> None:
    """Give each a value. Whatever the user holds on the way there gets its own too."""
    wanted, call = [node for node in dict.fromkeys(roots) if not _is_known(node)], SCOPE.get().call
    if call and (with_exchanges or any(x.is_urgent for x in wanted)):  # in the order of the code
        wanted += (x._node for x in call.effects if not _is_known(x._node))
    for node in (node for node in wanted if node.is_unbound):
        raise mistake(
            f"this {node.spec} has no value, since it depends on a symbolic input",
            "compile a @graph.module with that input; within one, use op.where in place of `if`",
            "E_EXPORT_FAILED",
        )
    for stream in {stream for node in wanted for stream in node.streams}:
        stream.synchronize_awaited()
    places = dict.fromkeys((node.device or CPU, node.mesh) for node in wanted)
    computed: list[Node] = []
    for place in sorted(places, key=lambda place: place[1] is not None):
        if own := [x for x in wanted if (x.device or CPU, x.mesh) == place and not _is_known(x)]:
            computed += _evaluate_together(own, *place)
    if assigned := [node for node in computed if node.is_assigned and _is_known(node)]:
        truncation.after_assignments(assigned)


def _evaluate_together(wanted: list[Node], device: Any, mesh: Any) -> list[Node]:
    """Returns the nodes that it gave values."""
    nodes = [node for node in history(wanted, _is_known) if not _is_known(node)]
    # A plain tensor that is about to be sharded may be too large to keep whole.
    held = [
        x
        for x in nodes
        if x.is_held and x.spec.is_static and (x.device or CPU, x.mesh) == (device, mesh)
    ]
    items = (reference() for node in nodes for reference in node.items)
    siblings = {x for x in items if x and x.cell() and not _is_known(x)}.difference(nodes)
    others = sorted((x for x in siblings if x.spec.is_static), key=lambda x: x.serial)
    outputs = sorted({*wanted, *held, *others}, key=lambda x: x.serial)
    tape, inputs = record(nodes + others, outputs)
    numerics = max({NUMERICS.get(), *(x.numerics for x in nodes)}, key=NUMERICS.values.index)
    run = partitioner.run if mesh or any(x.is_urgent for x in wanted) else programs.run
    values = run(tape, [x.value() for x in inputs], device, numerics)
    for node, value in zip(outputs, values, strict=True):
        if cell := node.cell():
            cell.data = value if node.mesh else _stored(node, partitioner.plain(value))
    for node in nodes + others:
        if not node.is_held or _is_known(node):
            node.needs, node.is_urgent = (), False
    return outputs


def _since_gradients(node: Node) -> list[Node]:
    """What lies behind a node, as far back as gradients and what no gradient has reached."""
    return history([node], lambda x: x.is_gradient or not x.from_gradient)[:-1]


def start_afresh(varied: Collection[Node]) -> None:
    """Compute those that a gradient has updated, so that a loop's steps are separate programs.

    What was computed from another of `varied` is an activation, and is left as it is.
    """
    behind = {node: _since_gradients(node) for node in varied if node.from_gradient}
    updated = [
        node
        for node, earlier in behind.items()
        if set(varied).isdisjoint(earlier)
        and any(x.from_gradient and (x.is_gradient or not x.inputs) for x in (*earlier, node))
    ]
    evaluate(updated)
    if updated := [node for node in updated if node.from_gradient]:
        truncation.after_steps(updated)


def settle(nodes: Collection[Node], at_once: bool = False) -> None:
    """Outside modules, keep an expression from growing for ever, and other ranks from waiting."""
    if SCOPE.get().is_nested:
        return
    nodes = [x for x in nodes if not x.is_unbound and x.spec.is_static and is_step(x)]
    deep = [node for node in nodes if node.is_heavy]
    at_once = at_once or any(x.is_urgent for x in nodes)
    evaluate(nodes if at_once or any(x.eager for x in recording.ACTIVE) else deep)
    for node in deep:
        truncation.forget_if_heavy(node)
