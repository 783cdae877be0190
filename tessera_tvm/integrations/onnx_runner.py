"""Runs an ONNX model on any feed that ONNX allows, for `InferenceSession` and the ONNX backend.

One compiled signature cannot take every feed. A feed may override initializers, choose a rank that
the file omits, leave an input out, or give different sizes to dimensions of one name. Each such
kind of feed gets a compiled variant of its own.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tessera_tvm.base.errors import LaunchError, ModelImportError
from tessera_tvm.base.hashing import array_digest
from tessera_tvm.driver import routes
from tessera_tvm.driver.api import compiling, finish
from tessera_tvm.driver.request import Request
from tessera_tvm.frontends.onnx import external_data
from tessera_tvm.frontends.onnx.forms import Form, unpack
from tessera_tvm.integrations.onnx_feeds import Feed, Value
from tessera_tvm.integrations.onnx_interface import Interface
from tessera_tvm.runtime.model import CompiledModel

if TYPE_CHECKING:
    import onnx

Call = Callable[[CompiledModel, Mapping[str, np.ndarray]], object]


@dataclass(frozen=True)
class _Variant:
    """What a compiled model assumes about its feeds."""

    overridden: tuple[str, ...] = ()  # initializers
    ranks: tuple[int, ...] = ()  # of the inputs for which the file has none
    forms: tuple[tuple[str, Form], ...] = ()
    tied: bool = True  # whether dimensions of one name are equal


def plain_call(model: CompiledModel, arrays: Mapping[str, np.ndarray]) -> object:
    return model(**arrays)


def _outputs(results: Any) -> list[Value]:
    """Returns the graph's outputs, given the result of a compiled model."""
    outputs = results if isinstance(results, tuple) else [results]
    return [unpack(**x) if isinstance(x, dict) else x for x in outputs]


class Runner:
    """Compiles a model at once if the file says enough about its inputs, and again for a variant.

    `weights` take the place of the initializers of their names.
    """

    def __init__(
        self,
        interface: Interface,
        request: Request,
        weights: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        self._interface, self._request = interface, request
        self._weights = {name: np.array(x) for name, x in (weights or {}).items()}
        self._stamps = interface.source.stamps()
        self.required = {x.name: x for x in interface.inputs if x.role == "required"}
        self.overridable = {x.name: x for x in interface.inputs if x.role == "overridable"}
        self.outputs = interface.output_names
        self._inputs = self.required | self.overridable
        self._unranked = [name for name, x in self._inputs.items() if x.is_unranked]
        self._compiled: dict[_Variant, CompiledModel] = {}
        self._packs = True  # until the model turns out to need the lengths of its sequences
        required = self.required.values()
        depends_on_feed = any(x.is_unranked or x.is_sequence or x.is_optional for x in required)
        if not depends_on_feed or any(x.dtype is None for x in required):  # the latter is refused
            self._compile(_Variant(), {})

    def run(self, given: Mapping[str, object], call: Call = plain_call) -> list[Value]:
        """Returns every output, in the graph's order. `call` calls the compiled model."""
        feed = Feed(self._inputs, given, self._packs)
        try:
            results = self._run(feed, call)
        except ModelImportError:
            if not any(form.kind == "packed" for form in feed.forms.values()):
                raise
        else:
            return _outputs(results)
        results = self._run(Feed(self._inputs, given, packs=False), call)
        self._packs = False
        return _outputs(results)

    def _run(self, feed: Feed, call: Call) -> object:
        try:
            return call(self._model_for(feed, tied=True), feed.arrays)
        except LaunchError:
            if not feed.names_disagree():
                raise
        return call(self._model_for(feed, tied=False), feed.arrays)

    def _model_for(self, feed: Feed, tied: bool) -> CompiledModel:
        overridden = tuple(name for name in self.overridable if name in feed.arrays)
        examples = {name: feed.arrays[name] for name in self._unranked if name in feed.arrays}
        ranks = tuple(x.ndim for x in examples.values())
        variant = _Variant(overridden, ranks, tuple(feed.forms.items()), tied)
        return self._compiled.get(variant) or self._compile(variant, examples)

    def _compile(self, variant: _Variant, examples: Mapping[str, np.ndarray]) -> CompiledModel:
        external_data.check_unchanged(self._stamps)
        source, sizes = self._interface.source, self._interface.sizes
        weights = {name: array_digest(x) for name, x in self._weights.items()}
        has_optionals = any(x.is_optional for x in self._inputs.values())
        edits = sizes, weights, variant.overridden, variant.forms, not variant.tied, has_optionals
        # A variant without edits and forms shares its entry in the cache with `compile`.
        edited = (edits, partial(self._edited, variant)) if any(edits) else None
        is_plain = not variant.forms and self._interface.returns_only_tensors
        forms = None if is_plain else dict(variant.forms)
        with compiling(source.name):
            artifact = routes.from_onnx(source, examples, self._request, edited, forms)
            self._compiled[variant] = finish(artifact, self._request)
        return self._compiled[variant]

    def _edited(self, variant: _Variant) -> onnx.ModelProto:
        from tessera_tvm.integrations import onnx_edits
        from tessera_tvm.integrations.onnx_descriptions import fix_dimensions

        model = copy.deepcopy(self._interface.source.model())
        fix_dimensions(model.graph, self._interface.sizes)
        onnx_edits.flatten_inputs(model.graph, dict(variant.forms))
        onnx_edits.replace_initializers(model.graph, self._weights)
        onnx_edits.remove_initializers(model.graph, variant.overridden)
        if not variant.tied:
            onnx_edits.untie_dimensions(model.graph)
        return model
