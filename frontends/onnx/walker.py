"""Converts a graph node by node, inlining subgraphs and functions.

Exporters repeat the same constants and arithmetic on shapes in every layer. A node that repeats an
earlier one, with the same attributes and inputs, takes that one's results and is not converted.
"""

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import onnx

from tessera_tvm.base.errors import ExportError, Location, ModelImportError, TesseraError
from tessera_tvm.base.logging import ONNX_LOG
from tessera_tvm.frontends.onnx import (
    converters,
    loading,
    random_state,
    rank_branches,
    registry,
    schemas,
    sizes,
)
from tessera_tvm.frontends.onnx.default_attributes import DEFAULTS
from tessera_tvm.frontends.onnx.initializers import TensorReader
from tessera_tvm.frontends.onnx.loading import domain_name, invalid_model
from tessera_tvm.frontends.onnx.locations import node_location
from tessera_tvm.frontends.onnx.results import check_declared, emit_results
from tessera_tvm.frontends.onnx.subgraph_values import RanksDiffer
from tessera_tvm.frontends.onnx.topological_sort import in_order
from tessera_tvm.frontends.onnx.values import OnnxValue
from tessera_tvm.frontends.table import Missing, Unsupported
from tessera_tvm.frontends.user_converters import blame_converter
from tessera_tvm.ir.builder import current
from tessera_tvm.ir.location import to_span

MAX_NODES = 1_000_000  # once functions are inlined and loops unrolled
_MAX_DEPTH = 2 * loading.MAX_NESTING  # of graphs and function calls together
_MAX_SPLITS = 64  # branches of different ranks, each of which may double the rest of the graph
_LARGEST_COMPARED = 4096  # bytes in an attribute
_GRAPHS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)
_FAILED = object()  # stands for the results of a node that could not be converted


@dataclass(frozen=True)
class Scope:
    """The names that are visible in one graph or function body, and its context."""

    values: ChainMap[str, OnnxValue]
    opsets: Mapping[str, int]
    declared: Mapping[str, onnx.TypeProto] = field(default_factory=dict)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # of a function
    caller: Location | None = None  # in a schema's function body, which has no locations
    depth: int = 0
    region: object = None  # differs between graphs that a run-time branch or a loop separates
    # The inputs and results of each node so far. Keeping the inputs keeps their ids in use.
    converted: dict[Hashable, tuple[list[OnnxValue], list[OnnxValue]]] = field(default_factory=dict)


class _DependsOnFailure(Exception):
    """A value depends on a node that could not be converted."""


class Walker:
    def __init__(self, model: onnx.ModelProto, tensors: TensorReader, any_rank: bool) -> None:
        """With `any_rank`, the rank of an output may be left to the run."""
        self._model, self._tensors, self._any_rank = model, tensors, any_rank
        self._functions = {(domain_name(f.domain), f.name, f.overload): f for f in model.functions}
        self._missing = Missing()
        self._stale_shapes: list[str] = []
        self._nodes = self._user_calls = self._splits = 0

    def convert(self, inputs: Mapping[str, OnnxValue]) -> list[OnnxValue]:
        """Returns the model's outputs. One error names all the operators that were refused."""
        scope = Scope(ChainMap(), loading.opsets(self._model))
        with suppress(_DependsOnFailure):
            outputs = self._convert_graph(self._model.graph, inputs, scope)
            if stale := self._stale_shapes:
                ONNX_LOG.warning("ignoring stale shapes (%d in all): %s", len(stale), stale[0])
            if not self._missing:
                return outputs
        raise self._missing.error()

    def _convert_graph(
        self, graph: onnx.GraphProto, inputs: Mapping[str, OnnxValue], outer: Scope
    ) -> list[OnnxValue]:
        values = outer.values.new_child()
        for name, tensor in loading.initializers(graph).items():
            try:
                values[name] = self._tensors.value(tensor)
            except Unsupported as refusal:
                self._missing.add("an initializer", Location(node=name), str(refusal))
                values[name] = _FAILED
        values.update(inputs)
        # Shapes in a subgraph may change from one iteration to the next.
        infos = () if outer.depth else (*graph.value_info, *graph.output)
        declared = {info.name: info.type for info in infos}
        scope = replace(
            outer, values=values, declared=declared, depth=outer.depth + 1, converted={}
        )
        return self._convert_nodes(graph.node, [output.name for output in graph.output], scope)

    def _convert_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        outputs: Sequence[str],
        scope: Scope,
        whole: Scope | None = None,
    ) -> list[OnnxValue]:
        """If these are only the last nodes of a graph, `whole` is the scope that it began with."""
        self._nodes += len(nodes)
        if scope.depth > _MAX_DEPTH or self._nodes > MAX_NODES:
            raise ExportError(
                f"the model's functions and loops nest over {_MAX_DEPTH} deep, or expand to "
                f"over {MAX_NODES:,} nodes",
                hints="look for a function that calls itself",
            )
        ordered = list(in_order(nodes))
        whole = whole or scope
        scope = replace(scope, region=sizes.shape_values())
        for number, node in enumerate(ordered):
            try:
                self._convert_node(node, scope)
            except RanksDiffer as split:
                return self._both_ways(split, ordered[number:], outputs, scope, whole)
        results = [_lookup(name, scope) for name in outputs]
        if any(result is _FAILED for result in results):
            raise _DependsOnFailure
        return results

    def _both_ways(
        self,
        split: RanksDiffer,
        nodes: list[onnx.NodeProto],
        outputs: Sequence[str],
        scope: Scope,
        whole: Scope,
    ) -> list[OnnxValue]:
        """Converts the rest of a graph, whose first node is an `If` with results of two ranks."""
        where, self._splits = _location(nodes[0], scope), self._splits + 1
        if self._splits > _MAX_SPLITS:
            self._missing.add("If", where, f"over {_MAX_SPLITS} times with branches of two ranks")
        if self._missing:
            raise _DependsOnFailure

        def rest() -> list[OnnxValue]:
            inner = replace(
                scope, values=scope.values.new_child(), converted=dict(scope.converted), declared={}
            )
            with suppress(_DependsOnFailure):
                results = self._convert_nodes(nodes, outputs, inner, whole)
                if not self._missing:
                    return results
            refusal, self._missing = self._missing.error(), Missing()
            raise refusal

        types = (whole.declared.get(name, onnx.TypeProto()).tensor_type for name in outputs)
        declared = [len(x.shape.dim) if x.HasField("shape") else None for x in types]
        with current().at(to_span(where)):
            any_rank = self._any_rank and scope.depth == 1
            is_inlined = whole.region is scope.region
            try:
                return rank_branches.both_ways(split, rest, declared, any_rank, is_inlined)
            except Unsupported as refusal:
                self._missing.add("If", where, str(refusal))
                raise _DependsOnFailure from None

    def _convert_node(self, node: onnx.NodeProto, scope: Scope) -> None:
        names = node.output[:]
        results = [_FAILED] * len(names)
        try:
            converted = self._results(node, scope)
            self._stale_shapes += check_declared(names, converted, scope.declared)
            results = converted
        except Unsupported as refusal:
            self._missing.add(_qualified_name(node), _location(node, scope), str(refusal))
            self._report_subgraphs(node, scope)
        except _DependsOnFailure:
            self._report_subgraphs(node, scope)
        except RanksDiffer:
            raise
        except TesseraError as error:
            error.place(_location(node, scope))
            blame_converter(error, "onnx", _qualified_name(node))
            raise
        except Exception as error:  # invalid operands fail in many ways, as in TVM's inference
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            message = f"{_qualified_name(node)} cannot be applied to its inputs: {cause}"
            failure = ModelImportError(message, where=_location(node, scope))
            failure.__cause__ = error
            blame_converter(failure, "onnx", _qualified_name(node))
            failure.hints = failure.hints or [loading.CHECKER_HINT]
            raise failure from error
        scope.values.maps[0].update(zip(names, results, strict=False))

    def _results(self, node: onnx.NodeProto, scope: Scope) -> list[OnnxValue]:
        """Returns the results of an equal earlier node, or else converts this one."""
        inputs, attributes = (
            [_lookup(name, scope) for name in node.input],
            _bound_attributes(node, scope),
        )
        key = _value_number(node, inputs, attributes, scope)
        if (earlier := scope.converted.get(key)) is not None:
            return earlier[1]
        where, effects = _location(node, scope), self._effects()
        with current().at(to_span(where)):
            results = emit_results(node.output, self._apply(node, inputs, attributes, scope, where))
        if key is not None and effects == self._effects():
            scope.converted[key] = inputs, results
        return results

    def _effects(self) -> int:
        """Counts the conversions that may differ when repeated: random ones, and a user's own."""
        return random_state.draws() + self._user_calls

    def _is_supported(self, node: onnx.NodeProto, scope: Scope) -> bool:
        domain = domain_name(node.domain)
        key = domain, node.op_type, scope.opsets.get(domain, 1)
        local = (domain, node.op_type, node.overload) in self._functions
        return local or bool(converters.find(*key)) or schemas.has_body(schemas.schema_of(*key))

    def _report_subgraphs(self, node: onnx.NodeProto, scope: Scope) -> None:
        """Records the unsupported operators in the subgraphs of a node that is not converted."""
        for inner in (inner for graph in loading.subgraphs(node) for inner in graph.node):
            if not self._is_supported(inner, scope):
                self._missing.add(_qualified_name(inner), node_location(inner))
            self._report_subgraphs(inner, scope)

    def _apply(
        self,
        node: onnx.NodeProto,
        inputs: list[OnnxValue],
        attributes: Mapping[str, onnx.AttributeProto],
        scope: Scope,
        where: Location,
    ) -> list[OnnxValue]:
        """Converts a node by its local function, its converter or its schema's function body."""
        if not self._is_supported(node, scope):
            raise Unsupported("")
        if any(value is _FAILED for value in inputs):
            raise _DependsOnFailure
        domain = domain_name(node.domain)
        opset = scope.opsets.get(domain, 1)
        schema = schemas.schema_of(domain, node.op_type, opset)
        converter = converters.find(domain, node.op_type, opset)
        function = self._functions.get((domain, node.op_type, node.overload))
        if function is not None:
            return self._inline_function(function, inputs, attributes, scope, scope.caller)
        if schema is not None:
            oldest = schemas.schema_of(domain, node.op_type, max(opset, loading.OLDEST_OPSET))
            if not domain and oldest and oldest.since_version != schema.since_version:
                raise Unsupported(f"at opset {opset}, only from {loading.OLDEST_OPSET} on")
            if unknown := [name for name in attributes if name not in schema.attributes]:
                raise Unsupported(f"with the attribute {', '.join(unknown)}")
            schemas.check_inputs(schema, inputs)
        if converter is not None:
            results = self._call_converter(converter, node, list(inputs), attributes, scope)
            if results[0] is not NotImplemented:
                return results
        call = onnx.NodeProto(op_type=node.op_type, input=node.input, output=node.output)
        call.attribute.extend(attributes.values())
        body = schemas.function_body(schema, opset, call, inputs)
        if not body.node:
            raise Unsupported("with these attributes and types")
        return self._inline_function(body, inputs, attributes, scope, where)

    def _call_converter(
        self,
        converter: registry.Converter,
        node: onnx.NodeProto,
        inputs: list[OnnxValue],
        attributes: Mapping[str, onnx.AttributeProto],
        scope: Scope,
    ) -> list[OnnxValue]:
        def run(graph: onnx.GraphProto, arguments: Sequence[OnnxValue]) -> list[OnnxValue]:
            names = [value.name for value in graph.input]
            if len(names) != len(arguments):
                raise invalid_model(f"a subgraph takes {len(names)} inputs, not {len(arguments)}")
            return self._convert_graph(graph, dict(zip(names, arguments, strict=True)), scope)

        self._user_calls += not converter.is_built_in
        while inputs and not node.input[len(inputs) - 1]:
            inputs.pop()
        values = {name: self._attribute(attribute) for name, attribute in attributes.items()}
        if converter.is_built_in and node.domain == "com.microsoft":
            defaults = DEFAULTS.get(node.op_type, {})
            values = {k: x for k, x in values.items() if k not in defaults or x != defaults[k]}
        opset = scope.opsets.get(domain_name(node.domain), 1)
        return converter(registry.Node(node.op_type, opset, list(node.output), run), inputs, values)

    def _inline_function(
        self,
        function: onnx.FunctionProto,
        inputs: Sequence[OnnxValue],
        attributes: Mapping[str, onnx.AttributeProto],
        outer: Scope,
        caller: Location | None,
    ) -> list[OnnxValue]:
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        scope = Scope(
            ChainMap(values),
            {**outer.opsets, **loading.opsets(function)},
            attributes={**{a.name: a for a in function.attribute_proto}, **attributes},
            caller=caller,
            depth=outer.depth + 1,
            region=outer.region,
            converted=outer.converted,
        )
        made = {name for node in function.node for name in node.output} | set(values)
        outputs = [name if name in made else "" for name in function.output]
        return self._convert_nodes(function.node, outputs, scope)

    def _attribute(self, attribute: onnx.AttributeProto) -> object:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._tensors.value(value)
        if attribute.type == onnx.AttributeProto.STRINGS:
            return [text.decode(errors="replace") for text in value]
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _qualified_name(node: onnx.NodeProto) -> str:
    return f"{domain_name(node.domain)}::{node.op_type}".removeprefix("::")


def _location(node: onnx.NodeProto, scope: Scope) -> Location:
    return scope.caller or node_location(node)


def _lookup(name: str, scope: Scope) -> OnnxValue:
    try:
        return scope.values[name] if name else None
    except KeyError:
        raise invalid_model(f"'{name}' is used before anything defines it") from None


def _value_number(
    node: onnx.NodeProto,
    inputs: Sequence[OnnxValue],
    attributes: Mapping[str, onnx.AttributeProto],
    scope: Scope,
) -> Hashable:
    """Returns a key that only equal nodes share, or None for a node that is not worth comparing."""
    encoded = []
    for attribute in attributes.values():
        if attribute.type in _GRAPHS:  # a subgraph may read more than the node's inputs
            return None
        encoded.append(attribute.SerializeToString())
        if len(encoded[-1]) > _LARGEST_COMPARED:
            return None
    operator = node.domain, node.op_type, node.overload, scope.opsets.get(domain_name(node.domain))
    return operator, tuple(map(id, inputs)), tuple(map(bool, node.output)), *encoded


def _bound_attributes(node: onnx.NodeProto, scope: Scope) -> dict[str, onnx.AttributeProto]:
    """Returns the node's attributes, with references to the enclosing function's resolved."""
    bound = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            bound[attribute.name] = attribute
        elif attribute.ref_attr_name in scope.attributes:
            bound[attribute.name] = onnx.AttributeProto()
            bound[attribute.name].CopyFrom(scope.attributes[attribute.ref_attr_name])
            bound[attribute.name].name = attribute.name
    return bound
