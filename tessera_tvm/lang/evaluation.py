"""Decides which nodes are computed together, and when."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np

from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.lang import partitioning, programs, truncation
from tessera_tvm.lang.calls import CURRENT_CALL
from tessera_tvm.lang.errors import user_error
from tessera_tvm.lang.nodes import BY_SERIAL, CPU, Device, Node, history
from tessera_tvm.lang.scope import SCOPE
from tessera_tvm.lang.sharded import Array, Mesh, local_array
from tessera_tvm.lang.tape import record
from tessera_tvm.runtime import recording


def _is_known(node: Node) -> bool:
    return node.value() is not None


def _in_requested_layout(node: Node, array: Array) -> Array:
    """Copies a host array into the layout and alignment that the node asks for, if any."""
    is_row_major = node.layout == "row_major"
    if (is_row_major and node.alignment == 1) or not isinstance(array, np.ndarray):
        return array
    memory = np.empty(array.nbytes + 64, np.uint8)
    start = -memory.ctypes.data % 64
    moved = np.ndarray(array.shape, array.dtype, memory, start, order="C" if is_row_major else "F")
    moved[...] = array
    return moved


def strictest_numerics(nodes: Iterable[Node]) -> str:
    """Returns the strictest of the current profile and those that the nodes were recorded under."""
    return max({NUMERICS.get(), *(x.numerics for x in nodes)}, key=NUMERICS.values.index)


def evaluate(roots: Iterable[Node], with_collectives: bool = False) -> None:
    """Computes the roots, and also stores each value on the way for which the user has a tensor."""
    wanted = [node for node in dict.fromkeys(roots) if not _is_known(node)]
    if (call := CURRENT_CALL.get()) and (with_collectives or any(x.is_eager for x in wanted)):
        wanted += (x for x in call.collectives if not _is_known(x))  # so they run in program order
    for node in (node for node in wanted if node.is_symbolic):
        raise user_error(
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
            computed += _run_as_one_program(own, *place)
    if assigned := [node for node in computed if node.is_assigned and _is_known(node)]:
        truncation.after_assignments(assigned)


def _run_as_one_program(wanted: list[Node], device: Device, mesh: Mesh | None) -> list[Node]:
    """Computes nodes that share a device and a mesh, and returns all the program's outputs."""
    nodes = [node for node in history(wanted, _is_known) if not _is_known(node)]
    # The mesh must match, since a plain tensor that is being sharded may be too large to keep.
    local = (x for x in nodes if (x.device or CPU, x.mesh) == (device, mesh))
    held = [x for x in local if x.is_held and x.spec.is_static]
    results = (reference() for node in nodes for reference in node.result_nodes)
    unrequested = {x for x in results if x and x.cell() and not _is_known(x)}.difference(nodes)
    siblings = sorted((x for x in unrequested if x.spec.is_static), key=BY_SERIAL)
    outputs = sorted({*wanted, *held, *siblings}, key=BY_SERIAL)
    tape, inputs = record(nodes + siblings, outputs)
    run = partitioning.run if mesh or any(x.is_eager for x in wanted) else programs.run
    values = run(tape, [x.known_value() for x in inputs], device, strictest_numerics(nodes))
    for node, value in zip(outputs, values, strict=True):
        if cell := node.cell():
            cell.data = value if node.mesh else _in_requested_layout(node, local_array(value))
    for node in nodes + siblings:
        if not node.is_held or _is_known(node):
            node.input_cells, node.is_eager = (), False
    return outputs


def evaluate_updated(wrt: Collection[Node]) -> None:
    """Computes the nodes that a gradient has updated, so that a loop's steps are separate programs.

    A node that was computed from another of `wrt` is an activation, and is left pending.
    """

    def is_updated(node: Node) -> bool:
        behind = history([node], lambda x: x.is_gradient or not x.from_gradient)
        has_gradient = any(x.from_gradient and (x.is_gradient or not x.inputs) for x in behind)
        return has_gradient and set(wrt).isdisjoint(behind[:-1])

    updated = [node for node in dict.fromkeys(wrt) if node.from_gradient and is_updated(node)]
    evaluate(updated)
    if updated := [node for node in updated if node.from_gradient]:
        truncation.after_steps(updated)


def flush(nodes: Collection[Node], force: bool = False) -> None:
    """Computes the nodes that should not stay pending, unless the scope is deferred.

    All are computed if `force` is set, another rank may be waiting, or a profiler is running.
    Otherwise only those with long histories are, so that an expression cannot grow without bound.
    """
    if SCOPE.get().is_deferred:
        return
    nodes = [x for x in nodes if not x.is_symbolic and x.spec.is_static and x.is_step]
    long = [node for node in nodes if node.needs_size_check]
    force = force or any(x.is_eager for x in nodes)
    evaluate(nodes if force or any(x.eager for x in recording.ACTIVE) else long)
    for node in long:
        truncation.truncate_if_large(node)
