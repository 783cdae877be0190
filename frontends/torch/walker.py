"""Converts an FX graph node by node, and holds each result to what PyTorch says it is."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import GraphModule, Node, map_arg
from torch.utils import _pytree as pytree

from tessera_tvm.errors import Location, ModelImportError, TesseraError
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import is_tensor
from tessera_tvm.frontends.table import Missing, Unsupported
from tessera_tvm.frontends.torch import locations
from tessera_tvm.frontends.torch.decompose import expansion
from tessera_tvm.frontends.torch.guards import Guards
from tessera_tvm.frontends.torch.mutation import pure_twin
from tessera_tvm.frontends.torch.sizes import Sizes, expression
from tessera_tvm.frontends.torch.table import CONVERTERS, Call, arguments, aten
from tessera_tvm.frontends.torch.tensors import dtype_name, require_plain, to_numpy
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Value

_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)
_FAILED = object()  # the value of a node that could not be converted, or that depends on one
_MAX_EXPANSIONS = 12  # nested ones; PyTorch defines some operators in terms of each other

# Regions that only set a mode: the position of the body among their arguments.
_REGIONS = {
    torch.ops.higher_order.wrap_with_set_grad_enabled: 1,
    torch.ops.higher_order.wrap_with_autocast: 4,
}


def _name(target: Any) -> str:
    if isinstance(target, OpOverload):
        return str(target).removesuffix(".default")
    return str(getattr(target, "__name__", target))


def _example(node: Node) -> Any:
    return node.meta.get("val")


class _NoConverter(Unsupported):
    """An operator has neither a converter nor a decomposition."""


class Walker:
    def __init__(self, sizes: Sizes, guards: Guards, random_key: Callable[[], Value]) -> None:
        self.sizes, self.guards, self.random_key = sizes, guards, random_key
        self.missing = Missing()
        self._expanding: list[Any] = []

    def run(self, module: GraphModule, inputs: Sequence[Any]) -> Any:
        """Convert a graph, and return its results. Failures are collected in `missing`."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = operator.attrgetter(node.target)(module)
                is_array = isinstance(held, torch.Tensor)
                values[node] = builder.constant(to_numpy(held)) if is_array else held
            elif node.op == "call_function":
                args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
                convert = self._convert if self._expanding else self._convert_located
                values[node] = convert(node, args, kwargs)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _convert_located(self, node: Node, args: Any, kwargs: Any) -> Any:
        where, name = locations.of_node(node), _name(node.target)
        try:
            with builder.current().at(to_span(where)):
                return self._convert(node, args, kwargs)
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
        if isinstance(example, torch.Tensor):
            try:
                return shapes.full(self.sizes.shape(example), 0, dtype_name(example.dtype))
            except Unsupported:
                pass
        return _FAILED

    def _convert(self, node: Node, args: Any, kwargs: Any) -> Any:
        target, example = pure_twin(node) or node.target, _example(node)
        if target in _REGIONS:
            body, *operands = args[_REGIONS[target] :]
            return self.run(body, operands)
        if self.missing and any(x is _FAILED for x in pytree.tree_leaves((args, kwargs))):
            return self._stand_in(example)
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, _NUMBERS) and target not in CONVERTERS:
            return self._number(example)
        if target is aten._assert_scalar.default:
            return self.sizes.assume(expression(map_arg(node.args[0], _example)))
        if not isinstance(target, OpOverload):
            raise _NoConverter
        return self._conform(self._operator(target, node, args, kwargs), example)

    def _number(self, example: Any) -> Any:
        if isinstance(example, torch.SymInt):
            return self.sizes.dim(example)
        return (
            example if isinstance(example, int | float) else self.sizes.tensor(expression(example))
        )

    def _operator(self, op: OpOverload, node: Node, args: Any, kwargs: Any) -> Any:
        example = _example(node)
        results = [x for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
        for tensor in results:
            require_plain(tensor)
        is_empty = results and all(shapes.is_empty(x.shape) for x in results)
        if is_empty and (empty := self._stand_in(example)) is not _FAILED:
            return empty
        if op not in CONVERTERS:
            return self._expand(op, node, args, kwargs, _NoConverter())
        call = Call(map_arg(node.args, _example), example, self.sizes, self.random_key)
        try:
            return CONVERTERS[op](op, arguments(op, args, kwargs), call)
        except Unsupported as refusal:
            return self._expand(op, node, args, kwargs, refusal)

    def _expand(
        self, op: OpOverload, node: Node, args: Any, kwargs: Any, refusal: Exception
    ) -> Any:
        module = expansion(op, node) if len(self._expanding) < _MAX_EXPANSIONS else None
        if module is None:
            raise refusal
        self.guards.check_new()
        flat = (pytree.tree_leaves(part) for part in ((node.args, node.kwargs), (args, kwargs)))
        values = {x: value for x, value in zip(*flat, strict=True) if isinstance(x, Node)}
        self._expanding.append(op)
        try:
            return self.run(module, [values[x] for x in node.all_input_nodes])
        except _NoConverter as inner:
            raise refusal from inner
        finally:
            self._expanding.pop()

    def _conform(self, value: Any, example: Any) -> Any:
        """A converter's result, checked against PyTorch's and with its sizes spelled the same."""
        if value is None or example is None:
            return None
        if isinstance(example, tuple | list):
            if not isinstance(value, tuple | list):  # one Relax call with several results
                value = [builder.emit(builder.emit(value)[i]) for i in range(len(example))]
            return [self._conform(*pair) for pair in zip(value, example, strict=True)]
        if not isinstance(example, torch.Tensor):
            return value
        value = builder.emit(value)
        if not is_tensor(value):
            raise TypeError(f"its converter gave {value!r}, which is not a tensor")
        got, dtype = builder.shape(value), builder.dtype(value)
        pairs = list(zip(got, example.shape, strict=False))
        differ = any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
        if differ or len(got) != example.ndim or dtype != dtype_name(example.dtype):
            raise ModelImportError(
                f"a converter gave {dtype}{list(got)} where PyTorch has "
                f"{dtype_name(example.dtype)}{list(example.shape)}",
                code="E_SHAPE_MISMATCH",
                hints=[_REPORT_HINT],
            )
        if all(isinstance(size, int) for pair in pairs for size in pair):
            return value
        return shapes.reshape(value, [self.sizes.settle(*pair) for pair in pairs])


_REPORT_HINT = "if the converter is not your own this is a fault in Tessera: please report it"


def _fault(name: str, where: Location, error: Exception) -> ModelImportError:
    reason = str(error).strip().partition("\n")[0]
    message = f"{name} could not be converted: {type(error).__name__}: {reason}"
    return ModelImportError(message, where=where, hints=[_REPORT_HINT])
