"""Runs an ONNX model on any feed that ONNX allows, for `InferenceSession` and the ONNX backend.

One compiled signature cannot take every feed. A feed may override initializers, choose a rank that
the file omits, or give different sizes to dimensions of one name. Each such kind of feed gets a
compiled variant of its own.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Hashable, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.driver import routes
from tessera_tvm.driver.api import compiling, finish
from tessera_tvm.driver.request import Request
from tessera_tvm.frontends.onnx import external_data
from tessera_tvm.integrations.onnx_interface import Interface
from tessera_tvm.runtime.model import CompiledModel

if TYPE_CHECKING:
    import onnx


def invalid_argument(problem: str, where: str, hint: str) -> LaunchError:
    return LaunchError(problem, code="E_LAUNCH_INVALID_ARGUMENT", where=where, hints=hint)


class Runner:
    """Compiles a model at once if its ranks are known, and again for each variant."""

    def __init__(self, interface: Interface, request: Request) -> None:
        self._interface, self._request = interface, request
        self._stamps = interface.source.stamps()
        self.required = {x.name: x for x in interface.inputs if x.role == "required"}
        self.overridable = {x.name: x for x in interface.inputs if x.role == "overridable"}
        self.outputs = interface.output_names
        self._inputs = self.required | self.overridable
        self._unranked = [name for name, x in self._inputs.items() if x.is_unranked]
        self._compiled: dict[Hashable, CompiledModel] = {}
        if not any(name in self.required for name in self._unranked):
            self._variant({}, tied=True)

    def run(self, feed: Mapping[str, object]) -> list[np.ndarray]:
        """Returns every output, in the graph's order."""
        arrays = self._arrays(feed)
        try:
            results = self._variant(arrays, tied=True)(**arrays)
        except LaunchError:
            if not self._names_disagree(arrays):
                raise
            results = self._variant(arrays, tied=False)(**arrays)
        return list(results) if isinstance(results, tuple) else [results]

    def _arrays(self, feed: Mapping[str, object]) -> dict[str, np.ndarray]:
        if not isinstance(feed, Mapping):
            raise self._wrong_feed(f"the feed must be a dict, but it is a {type(feed).__name__}")
        if unknown := [name for name in feed if name not in self._inputs]:
            raise self._wrong_feed(f"the model has no input named {unknown[0]!r}")
        if missing := [name for name in self.required if name not in feed]:
            raise self._wrong_feed(f"the feed lacks the input {missing[0]!r}")
        return {name: self._array(name, value) for name, value in feed.items()}

    def _array(self, name: str, value: object) -> np.ndarray:
        """Converts a fed value. Python numbers and lists take the input's dtype; arrays do not."""
        if isinstance(value, getattr(sys.modules.get("onnx"), "TensorProto", ())):
            return sys.modules["onnx"].numpy_helper.to_array(value)
        is_untyped = type(value) in (list, tuple, bool, int, float)
        declared = self._inputs[name].dtype
        dtype = numpy_dtype(declared) if declared and is_untyped else None
        try:
            return np.asarray(value, dtype)
        except (TypeError, ValueError, OverflowError, RuntimeError) as error:
            raise self._wrong_feed(f"input {name!r} is not an array: {error}") from None

    def _wrong_feed(self, problem: str) -> LaunchError:
        hint = f"give a NumPy array for each of: {', '.join(self.required)}"
        return invalid_argument(problem, "the feed", hint)

    def _names_disagree(self, arrays: Mapping[str, np.ndarray]) -> bool:
        """Tests whether the feed gives different sizes to dimensions that share a name.

        Exporters often give one name to sizes that differ, and other runtimes accept that.
        """
        dims = {name: self._inputs[name].shape for name in arrays}
        pairs = (p for name, x in arrays.items() for p in zip(dims[name], x.shape, strict=False))
        sizes = {(dim, size) for dim, size in pairs if isinstance(dim, str)}
        return len(sizes) > len(dict(sizes))

    def _variant(self, arrays: Mapping[str, np.ndarray], tied: bool) -> CompiledModel:
        """Returns the compiled model for a feed. `tied` makes sizes of one name equal."""
        overridden = tuple(name for name in self.overridable if name in arrays)
        examples = {name: arrays[name] for name in self._unranked if name in arrays}
        key = overridden, tuple(x.ndim for x in examples.values()), tied
        if key not in self._compiled:
            external_data.check_unchanged(self._stamps)
            source, edits = self._interface.source, (self._interface.sizes, overridden, tied)
            edited = None if edits == ({}, (), True) else (edits, partial(self._edited, *edits[1:]))
            with compiling(source.name):
                artifact = routes.from_onnx(source, examples, self._request, edited)
                self._compiled[key] = finish(artifact, self._request)
        return self._compiled[key]

    def _edited(self, overridden: tuple[str, ...], tied: bool) -> onnx.ModelProto:
        from tessera_tvm.integrations.onnx_descriptions import fix_dimensions

        model = copy.deepcopy(self._interface.source.model())
        fix_dimensions(model.graph, self._interface.sizes)
        for tensors in model.graph.initializer, model.graph.sparse_initializer:
            for n in reversed(range(len(tensors))):
                if getattr(tensors[n], "values", tensors[n]).name in overridden:  # type: ignore[union-attr]
                    del tensors[n]
        for info in () if tied else model.graph.input:
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        return model
