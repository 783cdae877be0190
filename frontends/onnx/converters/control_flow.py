"""If, Loop and Scan. What is decided at compile time is inlined."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import (
    dynamic_sequences,
    random_state,
    schemas,
    sizes,
    subgraph_values,
)
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.ops import indexing, narrow, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir import control
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, symbols_in

Step = Callable[[Value, list[Any]], tuple[Value, list[Any], list[Value]]]
_UNROLLED_NODES = 256


def _flag(condition: Value) -> Value:
    return sizes.scalar(condition, "a condition")


@converts("If", narrow_types="handled")
def branch(
    condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, node: Node
) -> tuple[Any, ...]:
    condition = _flag(condition)
    if (known := sizes.static(condition)) is not None:
        return tuple(node.run(then_branch if known[0] else else_branch, []))
    forms: list[subgraph_values.Form] = []

    def trace(graph: onnx.GraphProto) -> list[Value]:
        with sizes.nested():
            results = node.run(graph, [])
            forms[:] = forms or map(subgraph_values.form_of, results)
            return subgraph_values.flatten(results, forms)

    while True:
        try:
            tensors = control.cond(
                condition, partial(trace, then_branch), partial(trace, else_branch)
            )
            return tuple(subgraph_values.restore(tensors, forms))
        except subgraph_values.Changed as change:
            forms[:] = change.forms


class _Unstackable(Exception):
    """The sizes of a loop's outputs, whose dtypes these are, are worked out inside it."""


def _repeat(
    step: Step, first: int, running: Value, state: list[Any]
) -> tuple[list[Any], list[Value]]:
    """Call `step(number, state)` while it says to go on. Returns the state and stacked outputs."""
    count = len(state)

    def collect(number: Value, both: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        running, after, outputs = step(number, both[:count])
        longer = map(
            dynamic_sequences.appended, both[count:], (dynamic_sequences.of([x]) for x in outputs)
        )
        return running, [*after, *longer], []

    try:
        return iterate(step, first, running, state)
    except _Unstackable as outputs:
        both, _ = iterate(
            collect, first, running, [*state, *map(dynamic_sequences.Empty, outputs.args)]
        )
    return both[:count], [dynamic_sequences.joined(x, 0, stacked=True) for x in both[count:]]


def iterate(
    step: Step, first: int, running: Value, state: list[Any]
) -> tuple[list[Any], list[Value]]:
    forms, outer = list(map(subgraph_values.form_of, state)), sizes.defined()

    def body(tensors: list[Value]) -> control.Iteration:
        number = tensors[0]
        with sizes.nested(), random_state.iteration(number):
            running, after, outputs = step(number, subgraph_values.restore(tensors[1:], forms))
            if not outer.issuperset(symbols_in([emit(x).ty for x in outputs])):
                raise _Unstackable(*map(dtype, outputs))
            return running, [P.add(number, 1), *subgraph_values.flatten(after, forms)], outputs

    while True:
        try:
            tensors = [P.cast(first, "int64"), *subgraph_values.flatten(state, forms)]
            tensors, stacked = control.loop(running, tensors, body)
            return subgraph_values.restore(tensors[1:], forms), stacked
        except subgraph_values.Changed as change:
            forms[:] = change.forms


def _tensors(outputs: list[Any]) -> list[Value]:
    if not all(schemas.is_tensor(x) and not isinstance(x, narrow.Narrow) for x in outputs):
        raise Unsupported("with scan outputs that are not tensors of 8-bit integers or wider types")
    return outputs


@converts("Loop", narrow_types="handled")
def loop(
    limit: Value | None = None,
    condition: Value | None = None,
    *initial: Any,
    body: onnx.GraphProto,
    node: Node,
) -> tuple[Any, ...]:
    """The body's condition counts even if the node is given none, as in ONNX Runtime."""
    state, count = list(initial), len(initial)
    limit = limit if limit is None else sizes.scalar(limit, "the trip count")
    true = P.cast(True, "bool")

    def declared(value: Value, position: int) -> Value:
        return shapes.reshape(value, [1] * len(body.input[position].type.tensor_type.shape.dim))

    def goes_on(number: Value, flag: Value) -> Value:
        return flag if limit is None else emit(R.logical_and(flag, P.lt(number, limit)))

    def step(number: Value, state: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        flag, *results = node.run(body, [declared(number, 0), declared(true, 1), *state])
        return goes_on(P.add(number, 1), _flag(flag)), results[:count], _tensors(results[count:])

    running = goes_on(P.cast(0, "int64"), true if condition is None else _flag(condition))
    trips = None if limit is None else sizes.static(limit)
    short = trips is not None and trips[0] * max(len(body.node), 8) <= _UNROLLED_NODES
    rows: list[list[Value]] = []
    while short and sizes.static(running) == [True]:
        running, state, outputs = step(P.cast(len(rows), "int64"), state)
        rows.append([shapes.unsqueeze(x, 0) for x in outputs])
    if not rows or sizes.static(running) != [False]:
        state, stacked = _repeat(step, len(rows), running, state)
        rows.append(stacked)
    return *state, *map(_joined, zip(*rows, strict=True))


def _joined(parts: Sequence[Value]) -> Value:
    each = shape(parts[0])[1:]
    return shapes.concat(
        [sizes.conform(x, (shape(x)[0], *each), "a scan output") for x in parts], 0
    )


def _scan(
    function: Callable[[list[Value]], list[Any]],
    state: list[Value],
    inputs: Sequence[Value],
    steps: Dim,
) -> tuple[list[Value], list[Value]]:
    """Run `function` on the state and on each of the first `steps` slices of the inputs."""
    first = [shape(x) for x in state]

    def step(number: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        results = _tensors(function([*state, *(indexing.lookup(x, number, 0) for x in inputs)]))
        after = [sizes.conform(x, dims, "a state") for x, dims in zip(results, first, strict=False)]
        return P.lt(P.add(number, 1), steps), after, results[len(state) :]

    state, stacked = _repeat(step, 0, P.lt(0, steps), state)
    return state, [shapes.reshape(x, (steps, *shape(x)[1:])) for x in stacked]


def _common_length(tensors: Sequence[Value]) -> Dim:
    for x in tensors:
        sizes.require_equal(shape(x)[0], shape(tensors[0])[0], "the lengths of a scan's inputs")
    return shape(tensors[0])[0]


def _directed(tensors: Sequence[Value], directions: Sequence[int]) -> list[Value]:
    pairs = zip(tensors, directions or [0] * len(tensors), strict=True)
    return [emit(R.flip(x, 0)) if reverse else x for x, reverse in pairs]


def _with_axes(tensors: Sequence[Value], axes: Sequence[int]) -> list[tuple[Value, int]]:
    pairs = zip(tensors, axes or [0] * len(tensors), strict=True)
    return [(x, sizes.axis_index(axis, rank(x))) for x, axis in pairs]


@converts("Scan")
def batched_scan(
    lengths: Value | None,
    *operands: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
    node: Node,
) -> tuple[Value, ...]:
    """Opset 8's Scan, whose every operand has a batch axis first."""
    if lengths is not None:
        raise Unsupported("with sequence_lens")

    def one(row: list[Value]) -> list[Value]:
        return list(
            scan(
                *row,
                body=body,
                num_scan_inputs=num_scan_inputs,
                scan_input_directions=directions,
                node=node,
            )
        )

    return tuple(_scan(one, [], operands, _common_length(operands))[1])


@converts("Scan", since=9)
def scan(
    *operands: Value,
    body: onnx.GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Node,
) -> tuple[Value, ...]:
    state, inputs = list(operands[:-num_scan_inputs]), list(operands[-num_scan_inputs:])
    inputs = [shapes.move_axis(x, axis, 0) for x, axis in _with_axes(inputs, scan_input_axes)]
    inputs = _directed(inputs, scan_input_directions)
    state, outputs = _scan(partial(node.run, body), state, inputs, _common_length(inputs))
    placed = _with_axes(_directed(outputs, scan_output_directions), scan_output_axes)
    return *state, *(shapes.move_axis(x, 0, axis) for x, axis in placed)
