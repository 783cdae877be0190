"""Converts PyTorch's higher-order operators: cond, while_loop, scan and map."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch.fx import GraphModule

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.frontends.torch.fx.programs import example_of
from tessera_tvm.frontends.torch.importer.result_check import Converted, check_result
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.ir import control
from tessera_tvm.ir.builder import shape
from tessera_tvm.ir.types import Value

Operands = Sequence[Converted]


class BodyConverter(Protocol):
    """The part of `walker.Walker` that converts a branch or a loop body."""

    sizes: Sizes

    def scope(self, *step: Value) -> AbstractContextManager[None]: ...
    def run(self, module: GraphModule, inputs: Operands) -> Converted: ...


def _as_tensor(value: Converted) -> Value:
    """Converts a number to a tensor, since only tensors enter or leave a branch or a loop."""
    if value is None or isinstance(value, Complex):
        raise Unsupported("with a result that is None or complex")
    kinds: dict[type, str] = {bool: "bool", float: "float64"}
    return value if P.is_tensor(value) else P.cast(value, kinds.get(type(value), "int64"))


def _run(
    walker: BodyConverter, graph: GraphModule, own: Sequence[Value], outer: Operands
) -> list[Value]:
    """Converts a body and returns its flat results. Only its `own` inputs differ between runs."""
    examples = map(example_of, graph.graph.find_nodes(op="placeholder"))
    inputs = [check_result(*pair, walker.sizes) for pair in zip(own, examples, strict=False)]
    return [_as_tensor(x) for x in pytree.tree_leaves(walker.run(graph, [*inputs, *outer]))]


def cond(
    walker: BodyConverter,
    predicate: Converted,
    if_true: GraphModule,
    if_false: GraphModule,
    operands: Operands,
) -> list[Value]:
    def branch(graph: GraphModule) -> list[Value]:
        with walker.scope():
            return _run(walker, graph, (), operands)

    chosen = shapes.reshape(P.cast(predicate, "bool"), ())
    return control.cond(chosen, lambda: branch(if_true), lambda: branch(if_false))


def while_loop(
    walker: BodyConverter, test: GraphModule, body: GraphModule, carried: Operands, extra: Operands
) -> list[Value]:
    def running(step: Value, state: Sequence[Value]) -> Value:
        with walker.scope(step):
            return shapes.reshape(P.cast(_run(walker, test, state, extra)[0], "bool"), ())

    def iterate(state: Sequence[Value]) -> control.Iteration:
        step, *values = state
        with walker.scope(step):
            values = _run(walker, body, values, extra)
        step = P.add(step, 1)
        return running(step, values), [step, *values], []

    zero, first = P.cast(0, "int64"), [_as_tensor(x) for x in carried]
    return list(control.loop(running(zero, first), [zero, *first], iterate)[0][1:])


def scan(
    walker: BodyConverter,
    body: GraphModule,
    first: Operands,
    sequences: Sequence[Value],
    extra: Operands,
) -> list[Value]:
    length = shape(sequences[0])[0]

    def iterate(state: Sequence[Value]) -> control.Iteration:
        step, *carried = state
        with walker.scope(step):
            slices = [indexing.lookup(x, step, 0) for x in sequences]
            results = _run(walker, body, [*carried, *slices], extra)
        step = P.add(step, 1)
        return P.lt(step, length), [step, *results[: len(first)]], results[len(first) :]

    zero = P.cast(0, "int64")
    state, stacked = control.loop(P.lt(zero, length), [zero, *map(_as_tensor, first)], iterate)
    return [*state[1:], *stacked]


def map_(
    walker: BodyConverter, body: GraphModule, sequences: Sequence[Value], extra: Operands
) -> list[Value]:
    return scan(walker, body, [], sequences, extra)


_OPERATORS = torch.ops.higher_order
CONTROL: dict[object, Callable[..., list[Value]]] = {
    _OPERATORS.cond: cond,
    _OPERATORS.while_loop: while_loop,
    _OPERATORS.scan: scan,
    _OPERATORS.map_impl: map_,
}
