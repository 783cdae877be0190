"""Lists the operators of an ONNX model, and extracts smaller models from it."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tessera_tvm.debug.operators import Operator, OperatorGraph
from tessera_tvm.frontends.onnx.loading import reads_of
from tessera_tvm.frontends.onnx.locations import node_location
from tessera_tvm.verify.model_under_test import Source
from tessera_tvm.verify.onnx_reference import (
    OnnxSource,
    OnnxValue,
    Runner,
    load_model,
    refusal_errors,
)


class OnnxGraph(OperatorGraph):
    def __init__(self, source: OnnxSource, inputs: Mapping[str, np.ndarray]) -> None:
        self._model, self._inputs = load_model(source), inputs
        graph = self._model.graph
        self.operators = [
            Operator(n.op_type, node_location(n), tuple(reads_of(n)), tuple(filter(None, n.output)))
            for n in graph.node
        ]
        self.results = [output.name for output in graph.output]
        self._variable = set(inputs)  # these depend on the inputs' values, not only their shapes
        for op in self.operators:
            if op.kind not in ("Shape", "Size") and not self._variable.isdisjoint(op.reads):
                self._variable.update(op.writes)

    @cached_property
    def _evaluation(self) -> tuple[dict[str, object], int]:
        weights = self._model.graph.initializer
        values: dict[str, object] = {t.name: numpy_helper.to_array(t) for t in weights}
        values |= self._inputs
        for n, op in enumerate(self.operators):
            if not all(isinstance(values.get(name), np.ndarray | list) for name in op.reads):
                return values, n  # an operand is undefined, or neither a tensor nor a sequence
            model, inputs = self._submodel([n], op.writes, values, op.reads)
            try:
                values.update(zip(op.writes, Runner(model)(inputs), strict=True))
            except refusal_errors():
                return values, n
        return values, len(self.operators)

    def extract(self, chosen: Sequence[int]) -> Source:
        model, inputs = self._submodel(chosen, self.outputs_of(chosen), self.values, self._variable)
        return Source.of(model, tuple(inputs.values()))

    def _submodel(
        self,
        chosen: Sequence[int],
        outputs: Sequence[str],
        values: Mapping[str, Any],
        variable: Collection[str],
    ) -> tuple[onnx.ModelProto, dict[str, OnnxValue]]:
        """Returns a model and its inputs. Operands that are not `variable` become weights."""
        original = self._model
        written = {name for n in chosen for name in self.operators[n].writes}
        read = {x: values[x] for n in chosen for x in self.operators[n].reads if x not in written}
        inputs = {name: value for name, value in read.items() if name in variable}
        declared = {info.name: info for info in original.graph.input}
        graph = helper.make_graph(
            [original.graph.node[n] for n in chosen],
            original.graph.name or "model",
            [declared.get(name) or _value_info(name, value) for name, value in inputs.items()],
            [helper.make_empty_tensor_value_info(name) for name in outputs],
            [numpy_helper.from_array(x, name) for name, x in read.items() if name not in inputs],
        )
        model = helper.make_model(
            graph, opset_imports=original.opset_import, functions=original.functions
        )
        model.ir_version = max(original.ir_version, 4)  # before 4, weights must be inputs too
        return model, inputs


def _value_info(name: str, value: OnnxValue) -> onnx.ValueInfoProto:
    if isinstance(value, list):
        element = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("f4"))
        return helper.make_tensor_sequence_value_info(name, element, None)
    element = helper.np_dtype_to_tensor_dtype(value.dtype)
    return helper.make_tensor_value_info(name, element, value.shape)


def identity_model(source: OnnxSource) -> onnx.ModelProto:
    """Makes a model that has the same inputs as `source`, and returns them unchanged."""
    model = load_model(source)
    weights = {tensor.name for tensor in model.graph.initializer}
    inputs = [info for info in model.graph.input if info.name not in weights]
    graph = helper.make_graph([], "inputs", inputs, inputs)
    return helper.make_model(graph, opset_imports=model.opset_import)
