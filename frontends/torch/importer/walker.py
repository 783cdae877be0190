"""Converts an FX graph to Relax, node by node."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import numpy as np
import sympy
import torch
from torch.fx import GraphModule, Node, map_arg

from tessera_tvm.base.errors import Location, ModelImportError, TesseraError
from tessera_tvm.frontends.ops import random, shapes
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.frontends.table import Missing, Unsupported
from tessera_tvm.frontends.torch import complex as complex_
from tessera_tvm.frontends.torch import eager_failures, flex_attention
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.frontends.torch.decompose import decomposed, involves_complex
from tessera_tvm.frontends.torch.fx.functionalize import out_of_place
from tessera_tvm.frontends.torch.fx.programs import attribute_of, example_of, map_nodes, outputs_of
from tessera_tvm.frontends.torch.importer.control_flow import CONTROL
from tessera_tvm.frontends.torch.importer.decomposition_cache import DecompositionCache
from tessera_tvm.frontends.torch.importer.guards import Guards
from tessera_tvm.frontends.torch.importer.result_check import REPORT_HINT, Converted, check_result
from tessera_tvm.frontends.torch.internals import OpOverload, pytree, sympy_expr, version_of
from tessera_tvm.frontends.torch.operators import arguments, aten
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.frontends.torch.table import Call, converter_of
from tessera_tvm.frontends.torch.tensors import NUMBER_TYPES, dtype_name, require_plain, to_numpy
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.frontends.user_converters import blame_converter
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Value, is_empty
from tessera_tvm.ir.weights import Weight

_NUMBERS = (*NUMBER_TYPES, int, float)
_FAILED = object()  # the value of a node that could not be converted, or that depends on one
_MAX_EXPANSIONS = 12  # nested; PyTorch decomposes some operators into each other

# These operators only run a body in some mode. The value is the body's position as an argument.
_MODE_WRAPPERS = {
    torch.ops.higher_order.wrap_with_set_grad_enabled: 1,
    torch.ops.higher_order.wrap_with_autocast: 4,
}


def constant(tensor: torch.Tensor, name: str = "constant") -> Value | Complex:
    if tensor.is_complex():
        return Complex(constant(tensor.real, f"{name}.real"), constant(tensor.imag, f"{name}.imag"))
    if not tensor.ndim or tensor.is_inference():
        return builder.constant(to_numpy(tensor), name)
    array, version = to_numpy(tensor), version_of(tensor)

    def unchanged() -> np.ndarray:
        """Returns the array, unless the tensor that it aliases was modified after the import."""
        if version_of(tensor) != version:
            hint = "import the model again after changing its weights"
            raise ModelImportError(f"{name} has changed since the model was imported", hints=hint)
        return array

    return builder.current().weight(Weight(array.shape, array.dtype.name, unchanged), name)


def _name(target: object) -> str:
    if isinstance(target, OpOverload):
        return str(target).removesuffix(".default")
    return str(getattr(target, "__name__", target))


class _NoConverter(Unsupported):
    """An operator has neither a converter nor a decomposition."""


class Walker:
    def __init__(self, sizes: Sizes, guards: Guards, new_key: Callable[[], Value]) -> None:
        self.sizes, self.guards, self._new_key = sizes, guards, new_key
        self.missing = Missing()
        self._decompositions = DecompositionCache()
        self._expanding = 0
        self._layout_symbols: set[sympy.Symbol] = set()
        self._steps: tuple[Value, ...] = ()  # the counters of the loops around the current node

    def run(self, module: GraphModule, inputs: Sequence[Converted]) -> Any:
        """Converts a graph and returns its results.

        Unsupported operators are collected in `missing`.
        """
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in module.graph.nodes:
            if node.op == "get_attr":
                held = attribute_of(module, node)
                values[node] = constant(held) if isinstance(held, torch.Tensor) else held
            elif node.op == "call_function":
                convert = self._convert if self._expanding else self._convert_located
                values[node] = convert(node, {x: values[x] for x in node.all_input_nodes})
        return map_nodes(outputs_of(module), values)

    @contextmanager
    def scope(self, *step: Value) -> Iterator[None]:
        """Marks a branch, or one `step` of a loop.

        What is defined or checked inside stays there.
        """
        outer, self._steps = self._steps, self._steps + step
        try:
            with self.sizes.scope(), self.guards.scope():
                yield
        finally:
            self._steps = outer

    def _random_key(self) -> Value:
        return reduce(random.derive, self._steps, self._new_key())

    def _convert_located(self, node: Node, inputs: dict[Node, Converted]) -> Converted:
        """Converts a node under its source line, and attributes any failure to that line."""
        where, name = locations.of_node(node), _name(node.target)
        if eager_failures.has_unchecked_dtypes(node):
            eager_failures.check_dtypes(node, where)
        try:
            with builder.current().at(to_span(where)):
                return self._convert(node, inputs)
        except Unsupported as refusal:
            self.missing.add(name, where, str(refusal))
        except TesseraError as error:
            error.place(where)
            _attribute(error, node, where)
            raise
        except Exception as error:
            if not self.missing:  # otherwise a placeholder may be the cause, and the import fails
                failure = _converter_error(name, where, error)
                failure.__cause__ = error
                _attribute(failure, node, where)
                raise failure from error
        return self._placeholder(example_of(node))

    def _placeholder(self, example: object) -> Any:
        """Returns zeros of the right type, so that the walk can go on to find what else fails."""
        if isinstance(example, tuple | list):
            return [self._placeholder(part) for part in example]
        if complex_.is_complex(example):
            part = self._placeholder(complex_.part_like(example))
            return part if part is _FAILED else Complex(part, part)
        if isinstance(example, torch.Tensor):
            try:
                return shapes.full(self.sizes.shape(example), 0, dtype_name(example.dtype))
            except Unsupported:
                pass
        return _FAILED

    def _convert(self, node: Node, inputs: dict[Node, Converted]) -> Converted:
        target, example = out_of_place(node) or node.target, example_of(node)
        args = map_nodes(node.args, inputs)
        if target in _MODE_WRAPPERS:
            body, *operands = args[_MODE_WRAPPERS[target] :]
            return self.run(body, operands)
        if self.missing and any(x is _FAILED for x in inputs.values()):
            return self._placeholder(example)
        if target is operator.getitem:
            return args[0][args[1]]
        if isinstance(example, _NUMBERS) and not converter_of(target):
            return self._number(target, example)
        if target is aten._assert_scalar.default:
            if args[0] is not None:
                self.sizes.assume(sympy_expr(example_of(node.args[0])))
            return None
        if target in CONTROL:
            return check_result(CONTROL[target](self, *args), example, self.sizes)
        if target is torch.ops.higher_order.flex_attention:
            refusal = Unsupported("with this score_mod or mask_mod")
            results = self._expand(*flex_attention.expansion(node, inputs), refusal)
            return check_result(results, example, self.sizes)
        if _name(target).startswith("auto_functionalized"):
            raise Unsupported(f"for {_name(args[0])}, which writes to its arguments")
        if not isinstance(target, OpOverload):
            raise _NoConverter
        value = check_result(self._operator(target, node, inputs), example, self.sizes)
        if not self._expanding:
            _require_used_results(node, value)
        return value

    def _number(self, target: object, example: object) -> Converted:
        """Converts a number, or returns None if it only says where a view lies in memory."""
        unknown = self.sizes.unknown(sympy_expr(example))
        if target in (aten.sym_storage_offset.default, aten.sym_stride.int):
            self._layout_symbols.update(unknown)
        if self._layout_symbols.intersection(unknown):
            return None
        if isinstance(example, torch.SymInt):
            return self.sizes.dim(example)
        is_known = isinstance(example, int | float)
        return example if is_known else self.sizes.tensor(sympy_expr(example))

    def _operator(self, op: OpOverload, node: Node, inputs: dict[Node, Converted]) -> object:
        """Converts a call with its converter, or else through a decomposition."""
        example = example_of(node)
        results = [x for x in pytree.tree_leaves(example) if isinstance(x, torch.Tensor)]
        for tensor in results:
            require_plain(complex_.part_like(tensor) if tensor.is_complex() else tensor)
        is_all_empty = results and all(is_empty(x.shape) for x in results)
        is_awaited = op.namespace == "_c10d_functional"  # other ranks wait for a collective
        if is_all_empty and not is_awaited and (empty := self._placeholder(example)) is not _FAILED:
            return empty
        if involves_complex(node) and results and op not in complex_.TAKES_COMPLEX:
            return self._on_parts(op, node, list(inputs.values()))
        if any(x is None and isinstance(example_of(n), _NUMBERS) for n, x in inputs.items()):
            raise Unsupported("with a stride or an offset that depends on data")
        refusal: Unsupported = _NoConverter()
        if converter := converter_of(op):
            call = Call(map_arg(node.args, example_of), example, self.sizes, self._random_key)
            given = arguments(op, *map_nodes((node.args, node.kwargs), inputs))
            try:
                return converter(op, given, call)
            except Unsupported as error:
                refusal = error
        return self._expand(
            self._decompositions.get(decomposed, op, node), list(inputs.values()), refusal
        )

    def _on_parts(self, op: OpOverload, node: Node, inputs: list[Converted]) -> Converted:
        refusal, example = Unsupported("for complex numbers"), example_of(node)
        if (module := self._decompositions.get(complex_.decomposed_on_parts, op, node)) is None:
            return self._expand(self._decompositions.get(decomposed, op, node), inputs, refusal)
        parts = self._expand(module, complex_.flat_parts(inputs), refusal)
        dtype = dtype_name(example.dtype.to_real() if example.is_complex() else example.dtype)
        parts = [cast(part, dtype) for part in parts]
        if not any(self.sizes.unknown(sympy_expr(size)) for size in example.shape):
            parts = [shapes.broadcast_to(part, self.sizes.shape(example)) for part in parts]
        return Complex(*parts) if example.is_complex() else parts[0]

    def _expand(
        self, module: GraphModule | None, inputs: Sequence[Converted], refusal: Exception
    ) -> Any:
        if module is None or self._expanding == _MAX_EXPANSIONS:
            raise refusal
        try:
            return self.expand(module, inputs)
        except _NoConverter as inner:
            raise refusal from inner

    def expand(self, module: GraphModule, inputs: Sequence[Converted]) -> Any:
        """Converts an operator's decomposition, which keeps its line and fails as a whole."""
        self.guards.check_new()
        self._expanding += 1
        try:
            return self.run(module, inputs)
        finally:
            self._expanding -= 1


def _require_used_results(node: Node, value: Any) -> None:
    """Refuses a None from a converter, unless it stands for a result that the model never uses."""
    example = example_of(node)
    if value is None and isinstance(example, torch.Tensor):
        raise TypeError("its converter returned nothing")
    for user in node.users:
        if user.target is operator.getitem and user.users:
            position: Any = user.args[1]
            if value[position] is None and example[position] is not None:
                raise Unsupported(f"when its result {position} is used")


def _attribute(error: TesseraError, node: Node, where: Location) -> None:
    """Blames a failed conversion on operands that PyTorch refuses too, or on a user's converter."""
    if error.blame:  # it comes from a branch or a loop's body
        return
    eager_failures.check_dtypes(node, where)
    if blame_converter(error, "torch", str(out_of_place(node) or node.target)).blame:
        error.hints = [hint for hint in error.hints if hint != REPORT_HINT]


def _converter_error(name: str, where: Location, error: Exception) -> ModelImportError:
    reason = str(error).strip().partition("\n")[0]
    message = f"{name} could not be converted: {type(error).__name__}: {reason}"
    return ModelImportError(message, where=where, hints=[REPORT_HINT])
