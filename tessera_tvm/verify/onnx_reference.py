"""Runs an ONNX model in ONNX Runtime or ONNX's evaluator, as the reference for that model."""

import copy
import importlib
import re
from collections.abc import Mapping, Sequence
from inspect import unwrap
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from tessera_tvm.base.logging import LOG
from tessera_tvm.frontends.onnx.external_data import DataFolder, ExternalData
from tessera_tvm.frontends.onnx.initializers import byte_length
from tessera_tvm.frontends.onnx.loading import external_tensors, subgraphs
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.verify.calls import Caller
from tessera_tvm.verify.compare import Outputs, named_outputs
from tessera_tvm.verify.perturbation import Perturbation
from tessera_tvm.verify.references import OPERAND_ERRORS, Reference, wrap_reference_errors
from tessera_tvm.verify.samples import Sample

OnnxSource = onnx.ModelProto | Path
OnnxValue = np.ndarray | list[np.ndarray]  # a tensor or a sequence

_LARGEST_PROTO = 1 << 30  # bytes; protobuf cannot write much more
_NARROW_FLOATS = (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


def load_model(source: OnnxSource) -> onnx.ModelProto:
    """Returns the model, together with any weights that it keeps in other files."""
    if isinstance(source, onnx.ModelProto):
        return source
    model = onnx.load(source, format="protobuf", load_external_data=False)
    data = ExternalData(DataFolder.of(source))  # ONNX's own reader refuses a download cache's links
    for tensor in external_tensors(model):
        tensor.raw_data = data.reader(tensor, byte_length(tensor))().tobytes()
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    return model


def refusal_errors() -> tuple[type[Exception], ...]:
    """Lists the errors that `Runner` raises for a model or inputs that it does not accept."""
    if (ort := _native_module()) is None:
        return OPERAND_ERRORS
    invalid = ort.InvalidArgument, ort.InvalidGraph, ort.InvalidProtobuf
    return *OPERAND_ERRORS, *invalid, ort.Fail, ort.NotImplemented, ort.RuntimeException


def _native_module() -> ModuleType | None:
    """Returns ONNX Runtime's extension module, if the real package is installed.

    `session.install()` puts Tessera behind the package's public names, so those are not used here.
    """
    try:
        importlib.import_module("onnxruntime")
        module = importlib.import_module("onnxruntime.capi.onnxruntime_pybind11_state")
    except ImportError:
        return None
    return None if module.SessionOptions.__module__.startswith("tessera_tvm") else module


def _real_session(ort: ModuleType, source: OnnxSource) -> Any:
    from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    model = source if isinstance(source, Path) else source.SerializeToString()
    # `session.install()` wraps the constructor too.
    session, initialize = object.__new__(InferenceSession), unwrap(InferenceSession.__init__)
    initialize(session, model, options, ["CPUExecutionProvider"])
    return session


class Runner:
    """Runs a model in ONNX Runtime if that is installed and accepts it, else in the evaluator."""

    def __init__(self, source: OnnxSource) -> None:
        self._source, session = source, None
        if ort := _native_module():
            try:
                session = _real_session(ort, source)
            except refusal_errors() as error:
                LOG.debug("ONNX Runtime does not accept the model: %s", error)
        values = [*session.get_inputs(), *session.get_outputs()] if session else []
        has_numpy_types = not any(re.search(r"bfloat|float[48]|int[24]\b", x.type) for x in values)
        self._session = session if has_numpy_types else None
        self.name = "ONNX Runtime" if self._session else "ONNX's reference evaluator"

    def __call__(self, inputs: Mapping[str, OnnxValue]) -> list[OnnxValue]:
        if self._session:
            return self._session.run(None, inputs)
        return _evaluate(load_model(self._source), inputs)


def _evaluate(model: onnx.ModelProto, inputs: Mapping[str, OnnxValue]) -> list[OnnxValue]:
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(model).run(None, dict(inputs))
    return [x if isinstance(x, list) else np.asarray(x) for x in results]


def _widen_to_float64(graph: onnx.GraphProto) -> None:
    tensors = [*graph.initializer]
    for node in graph.node:
        for attribute in node.attribute:
            tensors += [attribute.t] if attribute.HasField("t") else []
            if attribute.name in ("to", "dtype") and attribute.i in _NARROW_FLOATS:
                attribute.i = onnx.TensorProto.DOUBLE
        for inner in subgraphs(node):
            _widen_to_float64(inner)
    for tensor in (tensor for tensor in tensors if tensor.data_type in _NARROW_FLOATS):
        wide = numpy_helper.to_array(tensor).astype(np.float64)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))


class OnnxReference(Reference):
    def __init__(self, caller: Caller, imported: ImportedModel, source: OnnxSource) -> None:
        super().__init__(caller, imported)
        with wrap_reference_errors():
            self._source, self._runner = source, Runner(source)
        self.name = self._runner.name

    def run(self, sample: Sample, perturb: Perturbation | None = None) -> Outputs:
        with wrap_reference_errors():
            runner = self._with_perturbed_weights(perturb) if perturb else self._runner
            return self._named(runner(sample.named_arrays(self.caller.signature)))

    def in_float64(self, sample: Sample, outputs: Outputs) -> Outputs:
        model = copy.deepcopy(load_model(self._source))
        inputs = sample.named_arrays(self.caller.signature)
        _widen_to_float64(model.graph)
        inputs |= {name: x.astype("f8") for name, x in inputs.items() if "float" in x.dtype.name}
        try:
            return self._named(_evaluate(model, inputs))
        except OPERAND_ERRORS as error:  # some operators have no float64 form
            LOG.info("the reference cannot run in float64: %s", error)
            return {}

    def _with_perturbed_weights(self, perturb: Perturbation) -> Runner:
        if sum(np.prod(x.shape) * 4 for x in self._imported.weights.values()) > _LARGEST_PROTO:
            return self._runner
        model = copy.deepcopy(load_model(self._source))
        for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) > 1):
            array = numpy_helper.to_array(tensor)
            if (perturbed := perturb(array)) is not array:
                tensor.CopyFrom(numpy_helper.from_array(perturbed, tensor.name))
        return Runner(model)

    def _named(self, results: Sequence[OnnxValue]) -> Outputs:
        is_single = self.caller.signature.result.kind == "tensor"
        return named_outputs(self.caller.signature, results[0] if is_single else results)
