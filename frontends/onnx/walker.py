"""Converts a graph node by node, inlining subgraphs and functions.

A value is a Relax tensor, a `Narrow` one, None (an absent optional), or a sequence: a list, or one
of the types in `ragged`.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from tessera_tvm.base.errors import ExportError, Location, ModelImportError, TesseraError
from tessera_tvm.frontends.onnx import registry, schemas, sizes
from tessera_tvm.frontends.onnx.dtypes import dtype_name
from tessera_tvm.frontends.onnx.initializers import Tensors, check_size
from tessera_tvm.frontends.onnx.loading import (
    MAX_NESTING,
    OLDEST_OPSET,
    domain_name,
    opsets,
    subgraphs,
)
from tessera_tvm.frontends.onnx.locations import node_location
from tessera_tvm.frontends.onnx.topological_sort import in_order
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.table import Missing, Unsupported
from tessera_tvm.ir.builder import constant, current, dtype, emit, shape
from tessera_tvm.ir.evaluate import literal
from tessera_tvm.ir.location import to_span

MAX_NODES = 1_000_000  # once functions are inlined and loops unrolled
_CHECKER = "check the model with onnx.checker"
_FAILED = object()  # stands for the results of a node that could not be converted


@dataclass(frozen=True)
class Scope:
    values: ChainMap[str, Any]
    opsets: Mapping[str, int]
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # of a function
    caller: Location | None = None  # of an operator's own body, which has no place of its own
    depth: int = 0


class _Abandoned(Exception):
    """A subgraph's results depend on a node that could not be converted."""


class Walker:
    def __init__(self, model: onnx.ModelProto, tensors: Tensors) -> None:
        self._model, self._tensors = model, tensors
        self._functions = {(domain_name(f.domain), f.name, f.overload): f for f in model.functions}
        self._missing = Missing()
        self._nodes = 0

    def convert(self, inputs: Mapping[str, Any]) -> list[Any]:
        """The model's outputs. One error names every operator that could not be converted."""
        try:
            outputs = self._graph(self._model.graph, inputs, Scope(ChainMap(), opsets(self._model)))
        except _Abandoned:
            raise self._missing.error() from None
        if self._missing:
            raise self._missing.error()
        return outputs

    def _graph(self, graph: onnx.GraphProto, inputs: Mapping[str, Any], outer: Scope) -> list[Any]:
        values = outer.values.new_child()
        stored = [(t.name, t) for t in graph.initializer]
        for name, tensor in [*stored, *((t.values.name, t) for t in graph.sparse_initializer)]:
            try:
                values[name] = self._tensors.value(tensor)
            except Unsupported as refusal:
                self._missing.add("an initializer", Location(node=name), str(refusal))
                values[name] = _FAILED
        values.update(inputs)
        # Shapes in a subgraph may change from one iteration to the next.
        infos = () if outer.depth else (*graph.value_info, *graph.output)
        declared = {info.name: info.type for info in infos}
        scope = replace(outer, values=values, declared=declared, depth=outer.depth + 1)
        return self._nodes_in(graph.node, [output.name for output in graph.output], scope)

    def _nodes_in(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[Any]:
        self._nodes += len(nodes)
        if scope.depth > 2 * MAX_NESTING or self._nodes > MAX_NODES:
            raise ExportError(
                f"the model's functions and loops nest over {2 * MAX_NESTING} deep, or expand to "
                f"over {MAX_NODES:,} nodes",
                hints="look for a function that calls itself",
            )
        for node in in_order(nodes):
            self._node(node, scope)
        results = [_lookup(name, scope) for name in outputs]
        if any(result is _FAILED for result in results):
            raise _Abandoned
        return results

    def _node(self, node: onnx.NodeProto, scope: Scope) -> None:
        where = scope.caller or node_location(node)
        name = f"{domain}::{node.op_type}" if (domain := domain_name(node.domain)) else node.op_type
        results = [_FAILED] * len(node.output)
        try:
            with current().at(to_span(where)):
                results = _finish(node, self._apply(node, scope, where), scope)
        except Unsupported as refusal:
            self._missing.add(name, where, str(refusal))
            self._survey(node, scope)
        except _Abandoned:
            self._survey(node, scope)
        except TesseraError as error:
            error.place(where)
            raise
        except Exception as error:  # TVM's type inference, on operands that ONNX does not allow
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            message = f"{name} cannot be applied to its inputs: {cause}"
            raise ModelImportError(message, where=where, hints=_CHECKER) from error
        scope.values.update(zip(node.output, results, strict=False))

    def _is_known(self, node: onnx.NodeProto, scope: Scope) -> bool:
        domain = domain_name(node.domain)
        key = domain, node.op_type, scope.opsets.get(domain, 1)
        local = (domain, node.op_type, node.overload) in self._functions
        return local or bool(registry.find(*key)) or schemas.has_body(schemas.schema_of(*key))

    def _survey(self, node: onnx.NodeProto, scope: Scope) -> None:
        """Note the unknown operators in the subgraphs of a node that is not converted."""
        for inner in (inner for graph in subgraphs(node) for inner in graph.node):
            if not self._is_known(inner, scope):
                name = f"{inner.domain}::{inner.op_type}".removeprefix("::")
                self._missing.add(name, node_location(inner))
            self._survey(inner, scope)

    def _apply(self, node: onnx.NodeProto, scope: Scope, where: Location) -> list[Any]:
        if not self._is_known(node, scope):
            raise Unsupported("")
        inputs = [_lookup(name, scope) for name in node.input]
        if any(value is _FAILED for value in inputs):
            raise _Abandoned
        domain = domain_name(node.domain)
        opset = scope.opsets.get(domain, 1)
        attributes = _bound_attributes(node, scope)
        schema = schemas.schema_of(domain, node.op_type, opset)
        converter = registry.find(domain, node.op_type, opset)
        function = self._functions.get((domain, node.op_type, node.overload))
        if function is not None:
            return self._call(function, inputs, attributes, scope, scope.caller)
        if schema is not None:
            oldest = schemas.schema_of(domain, node.op_type, max(opset, OLDEST_OPSET))
            if not domain and oldest and oldest.since_version != schema.since_version:
                raise Unsupported(f"at opset {opset}, only from {OLDEST_OPSET} on")
            if unknown := [name for name in attributes if name not in schema.attributes]:
                raise Unsupported(f"with the attribute {', '.join(unknown)}")
            schemas.check_inputs(schema, inputs)
        if converter is not None:
            results = self._convert(converter, node, list(inputs), attributes, scope)
            if results[0] is not NotImplemented:
                return results
        call = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        call.attribute.extend(attributes.values())
        body = schemas.function_body(schema, opset, call, inputs)
        if not body.node:
            raise Unsupported("with these attributes and types")
        return self._call(body, inputs, attributes, scope, where)

    def _convert(
        self,
        converter: registry.Converter,
        node: onnx.NodeProto,
        inputs: list[Any],
        attributes: Mapping[str, onnx.AttributeProto],
        scope: Scope,
    ) -> list[Any]:
        def run(graph: onnx.GraphProto, arguments: Sequence[Any]) -> list[Any]:
            names = [value.name for value in graph.input]
            if len(names) != len(arguments):
                message = f"a subgraph takes {len(names)} inputs, and is given {len(arguments)}"
                raise ModelImportError(message, hints=_CHECKER)
            return self._graph(graph, dict(zip(names, arguments, strict=True)), scope)

        while inputs and not node.input[len(inputs) - 1]:
            inputs.pop()
        values = {name: self._attribute(attribute) for name, attribute in attributes.items()}
        opset = scope.opsets.get(domain_name(node.domain), 1)
        return converter(registry.Node(node.op_type, opset, list(node.output), run), inputs, values)

    def _call(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[Any],
        attributes: Mapping[str, onnx.AttributeProto],
        outer: Scope,
        caller: Location | None,
    ) -> list[Any]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        scope = Scope(
            ChainMap(values),
            {**outer.opsets, **opsets(function)},
            attributes={**{a.name: a for a in function.attribute_proto}, **attributes},
            caller=caller,
            depth=outer.depth + 1,
        )
        made = {name for node in function.node for name in node.output} | set(values)
        outputs = [name if name in made else "" for name in function.output]
        return self._nodes_in(function.node, outputs, scope)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._tensors.value(value)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _lookup(name: str, scope: Scope) -> Any:
    if name and name not in scope.values:
        raise ModelImportError(f"'{name}' is used before anything defines it", hints=_CHECKER)
    return scope.values[name] if name else None


def _bound_attributes(node: onnx.NodeProto, scope: Scope) -> dict[str, onnx.AttributeProto]:
    """The node's attributes, with references to those of the enclosing function resolved."""
    bound = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            bound[attribute.name] = attribute
        elif attribute.ref_attr_name in scope.attributes:
            bound[attribute.name] = onnx.AttributeProto()
            bound[attribute.name].CopyFrom(scope.attributes[attribute.ref_attr_name])
            bound[attribute.name].name = attribute.name
    return bound


def _finish(node: onnx.NodeProto, results: list[Any], scope: Scope) -> list[Any]:
    if any(node.output[len(results) :]):
        raise Unsupported(f"with {len(node.output)} outputs")
    finished = []
    for name, result in zip(node.output, results, strict=False):
        if name and schemas.is_tensor(result):
            result = result if isinstance(result, narrow.Narrow) else _settled(emit(result))
            check_size(name, [n if isinstance(n, int) else 1 for n in shape(narrow.stored(result))])
            if name in scope.declared:
                _check_declared(name, result, scope.declared[name].tensor_type)
        finished.append(result)
    return finished


def _settled(value: Any) -> Any:
    """A constant, if the value is made of sizes that all turned out to be static."""
    if literal(value) is None and (elements := sizes.static(value)) is not None:
        return constant(np.array(elements, dtype(value)).reshape(shape(value)))
    return value


def _check_declared(name: str, value: Any, declared: Any) -> None:
    found, actual = narrow.element_type(value), shape(narrow.stored(value))
    if declared.elem_type and dtype_name(declared.elem_type) != found:
        message = f"'{name}' is {found}, but the file declares {dtype_name(declared.elem_type)}"
        raise ModelImportError(message, hints=_CHECKER)
    if not declared.HasField("shape"):
        return
    stated = [d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in declared.shape.dim]
    if len(stated) != len(actual) or any(
        isinstance(a, int) and isinstance(b, int) and a != b
        for a, b in zip(actual, stated, strict=True)
    ):
        raise ModelImportError(
            f"'{name}' has shape {actual}, but the file declares {tuple(stated)}",
            code="E_SHAPE_MISMATCH",
            hints="if the model was edited, clear its value_info and correct its output shapes",
        )
