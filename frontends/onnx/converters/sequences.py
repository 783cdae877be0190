"""Sequences and optionals. A sequence stays a list of tensors while its length is static."""

from dataclasses import replace

import onnx

from tessera_tvm.frontends.onnx import dynamic_sequences, sizes
from tessera_tvm.frontends.onnx.converters import control_flow, views
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.dynamic_sequences import DynamicSequence, EmptySequence, as_dynamic
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import simplified
from tessera_tvm.frontends.onnx.values import OnnxValue, TensorSequence, is_tensor
from tessera_tvm.frontends.ops import indexing, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import wrap_negative
from tessera_tvm.ir.builder import dtype, producer, rank, shape
from tessera_tvm.ir.evaluate import constant_value, scalar_value
from tessera_tvm.ir.types import Dim, Value

_LONGEST_LIST = 1024


def _length(sequence: OnnxValue) -> Dim:
    if isinstance(sequence, list):
        return len(sequence)
    return 0 if isinstance(sequence, EmptySequence) else as_dynamic(sequence).length


def _position(sequence: OnnxValue, position: Value, extra: int = 0) -> int | Value:
    """Checks and wraps a position, allowing `extra` more at the end. A static one is an int."""
    position, length = P.cast(sizes.scalar(position, "the position"), "int64"), _length(sequence)
    if isinstance(sequence, DynamicSequence) or (known := sizes.static(position)) is None:
        return indexing.checked(wrap_negative(position, length), length + extra, wrap=False)
    if not -length <= known[0] < length + extra:
        raise sizes.mismatch(f"position {known[0]} is outside a sequence of length {length}")
    return known[0] + length * (known[0] < 0)


@converts("SequenceEmpty")
def empty(*, dtype: int = onnx.TensorProto.FLOAT) -> EmptySequence:
    return EmptySequence(dtype_name(dtype))


@converts("SequenceConstruct")
def construct(first: Value, *rest: Value) -> list[Value]:
    return [first, *rest]


@converts("SequenceLength")
def length(sequence: TensorSequence) -> Value:
    return P.cast(_length(sequence), "int64")


@converts("SequenceAt")
def at(sequence: TensorSequence, position: Value) -> Value:
    index = _position(sequence, position)
    if isinstance(sequence, list) and isinstance(index, int):
        return sequence[index]
    return dynamic_sequences.at(as_dynamic(sequence), index)


@converts("SequenceInsert")
def insert(sequence: OnnxValue, x: Value, position: Value | None = None) -> TensorSequence:
    count = _length(sequence)
    index = count if position is None else _position(sequence, position, 1)
    if isinstance(index, int) and not isinstance(sequence, DynamicSequence):
        return [*sequence[:index], x, *sequence[index:]] if isinstance(sequence, list) else [x]
    longer = dynamic_sequences.append(sequence, x)
    if position is None:
        return longer
    steps = shapes.iota(count + 1)
    old = P.sub(steps, P.cast(P.gt(steps, index), "int64"))
    return dynamic_sequences.gather(longer, P.where(P.eq(steps, index), count, old))


@converts("SequenceErase")
def erase(sequence: TensorSequence, position: Value | None = None) -> TensorSequence:
    index = _position(sequence, P.cast(-1, "int64") if position is None else position)
    if isinstance(sequence, list) and isinstance(index, int):
        return [*sequence[:index], *sequence[index + 1 :]] or EmptySequence(dtype(sequence[0]))
    sizes.require_at_most(1, _length(sequence), "an empty sequence has nothing to erase")
    steps = shapes.iota(sizes.at_least(0, _length(sequence) - 1))
    dynamic = as_dynamic(sequence)
    return dynamic_sequences.gather(dynamic, P.add(steps, P.cast(P.ge(steps, index), "int64")))


@converts("ConcatFromSequence")
def concat(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> Value:
    if not isinstance(sequence, list):
        sizes.require_at_most(1, _length(sequence), "an empty sequence cannot be joined")
        return dynamic_sequences.concat(as_dynamic(sequence), axis, bool(new_axis))
    if new_axis:
        sequence = [views.unsqueeze(x, axes=[axis]) for x in sequence]
    return views.concat(*sequence, axis=axis)


def _filling(x: Value) -> float | None:
    """Returns the number that every element of `x` is, if that is evident."""
    if (view := producer(x, "broadcast_to", "reshape")) is not None:
        return _filling(view.args[0])
    filled = producer(x, "full")
    return scalar_value(x) if filled is None else _filling(filled.args[1])


@converts("SplitToSequence")
def split(
    x: Value, given: Value | None = None, *, axis: int = 0, keepdims: int = 1
) -> TensorSequence:
    axis = sizes.axis_index(axis, rank(x))
    size, keep = shape(x)[axis], bool(keepdims) or given is not None
    if given is None or rank(given) == 0:
        (each,) = [1] if given is None else sizes.read(given, "the length of a part")
        sizes.require_at_most(1, each, "the length of a part is zero")
        steps = shapes.iota(simplified((size + each - 1) // sizes.at_least(1, each)))
        given = P.minimum(P.sub(size, P.mul(steps, each)), each)
    given, count = P.cast(given, "int64"), shape(given)[0]
    sizes.require(P.ge(given, 0), "the length of a part is negative")
    total = reduction.reduce("sum", given, None)
    sizes.require(P.eq(total, size), "the parts do not fill the axis")
    if not isinstance(count, int) or count > _LONGEST_LIST:
        sequence = dynamic_sequences.split(x, axis, given, keep)
        if keep and (each := _filling(given)) is not None:
            return replace(
                sequence, template=shapes.replaced(sequence.template or (), axis, int(each))
            )
        return sequence
    known = constant_value(given)
    parts = shapes.split(x, axis, sizes.read(given) if known is None else known.tolist())
    parts = parts if keep else [shapes.select(part, axis, 0) for part in parts]
    return parts or EmptySequence(dtype(x))


@converts("SequenceMap")
def sequence_map(
    first: TensorSequence, *rest: OnnxValue, body: onnx.GraphProto, node: Node
) -> tuple[OnnxValue, ...]:
    sequences = [x for x in (first, *rest) if not is_tensor(x)]
    for sequence in sequences:
        sizes.require_equal(_length(sequence), _length(first), "the lengths of mapped sequences")
    if not all(isinstance(sequence, list) for sequence in sequences):
        return _mapped_in_a_loop([first, *rest], body, node)
    rows = [
        node.run(body, [x[i] if isinstance(x, list) else x for x in (first, *rest)])
        for i in range(_length(first))
    ]
    return tuple(map(list, zip(*rows, strict=True)))


def _mapped_in_a_loop(
    inputs: list[OnnxValue], body: onnx.GraphProto, node: Node
) -> tuple[OnnxValue, ...]:
    count = _length(inputs[0])

    def step(number: Value, made: list[OnnxValue]) -> tuple[Value, list[OnnxValue], list[Value]]:
        arguments = [
            x if is_tensor(x) else dynamic_sequences.at(as_dynamic(x), number) for x in inputs
        ]
        return P.lt(P.add(number, 1), count), list(map(insert, made, node.run(body, arguments))), []

    nothing: list[OnnxValue] = [empty(dtype=x.type.tensor_type.elem_type) for x in body.output]
    return tuple(control_flow.emit_loop(step, 0, P.lt(0, count), nothing)[0])


@converts("Optional", narrow_types="handled")
def optional(x: OnnxValue = None, *, type: onnx.TypeProto | None = None) -> OnnxValue:
    return x


@converts("OptionalHasElement", narrow_types="handled")
def has_element(x: OnnxValue = None) -> Value:
    return P.cast(x is not None, "bool")


@converts("OptionalGetElement", narrow_types="handled")
def get_element(x: OnnxValue) -> OnnxValue:
    if x is None:
        raise sizes.mismatch("an empty optional has no element to get")
    return x
