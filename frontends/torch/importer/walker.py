"""Converts an FX graph node by node."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch.fx import GraphModule, Node, map_arg

from tessera_tvm.base.errors import Location, ModelImportError, TesseraError
from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.frontends.table import Missing, Unsupported
from tessera_tvm.frontends.torch import complex as complex_
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.frontends.torch.decompose import expansion
from tessera_tvm.frontends.torch.fx.functionalize import pure_twin
from tessera_tvm.frontends.torch.importer.control_flow import CONTROL
from tessera_tvm.frontends.torch.importer.guards import Guards
from tessera_tvm.frontends.torch.importer.result_check import NUMBERS, REPORT_HINT, conform
from tessera_tvm.frontends.torch.internals import OpOverload, pytree, sympy_expr
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.frontends.torch.table import Call, arguments, aten, converter_of
from tessera_tvm.frontends.torch.tensors import dtype_name, require_plain, to_numpy
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Value, is_empty
from tessera_tvm.ir.weights import Weight

_FAILED = object()  # the value of a node that could not be converted, or that depends on one
_MAX_EXPANSIONS = 12  # nested ones; PyTorch defines some operators in terms of each other

# Regions that only set a mode: the position of the body among their arguments.
_REGIONS = {
    torch.ops.higher_order.wrap_with_set_grad_enabled: 1,
    torch.ops.higher_order.wrap_with_autocast: 4,
}


def constant(tensor: torch.Tensor, name: str = "constant") -> Any:
    if tensor.is_complex():
        return Complex(constant(tensor.real, f"{name}.real"), constant(tensor.imag, f"{name}.imag"))
    if not tensor.ndim or tensor.is_inference():
        return builder.constant(to_numpy(tensor), name)
    array, version = to_numpy(tensor), tensor._version

    def unchanged() -> np.ndarray:
        """The array is not a copy, and small weights are folded sooner than large ones."""
        if tensor._version != version:
            hint = "import the model again after changing its weights"
            raise ModelImportError(f"{name} has changed since the model was imported", hints=hint)
        return array

    return builder.current().weight(Weight(array.shape, array.dtype.name, unchanged), name)


def _name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target).removesuffix(".default")
    return str(getattr(target, "__name__", target))


def _example(node: Node) -> Any:
    return node.meta.get("val")


class _NoConverter(Unsupported):
    """An operator has neither a converter nor a decomposition."""


class Walker:
    def __init__(self, sizes: Sizes, guards: Guards, new_key: Callable[[], Value]) -> None:
        self.sizes, self.guards, self._new_key = sizes, guards, new_key
        self.missing = Missing()
        self._expanding = 0
        self._layout_symbols: set[Any] = set()
        self._steps: tuple[Value, ...] = ()  # the counters of the loops around the current node

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        """Convert a graph, and return its results. Failures are collected in `missing`."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                values[node] = constant(held) if isinstance(held, torch.Tensor) else held
            elif node.op == "call_function":
                convert = self._convert if self._expanding else self._convert_located
                values[node] = convert(node, {x: values[x] for x in node.all_input_nodes})
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    @contextmanager
    def scope(self, *step: Value) -> Iterator[None]:
        """A branch, or one `step` of a loop: what is defined or checked inside stays there."""
        outer, self._steps = self._steps, self._steps + step
        try:
            with self.sizes.scope(), self.guards.scope():
                yield
        finally:
            self._steps = outer

    def _random_key(self) -> Value:
        return reduce(random.derive, self._steps, self._new_key())

    def _convert_located(self, node: Node, inputs: dict[Node, Any]) -> Any:
        where, name = locations.of_node(node), _name(node.target)
        try:
            with builder.current().at(to_span(where)):
                return self._convert(node, inputs)
        except Unsupported as refusal:
            self.missing.add(name, where, str(refusal))
        except TesseraError as error:
            error.place(where)
            raise
        except Exception as error:
            if not self.missing:
                raise _fault(name, where, error) from error
        return self._stand_in(_example(node))

    def _stand_in(self, example: Any) -> Any:
        """Something of the right type, so that the walk can go on to find what else is missing."""
        if isinstance(example, tuple | list):
            return [self._stand_in(part) for part in example]
        if complex_.is_complex(example):
            part = self._stand_in(complex_.part_like(example))
            return part if part is _FAILED else Complex(part, part)
        if isinstance(example, torch.Tensor):
            try:
                return shapes.full(self.sizes.shape(example), 0, dtype_name(example.dtype))
            except Unsupported:
                pass
        return _FAILED

    def _convert(self, node: Node, inputs: dict[Node, Any]) -> Any:
        target, example = pure_twin(node) or node.target, _example(node)
        args: Any = map_arg(node.args, inputs.__getitem__)
        if target in _REGIONS:
            body, *operands = args[_REGIONS[target] :]
            return self.run(body, operands)
        if self.missing and any(x is _FAILED for x in inputs.values()):
            return self._stand_in(example)
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, NUMBERS) and not converter_of(target):
            return self._number(target, example)
        if target is aten._assert_scalar.default:
            claim = sympy_expr(map_arg(node.args[0], _example))
            return None if args[0] is None else self.sizes.assume(claim)
        if target in CONTROL:
            return conform(CONTROL[target](self, *args), example, self.sizes)
        if _name(target).startswith("auto_functionalized"):
            raise Unsupported(f"for {_name(args[0])}, which writes to its arguments")
        if not isinstance(target, OpOverload):
            raise _NoConverter
        value = conform(self._operator(target, node, inputs), example, self.sizes)
        if not self._expanding:
            _require_used_results(node, value)
        return value

    def _number(self, target: Any, example: Any) -> Any:
        """A number's value, or None if it only says where a view lies in PyTorch's memory."""
        unknown = self.sizes.unknown(sympy_expr(example))
        if target in (aten.sym_storage_offset.default, aten.sym_stride.int):
            self._layout_symbols.update(unknown)
        if self._layout_symbols.intersection(unknown):
            return None
        if isinstance(example, torch.SymInt):
            return self.sizes.dim(example)
        return (
            example if isinstance(example, int | float) else self.sizes.tensor(sympy_expr(example))
        )

    def _operator(self, op: OpOverload, node: Node, inputs: dict[Node, Any]) -> Any:
        example = _example(node)
        results = [x for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
        for tensor in results:
            require_plain(complex_.part_like(tensor) if tensor.is_complex() else tensor)
        is_void = results and all(is_empty(x.shape) for x in results)
        is_awaited = op.namespace == "_c10d_functional"  # by other ranks, whatever this one gets
        if is_void and not is_awaited and (empty := self._stand_in(example)) is not _FAILED:
            return empty
        if complex_.involves_complex(node) and results and op not in complex_.TAKES_COMPLEX:
            return self._on_parts(op, node, list(inputs.values()))
        if any(x is None and isinstance(_example(n), NUMBERS) for n, x in inputs.items()):
            raise Unsupported("with a stride or an offset that depends on data")
        refusal: Unsupported = _NoConverter()
        if converter := converter_of(op):
            call = Call(map_arg(node.args, _example), example, self.sizes, self._random_key)
            given = arguments(op, *map_arg((node.args, node.kwargs), inputs.__getitem__))
            try:
                return converter(op, given, call)
            except Unsupported as error:
                refusal = error
        return self._expand(expansion(op, node), list(inputs.values()), refusal)

    def _on_parts(self, op: OpOverload, node: Node, inputs: list[Any]) -> Any:
        refusal, example = Unsupported("for complex numbers"), _example(node)
        if (module := complex_.expansion_on_parts(op, node)) is None:
            return self._expand(expansion(op, node), inputs, refusal)
        parts = self._expand(module, complex_.flat_parts(inputs), refusal)
        parts = [
            cast(
                part, dtype_name(example.dtype.to_real() if example.is_complex() else example.dtype)
            )
            for part in parts
        ]
        if not any(self.sizes.unknown(sympy_expr(size)) for size in example.shape):
            parts = [shapes.broadcast_to(part, self.sizes.shape(example)) for part in parts]
        return Complex(*parts) if example.is_complex() else parts[0]

    def _expand(self, module: GraphModule | None, inputs: list[Any], refusal: Exception) -> Any:
        if module is None or self._expanding == _MAX_EXPANSIONS:
            raise refusal
        try:
            return self.expand(module, inputs)
        except _NoConverter as inner:
            raise refusal from inner

    def expand(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        """As `run`, for what one operator stands for: it has that one's place, and fails whole."""
        self.guards.check_new()
        self._expanding += 1
        try:
            return self.run(module, inputs)
        finally:
            self._expanding -= 1


def _require_used_results(node: Node, value: Any) -> None:
    """A converter may leave out, as None, a result that the model does not use."""
    example = _example(node)
    if value is None and isinstance(example, torch.Tensor):
        raise TypeError("its converter returned nothing")
    for user in node.users:
        if user.target is operator.getitem and user.users:
            position: Any = user.args[1]
            if value[position] is None and example[position] is not None:
                raise Unsupported(f"when its result {position} is used")


def _fault(name: str, where: Location, error: Exception) -> ModelImportError:
    reason = str(error).strip().partition("\n")[0]
    message = f"{name} could not be converted: {type(error).__name__}: {reason}"
    return ModelImportError(message, where=where, hints=[REPORT_HINT])
