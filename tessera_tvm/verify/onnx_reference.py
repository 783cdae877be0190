"""ONNX Runtime or ONNX's evaluator, as the reference of an ONNX model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from tessera_tvm.debug.sources import user_code
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.verify.calls import Caller
from tessera_tvm.verify.compare import Outputs, named_outputs
from tessera_tvm.verify.onnx_graph import OnnxGraph, Runner, whole_model
from tessera_tvm.verify.perturbation import Nudge
from tessera_tvm.verify.references import Reference
from tessera_tvm.verify.samples import Sample

_LARGEST_PROTO = 1 << 30  # bytes; protobuf cannot write much more


class OnnxReference(Reference):
    def __init__(
        self, caller: Caller, imported: Callable[[], ImportedModel], source: onnx.ModelProto | Path
    ) -> None:
        super().__init__(caller, imported)
        self._source, self._runner = source, Runner(source)
        self.name = self._runner.name

    def run(self, sample: Sample, nudge: Nudge | None = None) -> Outputs:
        with user_code("the reference", phase="verify", code="E_REFERENCE_FAILED"):
            runner = self._with_nudged_weights(nudge) if nudge else self._runner
            return self._named(runner(self._feed(sample)))

    def in_float64(self, sample: Sample, outputs: Outputs) -> Outputs:
        try:
            return self._named(OnnxGraph(self._source, self._feed(sample)).in_float64())
        except Exception:  # some operators have no float64 form
            return {}

    def _with_nudged_weights(self, nudge: Nudge) -> Runner:
        weights = self._imported().weights.values()
        if sum(np.prod(x.shape) * 4 for x in weights) > _LARGEST_PROTO:
            return self._runner
        model = onnx.ModelProto()
        model.CopyFrom(whole_model(self._source))
        for tensor in (tensor for tensor in model.graph.initializer if len(tensor.dims) > 1):
            array = numpy_helper.to_array(tensor)
            if (moved := nudge(array)) is not array:
                tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
        return Runner(model)

    def _feed(self, sample: Sample) -> dict[str, np.ndarray]:
        return {self.caller.signature.inputs[n].name: x for n, x in sample.arrays.items()}

    def _named(self, results: Sequence[np.ndarray]) -> Outputs:
        signature = self.caller.signature
        return named_outputs(
            signature, results[0] if signature.result.kind == "tensor" else results
        )
