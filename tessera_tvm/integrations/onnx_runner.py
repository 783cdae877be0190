"""Runs an ONNX model on any feed that ONNX allows, for `InferenceSession` and the ONNX backend.

One compiled signature cannot take every feed. A feed may override initializers, choose a rank that
the file omits, or give different sizes to dimensions of one name. Each such kind of feed gets a
compiled variant of its own.
"""

from collections.abc import Callable, Hashable, Mapping
from pathlib import Path

import numpy as np
import onnx

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.compiler.options import OPTION_NAMES
from tessera_tvm.frontends.onnx import external_data
from tessera_tvm.frontends.onnx.importer import import_onnx
from tessera_tvm.frontends.onnx.inputs import declared_dtype
from tessera_tvm.frontends.onnx.loading import external_locations, initializers
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.runtime.model import CompiledModel

# The options of `compile` that keep a model on this CPU.
CPU_OPTIONS = [x for x in (*OPTION_NAMES, "timeout") if x not in ("target", "emulate")]


def invalid_argument(problem: str, where: str, hint: str) -> LaunchError:
    return LaunchError(problem, code="E_LAUNCH_INVALID_ARGUMENT", where=where, hints=hint)


def _is_unranked(ty: onnx.TypeProto) -> bool:
    return ty.HasField("tensor_type") and not ty.tensor_type.HasField("shape")


class Runner:
    """Compiles a model with `build`: at once if its ranks are known, and again for each variant."""

    def __init__(
        self,
        model: onnx.ModelProto,
        path: Path | None,
        build: Callable[[ImportedModel], CompiledModel],
    ) -> None:
        self._model, self._path, self._build = model, path, build
        names = external_locations(model)
        self._stamps = external_data.stamps(path.parent / x for x in names) if path else {}
        graph = model.graph
        stored = initializers(graph)
        self.required = {x.name: x for x in graph.input if x.name not in stored}
        # Before IR version 4, every initializer had to be listed as an input.
        listed = graph.input if model.ir_version >= 4 else ()
        self.overridable = {x.name: x for x in listed if x.name in stored}
        self.outputs = [x.name for x in graph.output]
        self._inputs = self.required | self.overridable
        self._unranked = [name for name, x in self._inputs.items() if _is_unranked(x.type)]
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
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        is_untyped = type(value) in (list, tuple, bool, int, float)
        dtype = numpy_dtype(declared_dtype(self._inputs[name])) if is_untyped else None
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
        dims = {name: self._inputs[name].type.tensor_type.shape.dim for name in arrays}
        pairs = (p for name, x in arrays.items() for p in zip(dims[name], x.shape, strict=False))
        sizes = {(dim.dim_param, size) for dim, size in pairs if dim.dim_param}
        return len(sizes) > len(dict(sizes))

    def _variant(self, arrays: Mapping[str, np.ndarray], tied: bool) -> CompiledModel:
        """Returns the compiled model for a feed. `tied` makes sizes of one name equal."""
        overridden = tuple(name for name in self.overridable if name in arrays)
        examples = {name: arrays[name] for name in self._unranked if name in arrays}
        key = overridden, tuple(x.ndim for x in examples.values()), tied
        if key not in self._compiled:
            external_data.check_unchanged(self._stamps)
            model = self._model if tied and not overridden else self._edited(overridden, tied)
            self._compiled[key] = self._build(import_onnx(model, examples, path=self._path))
        return self._compiled[key]

    def _edited(self, overridden: tuple[str, ...], tied: bool) -> onnx.ModelProto:
        model = onnx.ModelProto()
        model.CopyFrom(self._model)
        for tensors in model.graph.initializer, model.graph.sparse_initializer:
            for n in reversed(range(len(tensors))):
                if getattr(tensors[n], "values", tensors[n]).name in overridden:  # type: ignore[union-attr]
                    del tensors[n]
        for info in () if tied else model.graph.input:
            for dim in info.type.tensor_type.shape.dim:
                dim.ClearField("dim_param")
        return model
