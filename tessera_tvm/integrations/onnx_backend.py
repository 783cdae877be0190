"""Implements ONNX's backend interface, `onnx.backend.base`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from tessera_tvm.base.errors import ExportError, OptionError
from tessera_tvm.base.options import check_names
from tessera_tvm.caching.onnx_source import OnnxSource
from tessera_tvm.driver.request import CPU_OPTIONS, Request
from tessera_tvm.frontends.onnx import loading
from tessera_tvm.integrations.onnx_feeds import Value, invalid_argument
from tessera_tvm.integrations.onnx_interface import Interface
from tessera_tvm.integrations.onnx_runner import Runner

OutputsInfo = Sequence[tuple[np.dtype, Sequence[int]]]  # a dtype and a shape for each output
_TOLERANCES = ("rtol", "atol")  # ONNX's test runner passes these on, and they are ignored


def _by_name(names: Sequence[str], inputs: object) -> Mapping[str, object]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) != len(names):
        hint = f"give a list or a dict of: {', '.join(names)}"
        problem = f"expected {len(names)} inputs, but got {len(values)}"
        raise invalid_argument(problem, "inputs", hint)
    return dict(zip(names, values, strict=True))


def _check_outputs(outputs: Sequence[np.ndarray], outputs_info: OutputsInfo) -> None:
    found = [(x.dtype, x.shape) for x in outputs]
    try:
        agrees = found == [(np.dtype(dtype), tuple(shape)) for dtype, shape in outputs_info]
    except (TypeError, ValueError):
        agrees = False
    if not agrees:
        message = f"the node gives {found}, but outputs_info is {outputs_info!r}"
        raise OptionError(message, where="outputs_info", hints="leave it out: types are inferred")


class BackendRep(base.BackendRep):
    """A model that `prepare` compiled."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._outputs = base.namedtupledict("Outputs", runner.outputs)

    def __reduce__(self) -> tuple[type[BackendRep], tuple[Runner]]:
        return type(self), (self._runner,)

    def run(self, inputs: object, **kwargs: object) -> tuple[Value, ...]:
        """Runs on a list, a dict or one array. Index the result by position or by name."""
        if unknown := [name for name in kwargs if name not in _TOLERANCES]:
            hint = "give compile's options to prepare"
            raise OptionError(f"run has no option {unknown[0]!r}", where=unknown[0], hints=hint)
        results: list[Any] = self._runner.run(_by_name(list(self._runner.required), inputs))
        return self._outputs(*results)


class Backend(base.Backend):
    """The backend for the device "CPU". Extra keywords are options of `tessera_tvm.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in ("CPU", "CPU:0")

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: object) -> BackendRep:
        if not cls.supports_device(device):
            hint = 'use "CPU"; tessera_tvm.compile has targets for GPUs'
            raise OptionError(f"there is no device {device!r}", where="device", hints=hint)
        if not isinstance(model, onnx.ModelProto):
            message, hint = f"cannot prepare a {type(model).__name__}", "pass onnx.load(path)"
            raise ExportError(message, where="model", hints=hint)
        options: dict[str, Any] = {
            name: value for name, value in kwargs.items() if name not in _TOLERANCES
        }
        check_names(options, CPU_OPTIONS)
        own = onnx.ModelProto()  # some feeds compile later, and the caller may edit its model
        own.CopyFrom(loading.load(model))
        request = Request(**options).validated()
        return BackendRep(Runner(Interface(OnnxSource(own), {}), request))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: object,
        device: str = "CPU",
        outputs_info: OutputsInfo | None = None,
        **kwargs: Any,
    ) -> tuple[np.ndarray, ...]:
        """Runs one node, in the newest opset or in `opset_version`. Its types are inferred.

        `outputs_info`, a (dtype, shape) for each output, is checked against the results.
        """
        feed = _by_name([name for name in node.input if name], inputs)
        arrays = {name: np.asarray(value) for name, value in feed.items()}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        domain = loading.domain_name(node.domain)
        versions = {"": onnx.defs.onnx_opset_version()} | ({domain: 1} if domain else {})
        versions[domain] = kwargs.pop("opset_version", versions[domain])
        model = helper.make_model(
            helper.make_graph([node], node.op_type, declared, results),
            opset_imports=[helper.make_opsetid(*pair) for pair in versions.items()],
        )
        outputs = cls.run_model(model, arrays, device, **kwargs)
        if outputs_info is not None:
            _check_outputs(outputs, outputs_info)
        return outputs


prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
