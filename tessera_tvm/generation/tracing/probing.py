"""Measures each attention of a model: its shape, scale, window and position bias.

The model is shown one token, after a cache that only claims to hold many. What it adds to that
token's scores tells which earlier tokens it sees, and how it weighs their distance. A config is not
asked, since some architectures ignore what theirs says.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from tessera_tvm.generation.tracing.calling import logits_of, sample_source, sample_tokens
from tessera_tvm.generation.tracing.interception import (
    AttentionCall,
    intercepted,
    private_copy,
    unsupported_model,
)

SOURCE_TOKENS = 3  # no probe has this length, so it tells cross-attention from self-attention
_LENGTHS = (2, 7, 64, 512, 4096)
_ROUNDING = 4e-7  # of a few operations in float32


@dataclass(frozen=True)
class Layer:
    """One attention, in the terms of `paged_attention`."""

    kv_heads: int
    key_size: int
    value_size: int
    scale: float
    is_cross: bool = False
    window: int = 0
    chunk: int = 0
    bias: Tensor | None = None
    key_bias: Tensor | None = None  # (position, head), for a bias that distance does not decide


@dataclass
class Recording:
    """Keeps a model's attention calls, and answers each with the last token's values."""

    calls: list[AttentionCall] = field(default_factory=list)

    def __call__(self, call: AttentionCall) -> Tensor:
        self.calls.append(call)
        return call.value[-1:].repeat_interleave(call.query.shape[1] // call.value.shape[1], 1)


@dataclass(frozen=True)
class Attention:
    """What the probes found out about a model, for sequences of up to `max_length` tokens."""

    layers: Sequence[Layer]
    by_pattern: bool
    max_length: int
    farthest: Sequence[AttentionCall]  # the calls for the token at the last position


class _ClaimedCache(DynamicCache):
    """Claims to hold `past` tokens, whose keys and values are those of the new token."""

    def __init__(self, past: int) -> None:
        super().__init__()
        self._past = past

    def update(self, keys: Tensor, values: Tensor, *_: object, **__: object) -> tuple[Tensor, ...]:  # type: ignore[override]
        return tuple(x.expand(*x.shape[:-2], self._past + 1, -1) for x in (keys, values))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return self._past + query_length, 0


def _probe(
    model: PreTrainedModel, length: int, by_pattern: bool, product: float = 0.0, **more: object
) -> list[AttentionCall]:
    """Returns the attention calls for the last token of a sequence of `length`."""
    source, recording, claimed = sample_source(model, SOURCE_TOKENS), Recording(), length - 1
    if source is None:
        more |= {"cache": _ClaimedCache(claimed), "attention_mask": torch.ones(1, length).long()}
    else:
        more["cache"] = EncoderDecoderCache(_ClaimedCache(claimed), DynamicCache())
    with intercepted(recording, by_pattern=by_pattern, with_masks=True, product=product):
        logits_of(model, sample_tokens(model, 1), torch.tensor([claimed]), source, **more)
    return recording.calls


def measure(model: PreTrainedModel, max_length: int) -> Attention:
    """Describes a model's attention, or refuses what `paged_attention` cannot compute."""
    model = private_copy(model, is_intercepted=True)
    lengths = sorted({*(n for n in _LENGTHS if n < max_length), max_length - 1, max_length})
    by_pattern = not _probe(model, lengths[0], by_pattern=False)
    ones = _probe(model, lengths[0], by_pattern, product=1.0) if by_pattern else []
    probes = [_probe(model, length, by_pattern) for length in lengths]
    if not probes[0]:
        raise unsupported_model("it has no attention")
    if len(set(map(len, probes))) > 1:
        raise unsupported_model("it attends in other ways as a sequence grows")
    chunk = getattr(model.config.get_text_config(decoder=True), "attention_chunk_size", None)
    layers = []
    for number, calls in enumerate(zip(*probes, strict=True)):
        first, rows = calls[0], [_added_scores(call) for call in calls]
        scale = _measured_scale(first, ones[number]) if first.scale is None else first.scale
        layer = Layer(*first.key.shape[1:], first.value.shape[2], scale)  # type: ignore[call-arg,arg-type]
        if [len(call.key) for call in calls] == lengths:
            layers.append(_with_bias(_with_window(layer, rows, chunk), rows, first.query.shape[1]))
        elif not model.config.is_encoder_decoder or len(first.key) != SOURCE_TOKENS:
            raise unsupported_model("its attention does not keep one key for each token")
        elif any(row.diff().any() for row in rows):
            raise unsupported_model("its cross-attention has a position bias")
        else:
            layers.append(replace(layer, is_cross=True))
    return Attention(layers, by_pattern, max_length, probes[-1])


def obeys_source_mask(model: PreTrainedModel, by_pattern: bool) -> bool:
    """Whether `attention_mask` has any effect on the model's cross-attention."""
    mask = (torch.arange(SOURCE_TOKENS) < 1).long()[None]
    calls = _probe(private_copy(model, is_intercepted=True), 2, by_pattern, attention_mask=mask)
    return any(_added_scores(x).isinf().any() for x in calls if len(x.key) == SOURCE_TOKENS)


def stray_window(model: PreTrainedModel, layers: Sequence[Layer]) -> float:
    """Returns the config's window if the model ignores it, or else infinity.

    The library's cache still drops the keys outside it, though a prompt sees them all.
    """
    cache = DynamicCache(config=model.config.get_text_config(decoder=True))
    sliding: list[Any] = [x for x in cache.layers if getattr(x, "is_sliding", False)]
    windows = [x.sliding_window for x in sliding]
    is_obeyed = len(windows) <= sum(bool(x.window or x.chunk) for x in layers)
    return torch.inf if is_obeyed else min(windows)


def _added_scores(call: AttentionCall) -> Tensor:
    """Returns what is added to the scores, as (head or 1, key). Hidden keys have minus infinity."""
    total = torch.zeros(1, len(call.key))
    for term in call.terms:
        term = term.reshape(-1, term.shape[-1])
        if not term.is_floating_point():
            total = total.masked_fill(term == 0, -torch.inf)
        else:
            total = total + term.masked_fill(term < torch.finfo(term.dtype).min / 2, -torch.inf)
    return total


def _measured_scale(zeros: AttentionCall, ones: AttentionCall) -> float:
    """Finds the scale from the scores for products of 0 and 1, and undoes its rounding."""
    scale = float((_added_scores(ones) - _added_scores(zeros))[0, -1])
    usual, rounding = ones.query.shape[2] ** -0.5, 8 * torch.finfo(ones.query.dtype).eps
    return next((x for x in (1.0, usual) if abs(scale - x) < rounding), scale)


def _with_window(layer: Layer, rows: Sequence[Tensor], chunk: int | None) -> Layer:
    """Finds the window or the chunks that hide the same keys as the model does at each length."""

    def fits(row: Tensor, window: int, chunk: int) -> bool:
        length = row.shape[1]
        seen = (length - 1) % chunk + 1 if chunk else window or length
        return bool((row.isfinite() == (torch.arange(length) >= length - seen)).all())

    seen = int(rows[-1][0].isfinite().sum())
    for candidate in ((0, 0), (seen, 0), (0, chunk or 0)):
        if all(fits(row, *candidate) for row in rows):
            return replace(layer, window=candidate[0], chunk=candidate[1])
    raise unsupported_model("its attention mask is not causal, sliding or chunked")


def _with_bias(layer: Layer, rows: Sequence[Tensor], heads: int) -> Layer:
    """Tabulates the position bias by distance, or else by the key's position."""
    # Adding one number to all of a query's scores changes nothing.
    by_distance = [(row - row[:, -1:]).flip(1) for row in rows]
    table = torch.zeros_like(rows[-1])
    for row in reversed(by_distance):  # a short sequence's bias has been rounded the least
        table[:, : row.shape[1]] = row.where(row.isfinite(), table[:, : row.shape[1]])
    if not table.any() and not any(row.nan_to_num(neginf=0).any() for row in by_distance):
        return layer

    def agrees(row: Tensor, expected: Tensor, largest: Tensor) -> bool:
        error = (row - expected[:, : row.shape[1]]).nan_to_num(neginf=0).abs()
        return bool((error <= _ROUNDING * largest.nan_to_num(neginf=0).abs().amax(1, True)).all())

    if all(agrees(x, table, row) for x, row in zip(by_distance, rows, strict=True)):
        changes = table.diff().any(0).nonzero()  # the last entry serves all greater distances
        reach = int(changes.max()) + 1
        bias = F.pad(table[:, : reach + 1].flip(1), (0, reach)).expand(heads, -1)
        return replace(layer, bias=bias.contiguous())
    if rows[-1].isfinite().all() and all(agrees(row, rows[-1], row) for row in rows):
        return replace(layer, key_bias=rows[-1].expand(heads, -1).T.contiguous())
    raise unsupported_model("its position bias depends on more than the distance between tokens")
