"""Makes `SentenceTransformer.encode` and `CrossEncoder.predict` skip the work on padding.

A batch is padded to its longest sentence. Here its rows are sorted by length and run in groups,
each cut to its own length. That gives the same answer only if no layer lets padding reach a real
token, so it is done only for the architectures and the modules that are listed below.
"""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from torch import nn

from tessera_tvm.base.scopes import scoped
from tessera_tvm.integrations.huggingface.copying import plain_class
from tessera_tvm.integrations.huggingface.modules import Accelerated, engine_of

# In these, tokens meet only in masked attention, and nothing depends on the padded length.
IGNORE_PADDING = "albert bert camembert distilbert electra mpnet roberta xlm_roberta".split()  # noqa: SIM905
_PER_TOKEN = (nn.Linear, nn.Embedding, nn.LayerNorm, nn.Dropout, nn.ModuleList, nn.Identity)
_ACTIVATIONS = ("torch.nn.modules.activation", "transformers.activations")
_HEADS = (Pooling, Dense, Normalize)
_LIBRARY_MODELS = (SentenceTransformer, CrossEncoder)
_TOKENS, _LABELS = ("input_ids", "attention_mask", "token_type_ids"), ("modality", "prompt_length")

_CALL_COST = 16  # in tokens: a call reads every weight, however few tokens it has
_MAX_TOKENS = 1024  # in one call, so that the activations stay in cache

_wanted: ContextVar[str | None] = ContextVar("wanted", default=None)  # the one result that is read
_tokenizing = threading.RLock()  # a tokenizer keeps its padding and truncation as state


class AcceleratedSentenceModel(Accelerated):
    """A `SentenceTransformer` or a `CrossEncoder`, compiled whole with its pooling and heads."""

    def is_traced(self, attribute: str) -> bool:
        if attribute.startswith("_similarity") or attribute == "activation_fn":
            return False
        is_setting = self.original_class in _LIBRARY_MODELS and attribute in vars(self)
        return attribute == "module_kwargs" or not is_setting

    def preprocess(self, *args: object, **kwargs: object) -> object:
        with _tokenizing:
            return super().preprocess(*args, **kwargs)  # type: ignore[misc]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name = _wanted.get()
        if name and (lengths := self._lengths(*args, **kwargs)) is not None:
            return {name: self._in_groups(args[0], lengths, name)}
        return self.forward(*args, **kwargs)

    def _lengths(self, features: Mapping[str, Any], **kwargs: object) -> np.ndarray | None:
        """Returns the length of each row, or None unless its padding can be cut off."""
        is_text = "attention_mask" in features and features.keys() <= {*_TOKENS, *_LABELS}
        if not (is_text and kwargs.keys() <= {"task"}):
            return None
        if not engine_of(self).derived(self, _ignores_padding):
            return None
        mask = features["attention_mask"].numpy()
        lengths = mask.sum(1)
        is_padded_right = np.array_equal(mask, np.arange(mask.shape[1]) < lengths[:, None])
        return lengths if is_padded_right and lengths.all() else None

    def _in_groups(self, features: Mapping[str, Any], lengths: np.ndarray, name: str) -> object:
        order, results = np.argsort(lengths, kind="stable"), []
        tokens = {key: features[key][order] for key in _TOKENS if key in features}
        labels = {key: features[key] for key in _LABELS if key in features}
        if not any(isinstance(x, Pooling) and not x.include_prompt for x in self.children()):
            labels.pop("prompt_length", None)  # or each prompt would be compiled
        for rows in groups(lengths[order].tolist()):
            length = lengths[order[rows][-1]]
            group = {key: x[rows, :length] for key, x in tokens.items()} | labels
            results.append(engine_of(self).run(self, _result, (group, name), {}))
        return torch.cat(results)[np.argsort(order)]


def _result(model: nn.Module, features: dict[str, object], name: str) -> torch.Tensor:
    return model.forward(dict(features))[name]


def groups(lengths: Sequence[int]) -> list[slice]:
    """Cuts ascending lengths into the runs that cost the least, in padded tokens and in calls."""
    costs, starts = [0], [0]
    for end, length in enumerate(lengths, 1):
        possible = range(max(0, end - max(1, _MAX_TOKENS // length)), end)
        cost, start = min((costs[x] + (end - x) * length + _CALL_COST, x) for x in possible)
        costs.append(cost)
        starts.append(start)
    found, end = [], len(lengths)
    while end:
        found.append(slice(starts[end], end))
        end = starts[end]
    return found[::-1]


def _ignores_padding(model: nn.Module, _: object) -> bool:
    """Whether every module is one of those through which padding cannot reach the result."""
    first: Any
    first, *rest = model.children()
    if type(first) is not Transformer or any(type(x) not in _HEADS for x in rest):
        return False
    if first.transformer_task not in ("feature-extraction", "sequence-classification"):
        return False
    files = {f"transformers.models.{x}.modeling_{x}" for x in IGNORE_PADDING}
    files |= {*_ACTIVATIONS, CrossEncoder.__module__}
    return all(type(x) in _PER_TOKEN or type(x).__module__ in files for x in first.model.modules())


def entry_points(original: type) -> dict[str, Callable[..., object]]:
    """Returns a class's `encode` or `predict`, changed to say which result it reads."""
    if original not in _LIBRARY_MODELS:  # a subclass may read anything
        return {}
    method = getattr(original, "predict" if original is CrossEncoder else "encode")
    signature = inspect.signature(method)

    @functools.wraps(method)
    def run(*args: Any, **kwargs: Any) -> object:
        given = dict(zip(signature.parameters, args, strict=False)) | kwargs
        name = "scores" if original is CrossEncoder else "sentence_embedding"
        with scoped(_wanted, name if given.get("output_value", name) == name else None):
            return method(*args, **kwargs)

    return {method.__name__: run}


def make_traceable(model: nn.Module) -> None:
    """Replaces the one step of `Pooling` that branches on a tensor's values."""
    for pooling in (x for x in model.modules() if plain_class(x) is Pooling):
        vars(pooling)["_exclude_prompt_from_mask"] = _without_prompt


def _without_prompt(mask: torch.Tensor, prompt_length: int) -> torch.Tensor:
    first_token = mask.int().argmax(1, keepdim=True)
    positions = torch.arange(mask.shape[1], device=mask.device)
    return mask.masked_fill(positions < first_token + prompt_length, 0)
