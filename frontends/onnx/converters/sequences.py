"""Sequences and optionals. A sequence stays a list of tensors while its length is static."""

from __future__ import annotations

from typing import Any

import onnx

from tessera_tvm.frontends.onnx import dynamic_sequences, schemas, sizes
from tessera_tvm.frontends.onnx.converters import control_flow, views
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.dynamic_sequences import Empty, Ragged
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import simplified
from tessera_tvm.frontends.ops import indexing, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.types import Dim, Value

_LONGEST_LIST = 1024


def _length(sequence: Any) -> Dim:
    if isinstance(sequence, Ragged):
        return sequence.length
    return 0 if isinstance(sequence, Empty) else len(sequence)


def _position(sequence: Any, position: Value, extra: int = 0) -> Any:
    """An int for a static position in a list, and otherwise a checked tensor."""
    position, length = P.cast(sizes.scalar(position, "the position"), "int64"), _length(sequence)
    if isinstance(sequence, Ragged) or (known := sizes.static(position)) is None:
        position = P.where(P.lt(position, 0), P.add(position, length), position)
        return indexing.checked(position, length + extra, wrap=False)
    if not -length <= known[0] < length + extra:
        raise sizes.mismatch(f"position {known[0]} is outside a sequence of length {length}")
    return known[0] + length * (known[0] < 0)


@converts("SequenceEmpty")
def empty(*, dtype: int = onnx.TensorProto.FLOAT) -> Empty:
    return Empty(dtype_name(dtype))


@converts("SequenceConstruct")
def construct(first: Value, *rest: Value) -> list[Value]:
    return [first, *rest]


@converts("SequenceLength")
def length(sequence: Any) -> Value:
    return P.cast(_length(sequence), "int64")


@converts("SequenceAt")
def at(sequence: Any, position: Value) -> Value:
    place = _position(sequence, position)
    return (
        sequence[place]
        if isinstance(place, int)
        else dynamic_sequences.at(dynamic_sequences.of(sequence), place)
    )


@converts("SequenceInsert")
def insert(sequence: Any, x: Value, position: Value | None = None) -> Any:
    count = _length(sequence)
    place = count if position is None else _position(sequence, position, 1)
    if isinstance(place, int) and not isinstance(sequence, Ragged):
        return [*sequence[:place], x, *sequence[place:]] if count else [x]
    longer = dynamic_sequences.appended(dynamic_sequences.of(sequence), dynamic_sequences.of([x]))
    if position is None:
        return longer
    steps = shapes.iota(count + 1)
    old = P.sub(steps, P.cast(P.gt(steps, place), "int64"))
    return dynamic_sequences.picked(longer, P.where(P.eq(steps, place), count, old))


@converts("SequenceErase")
def erase(sequence: Any, position: Value | None = None) -> Any:
    place = _position(sequence, P.cast(-1, "int64") if position is None else position)
    if isinstance(place, int):
        return [*sequence[:place], *sequence[place + 1 :]] or Empty(dtype(sequence[0]))
    sizes.require_at_most(1, _length(sequence), "an empty sequence has nothing to erase")
    steps = shapes.iota(sizes.at_least(0, _length(sequence) - 1))
    return dynamic_sequences.picked(
        dynamic_sequences.of(sequence), P.add(steps, P.cast(P.ge(steps, place), "int64"))
    )


@converts("ConcatFromSequence")
def concat(sequence: Any, *, axis: int, new_axis: int = 0) -> Value:
    if not isinstance(sequence, list):
        sizes.require_at_most(1, _length(sequence), "an empty sequence cannot be joined")
        return dynamic_sequences.joined(dynamic_sequences.of(sequence), axis, bool(new_axis))
    if new_axis:
        sequence = [views.unsqueeze(x, axes=[axis]) for x in sequence]
    return views.concat(*sequence, axis=axis)


@converts("SplitToSequence")
def split(x: Value, given: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    axis = sizes.axis_index(axis, rank(x))
    size, keep = shape(x)[axis], bool(keepdims) or given is not None
    if given is None or rank(given) == 0:
        (each,) = [1] if given is None else sizes.read(given, "the length of a part")
        sizes.require_at_most(1, each, "the length of a part is zero")
        steps = shapes.iota(simplified((size + each - 1) // sizes.at_least(1, each)))
        given = P.minimum(P.sub(size, P.mul(steps, each)), each)
    given, count = P.cast(given, "int64"), shape(given)[0]
    sizes.require(P.ge(given, 0), "the length of a part is negative")
    sizes.require(
        P.eq(reduction.reduce("sum", given, None), size), "the parts do not fill the axis"
    )
    if not isinstance(count, int) or count > _LONGEST_LIST:
        return dynamic_sequences.split(x, axis, given, None, keep)
    known = constant_value(given)
    parts = shapes.split(x, axis, sizes.read(given) if known is None else known.tolist())
    return [part if keep else shapes.select(part, axis, 0) for part in parts] or Empty(dtype(x))


@converts("SequenceMap")
def sequence_map(first: Any, *rest: Any, body: onnx.GraphProto, node: Node) -> tuple[Any, ...]:
    sequences = [x for x in (first, *rest) if not schemas.is_tensor(x)]
    for sequence in sequences:
        sizes.require_equal(_length(sequence), _length(first), "the lengths of mapped sequences")
    if not all(isinstance(sequence, list) for sequence in sequences):
        return _mapped_in_a_loop([first, *rest], body, node)
    rows = [
        node.run(body, [x[i] if isinstance(x, list) else x for x in (first, *rest)])
        for i in range(len(first))
    ]
    return tuple(map(list, zip(*rows, strict=True)))


def _mapped_in_a_loop(inputs: list[Any], body: onnx.GraphProto, node: Node) -> tuple[Any, ...]:
    count = _length(inputs[0])

    def step(number: Value, made: list[Any]) -> tuple[Value, list[Any], list[Value]]:
        arguments = [
            x if schemas.is_tensor(x) else dynamic_sequences.at(dynamic_sequences.of(x), number)
            for x in inputs
        ]
        return P.lt(P.add(number, 1), count), list(map(insert, made, node.run(body, arguments))), []

    nothing = [empty(dtype=output.type.tensor_type.elem_type) for output in body.output]
    return tuple(control_flow.iterate(step, 0, P.lt(0, count), nothing)[0])


@converts("Optional", narrow_types="handled")
def optional(x: Any = None, *, type: Any = None) -> Any:
    return x


@converts("OptionalHasElement", narrow_types="handled")
def has_element(x: Any = None) -> Value:
    return P.cast(x is not None, "bool")


@converts("OptionalGetElement", narrow_types="handled")
def get_element(x: Any) -> Any:
    if x is None:
        raise sizes.mismatch("an empty optional has no element to get")
    return x
