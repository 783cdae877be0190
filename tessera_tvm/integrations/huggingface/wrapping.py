"""Makes the accelerated copy of a model, which owns its weights, and copies and pickles of that."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import Module
from transformers import GenerationMixin

from tessera_tvm.generation.accelerated import CompiledGeneration
from tessera_tvm.generation.steps import compile_steps
from tessera_tvm.integrations.huggingface import copying
from tessera_tvm.integrations.huggingface.engine import Engine
from tessera_tvm.integrations.huggingface.modules import Accelerated, compiled_members, engine_of
from tessera_tvm.integrations.huggingface.read_only import ReadOnlyTable, ReadOnlyTensor


def accelerated(model: Module, options: Mapping[str, Any], path: str = "") -> Module:
    """Returns an accelerated copy of a model, or the submodule of that copy at `path`."""
    weights: list[ReadOnlyTensor] = []

    def owned(tensor: torch.Tensor, name: str) -> ReadOnlyTensor:
        values = tensor.plain if isinstance(tensor, ReadOnlyTensor) else tensor.detach().clone()
        weights.append(ReadOnlyTensor.of(values, name, isinstance(tensor, torch.nn.Parameter)))
        return weights[-1]

    with torch.inference_mode(False):
        copies = copying.copy_tree(model, _class_of, owned)
    root = copies[model]
    for name, module in root.named_modules():
        own = vars(module)
        own.update({x: ReadOnlyTable(own[x], x, name) for x in copying.TABLES if x in own})
        own["training"] = False
    if _is_sentence_model(type(root)):
        from tessera_tvm.integrations.huggingface import sentences

        sentences.make_traceable(root)
    engine = Engine(root, weights, options)
    for module in copies.values():
        vars(module)[copying.ENGINE] = engine
    return root.get_submodule(path)


def _is_sentence_model(kind: type) -> bool:
    library = sys.modules.get("sentence_transformers")
    return bool(library) and issubclass(kind, (library.SentenceTransformer, library.CrossEncoder))  # type: ignore[union-attr]


def _class_of(module: Module) -> type[Module]:
    return _class_for(copying.plain_class(module))  # type: ignore[arg-type]


@functools.cache
def _class_for(original: type[Module]) -> type[Module]:
    """Derives a class with the name of `original`, by which libraries recognize a model."""
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = names | compiled_members(original)
    members |= {"original_class": original, "__reduce_ex__": _reduce, "__deepcopy__": _deepcopy}
    mixin: type[Accelerated] = Accelerated
    if _is_sentence_model(original):
        from tessera_tvm.integrations.huggingface import sentences

        mixin = sentences.AcceleratedSentenceModel
        members |= sentences.entry_points(original)
    made = type(original.__name__, (mixin,) if original is Module else (mixin, original), members)
    if not issubclass(original, GenerationMixin):
        return made
    steps = property(lambda self: engine_of(self).derived(self, compile_steps))
    return type(original.__name__, (CompiledGeneration, made), names | {"_tessera_steps": steps})


def _reduce(module: Module, _: int) -> tuple[Callable[..., Module], tuple[object, ...]]:
    """A pickle holds the ordinary model, and finds its compiled code in the cache."""
    engine = engine_of(module)
    plain = copying.plain_copies(engine.root)[engine.root]
    return accelerated, (plain, engine.options, engine.paths[module])


def _deepcopy(module: Module, _: object) -> Module:
    """A copy has its own config and attributes, and shares the weights, which cannot change."""
    engine = engine_of(module)
    return accelerated(engine.root, engine.options, engine.paths[module])
