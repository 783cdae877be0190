"""The operators of an ONNX model, and running one in a reference runtime."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tessera_tvm.debug.operators import Operator, OperatorGraph, Piece
from tessera_tvm.frontends.onnx.loading import subgraphs
from tessera_tvm.frontends.onnx.locations import node_location

_NARROW_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def whole_model(source: onnx.ModelProto | Path) -> onnx.ModelProto:
    return source if isinstance(source, onnx.ModelProto) else onnx.load(source, format="protobuf")


class Runner:
    """ONNX Runtime if it is installed and takes the model, and otherwise ONNX's evaluator."""

    def __init__(self, source: onnx.ModelProto | Path) -> None:
        self._source, session = source, None
        if importlib.util.find_spec("onnxruntime"):
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            options.log_severity_level = 4
            options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            model = source if isinstance(source, Path) else source.SerializeToString()
            with contextlib.suppress(Exception):
                session = onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])
        values = [*session.get_inputs(), *session.get_outputs()] if session else []
        has_numpy_types = not any(re.search(r"bfloat|float[48]|int[24]\b", x.type) for x in values)
        self._session = session if has_numpy_types else None
        self.name = "ONNX Runtime" if self._session else "ONNX's reference evaluator"

    def __call__(self, feed: dict[str, Any]) -> list[Any]:
        if self._session:
            return self._session.run(None, feed)
        return _evaluate(whole_model(self._source), feed)


def _evaluate(model: onnx.ModelProto, feed: dict[str, Any]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(model).run(None, feed)
    return [x if isinstance(x, list) else np.asarray(x) for x in results]


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(name for inner in graph.node for name in inner.output)
        read = [
            *(x for inner in graph.node for x in _reads(inner)),
            *(x.name for x in graph.output),
        ]
        yield from (name for name in read if name not in own)


def _widen(graph: onnx.GraphProto) -> None:
    tensors = [*graph.initializer]
    for node in graph.node:
        for attribute in node.attribute:
            tensors += [attribute.t] if attribute.HasField("t") else []
            if attribute.name in ("to", "dtype") and attribute.i in _NARROW_FLOATS:
                attribute.i = onnx.TensorProto.DOUBLE
        for inner in subgraphs(node):
            _widen(inner)
    for tensor in (tensor for tensor in tensors if tensor.data_type in _NARROW_FLOATS):
        wide = numpy_helper.to_array(tensor).astype(np.float64)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


class OnnxGraph(OperatorGraph):
    def __init__(self, source: onnx.ModelProto | Path, feed: dict[str, np.ndarray]) -> None:
        self._model, self._feed = whole_model(source), feed
        graph = self._model.graph
        self.operators = [
            Operator(n.op_type, node_location(n), tuple(_reads(n)), tuple(filter(None, n.output)))
            for n in graph.node
        ]
        self.results = [output.name for output in graph.output]
        self._variable = set(feed)  # what depends on the inputs' values, and not only their shapes
        for op in self.operators:
            if op.kind not in ("Shape", "Size") and not self._variable.isdisjoint(op.reads):
                self._variable.update(op.writes)

    def _evaluate(self) -> tuple[dict[str, Any], int]:
        values = {t.name: numpy_helper.to_array(t) for t in self._model.graph.initializer}
        values |= self._feed
        for n, op in enumerate(self.operators):
            try:
                model, feed = self._cut([n], op.writes, values, set(op.reads))
                values.update(zip(op.writes, Runner(model)(feed), strict=True))
            except Exception:  # the reference refuses this operator too
                return values, n
        return values, len(self.operators)

    def extract(self, chosen: Sequence[int]) -> Piece:
        model, feed = self._cut(chosen, self.outputs_of(chosen), self.values, self._variable)
        return Piece(model, tuple(feed.values()))

    def _cut(
        self, chosen: Sequence[int], outputs: Sequence[str], values: Any, variable: set[str]
    ) -> tuple[onnx.ModelProto, dict[str, Any]]:
        original = self._model
        written = {name for n in chosen for name in self.operators[n].writes}
        read = {x: values[x] for n in chosen for x in self.operators[n].reads if x not in written}
        feed = {name: value for name, value in read.items() if name in variable}
        declared = {info.name: info for info in original.graph.input}
        graph = helper.make_graph(
            [original.graph.node[n] for n in chosen],
            original.graph.name or "model",
            [declared.get(name) or _describe(name, value) for name, value in feed.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(x, name) for name, x in read.items() if name not in feed],
        )
        model = helper.make_model(
            graph, opset_imports=original.opset_import, functions=original.functions
        )
        model.ir_version = max(original.ir_version, 4)  # before 4, weights must be inputs too
        return model, feed

    def in_float64(self) -> list[np.ndarray]:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        _widen(model.graph)
        wide = {k: x.astype("f8") for k, x in self._feed.items() if "float" in x.dtype.name}
        return _evaluate(model, self._feed | wide)

    def as_array(self, value: Any) -> np.ndarray | None:
        return value if isinstance(value, np.ndarray) and value.dtype != object else None


def _describe(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("f4"))
        return helper.make_tensor_sequence_value_info(name, element, None)
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape
    )


def inputs_alone(model: onnx.ModelProto) -> onnx.ModelProto:
    """A model with the same inputs, which returns them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in weights]
    graph = helper.make_graph([], "inputs", inputs, inputs)
    return helper.make_model(graph, opset_imports=model.opset_import)
