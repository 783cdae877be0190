"""If, Loop and Scan. Branches and short loops that are decided at compile time are inlined."""

from collections.abc import Callable, Sequence
from functools import partial

import onnx
from tvm.relax import op as R

from tessera_tvm.frontends.onnx import dynamic_sequences, random_state, sizes, subgraph_values
from tessera_tvm.frontends.onnx.dynamic_sequences import as_dynamic
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.onnx.subgraph_values import flatten, structure_of, unflatten
from tessera_tvm.frontends.onnx.values import OnnxValue, is_tensor
from tessera_tvm.frontends.ops import indexing, narrow, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir import control
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Dim, Value, symbols_in

State = list[OnnxValue]  # the loop-carried values
# One iteration: (number, state) gives (whether to continue, next state, scan outputs).
Step = Callable[[Value, State], tuple[Value, State, list[Value]]]
_UNROLLED_NODES = 256


def _condition(condition: Value) -> Value:
    return sizes.scalar(condition, "a condition")


@converts("If", narrow_types="handled")
def branch(
    condition: Value, *, then_branch: onnx.GraphProto, else_branch: onnx.GraphProto, node: Node
) -> tuple[OnnxValue, ...]:
    condition = _condition(condition)
    if (known := sizes.assumed(condition)) is not None:
        return tuple(node.run(then_branch if known else else_branch, []))
    sides = (partial(node.run, graph, []) for graph in (then_branch, else_branch))
    return tuple(subgraph_values.branch_on(condition, *sides))


class _OutputSizesVary(Exception):
    """The sizes of a loop's scan outputs are computed inside it. `args` are their dtypes."""


def _loop(step: Step, first: int, running: Value, state: State) -> tuple[State, list[Value]]:
    """Calls `emit_loop`, with dynamic sequences for any outputs that are sized inside it."""
    count = len(state)

    def collect(number: Value, both: State) -> tuple[Value, State, list[Value]]:
        running, after, outputs = step(number, both[:count])
        longer = map(dynamic_sequences.append, both[count:], outputs)
        return running, [*after, *longer], []

    try:
        return emit_loop(step, first, running, state)
    except _OutputSizesVary as outputs:
        sequences = map(dynamic_sequences.EmptySequence, outputs.args)
        both, _ = emit_loop(collect, first, running, [*state, *sequences])
    collected = map(as_dynamic, both[count:])
    return both[:count], [dynamic_sequences.concat(x, 0, stacked=True) for x in collected]


def emit_loop(step: Step, first: int, running: Value, state: State) -> tuple[State, list[Value]]:
    """Emits a loop of `step`, counting from `first`. Returns its state and stacked outputs."""
    structures, outer = list(map(structure_of, state)), sizes.defined_symbols()

    def body(tensors: list[Value]) -> control.Iteration:
        number = tensors[0]
        with sizes.subgraph_scope(), random_state.loop_scope(number):
            running, after, outputs = step(number, unflatten(tensors[1:], structures))
            if not outer.issuperset(symbols_in([emit(x).ty for x in outputs])):
                raise _OutputSizesVary(*map(dtype, outputs))
            return running, [P.add(number, 1), *flatten(after, structures)], outputs

    while True:
        try:
            tensors = [P.cast(first, "int64"), *flatten(state, structures)]
            tensors, stacked = control.loop(running, tensors, body)
            return unflatten(tensors[1:], structures), stacked
        except subgraph_values.Retrace as change:
            structures[:] = change.structures


def _scan_outputs(outputs: list[OnnxValue]) -> list[Value]:
    if not all(is_tensor(x) and not isinstance(x, narrow.Narrow) for x in outputs):
        raise Unsupported("with scan outputs that are not tensors of 8-bit integers or wider types")
    return outputs


@converts("Loop", narrow_types="handled")
def loop(
    limit: Value | None = None,
    condition: Value | None = None,
    *initial: OnnxValue,
    body: onnx.GraphProto,
    node: Node,
) -> tuple[OnnxValue, ...]:
    """The body's condition applies even if the node has no condition input, as in ONNX Runtime."""
    state, count = list(initial), len(initial)
    limit = limit if limit is None else sizes.scalar(limit, "the trip count")
    true = P.cast(True, "bool")

    def as_input(value: Value, position: int) -> Value:
        return shapes.reshape(value, [1] * len(body.input[position].type.tensor_type.shape.dim))

    def continues(number: Value, flag: Value) -> Value:
        return flag if limit is None else emit(R.logical_and(flag, P.lt(number, limit)))

    def step(number: Value, state: State) -> tuple[Value, State, list[Value]]:
        flag, *results = node.run(body, [as_input(number, 0), as_input(true, 1), *state])
        running = continues(P.add(number, 1), _condition(flag))
        return running, results[:count], _scan_outputs(results[count:])

    running = continues(P.cast(0, "int64"), true if condition is None else _condition(condition))
    trips = None if limit is None else sizes.static(limit)
    short = trips is not None and trips[0] * max(len(body.node), 8) <= _UNROLLED_NODES
    rows: list[list[Value]] = []
    while short and sizes.static(running) == [True]:
        running, state, outputs = step(P.cast(len(rows), "int64"), state)
        rows.append([shapes.unsqueeze(x, 0) for x in outputs])
    if not rows or sizes.static(running) != [False]:
        state, stacked = _loop(step, len(rows), running, state)
        rows.append(stacked)
    return *state, *map(_concat_outputs, zip(*rows, strict=True))


def _concat_outputs(parts: Sequence[Value]) -> Value:
    each = shape(parts[0])[1:]
    parts = [sizes.conform(x, (shape(x)[0], *each), "a scan output") for x in parts]
    return shapes.concat(parts, 0)


def _scan(
    function: Callable[[list[Value]], list[OnnxValue]],
    state: list[Value],
    inputs: Sequence[Value],
    steps: Dim,
) -> tuple[list[Value], list[Value]]:
    """Runs `function` on the state and on each of the first `steps` slices of the inputs."""
    first = [shape(x) for x in state]

    def step(number: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        slices = [indexing.lookup(x, number, 0) for x in inputs]
        results = _scan_outputs(function([*state, *slices]))
        after = [sizes.conform(x, dims, "a state") for x, dims in zip(results, first, strict=False)]
        return P.lt(P.add(number, 1), steps), after, results[len(state) :]

    state, stacked = _loop(step, 0, P.lt(0, steps), state)
    return state, [shapes.reshape(x, (steps, *shape(x)[1:])) for x in stacked]


def _common_length(tensors: Sequence[Value]) -> Dim:
    for x in tensors:
        sizes.require_equal(shape(x)[0], shape(tensors[0])[0], "the lengths of a scan's inputs")
    return shape(tensors[0])[0]


def _flip_reversed(tensors: Sequence[Value], directions: Sequence[int]) -> list[Value]:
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
    """Converts opset 8's Scan, in which every operand has a leading batch axis."""
    if lengths is not None:
        raise Unsupported("with sequence_lens")

    scan_row = partial(scan, body=body, num_scan_inputs=num_scan_inputs, node=node)
    scan_row = partial(scan_row, scan_input_directions=directions)

    return tuple(_scan(lambda row: list(scan_row(*row)), [], operands, _common_length(operands))[1])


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
    inputs = _flip_reversed(inputs, scan_input_directions)
    state, outputs = _scan(partial(node.run, body), state, inputs, _common_length(inputs))
    placed = _with_axes(_flip_reversed(outputs, scan_output_directions), scan_output_axes)
    return *state, *(shapes.move_axis(x, 0, axis) for x, axis in placed)
