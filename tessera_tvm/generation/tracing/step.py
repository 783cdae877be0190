"""The modules that are compiled: a step of the decoder, and cross-attention's keys and values.

Both run the model's own code, with its attention replaced. What a module does not return is dead
code, so each keeps only the weights that it needs.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from tessera_tvm.frontends.torch.paged_attention import entries_of, paged_attention
from tessera_tvm.generation.tracing import positions as position_hooks
from tessera_tvm.generation.tracing.calling import (
    logits_of,
    sample_source,
    sample_tokens,
    takes_positions,
)
from tessera_tvm.generation.tracing.interception import (
    AttentionCall,
    Handler,
    intercepted,
    private_copy,
)
from tessera_tvm.generation.tracing.probing import SOURCE_TOKENS, Attention, Layer

_BIAS_FEATURES = 16  # one holds a key's bias, and the others keep vectors whole

Shape = tuple[int, int, int]  # the heads of keys and values, and the sizes of both


@dataclass(frozen=True)
class _Inputs:
    """What the hooks inside the model read during one call."""

    positions: Tensor
    wanted: Tensor
    extent: Tensor


_inputs: ContextVar[_Inputs] = ContextVar("step inputs")


def _shape(layer: Layer) -> Shape:
    if layer.key_bias is None:
        return layer.kv_heads, layer.key_size, layer.value_size
    return layer.key_bias.shape[1], layer.key_size + _BIAS_FEATURES, layer.value_size


def _select_rows(_: object, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return arguments[0].index_select(1, _inputs.get().wanted), *arguments[1:]


class Step(torch.nn.Module):
    """Computes one step for the tokens of several sequences. `decoder.py` describes its inputs."""

    def __init__(self, model: PreTrainedModel, attention: Attention, dtype: torch.dtype) -> None:
        """`dtype` is that of the cached keys and values."""
        super().__init__()
        self.model = model = private_copy(model, is_intercepted=True)
        self.layers, self.by_pattern, self.dtype = attention.layers, attention.by_pattern, dtype
        self.has_extent = any(position_hooks.changing_rotaries(model))
        self._token, self._source = sample_tokens(model, 1), sample_source(model, SOURCE_TOKENS)
        self._keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
        head = model.get_output_embeddings()
        self._selects_rows = self._keeps_logits or head is not None
        if head is not None and not self._keeps_logits:
            head.register_forward_pre_hook(_select_rows)
        if not takes_positions(model):
            position_hooks.feed_positions(
                model, lambda: _inputs.get().positions, attention.max_length
            )
        position_hooks.feed_extent(model, lambda: _inputs.get().extent)
        self.training = False

    def shapes(self, *, is_cross: bool) -> list[Shape]:
        """Returns what each layer keeps in one of the two caches."""
        return [_shape(layer) for layer in self.layers if layer.is_cross == is_cross]

    def run(
        self,
        handler: Handler,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor,
        extent: Tensor | None = None,
        source: Tensor | None = None,
    ) -> Tensor:
        """Returns the logits of the wanted tokens, with `handler` in the place of attention."""
        more = {"logits_to_keep": wanted} if self._keeps_logits else {}
        extent = torch.tensor(1) if extent is None else extent
        source = self._source if source is None else source
        token = _inputs.set(_Inputs(positions, wanted, extent))
        try:
            with intercepted(handler, by_pattern=self.by_pattern):
                logits = logits_of(self.model, tokens, positions, source, **more)
        finally:
            _inputs.reset(token)
        return logits if self._selects_rows else logits.index_select(0, wanted)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor,
        pool: Tensor,
        table: Tensor,
        extent: Tensor | None = None,
        source_pool: Tensor | None = None,
        source_table: Tensor | None = None,
    ) -> dict[str, Tensor]:
        layers, new, queries = iter(self.layers), list[Tensor](), list[Tensor]()
        offsets, source_offsets = (
            itertools.accumulate((n * (k + v) for n, k, v in self.shapes(is_cross=x)), initial=0)
            for x in (False, True)
        )

        def attend(call: AttentionCall) -> Tensor:
            layer, query, key, value = next(layers), call.query, call.key, call.value
            options = {"scale": layer.scale, "softcap": call.softcap, "sinks": call.sinks}
            query = query.to(value.dtype)
            if layer.is_cross:
                queries.append(query.flatten(1).index_select(0, wanted) * layer.scale)
                cached = source_pool, source_table, next(source_offsets)
                options |= {"kv_heads": layer.kv_heads, "value_size": layer.value_size}
                return paged_attention(query, None, None, *cached, causal=False, **options)  # type: ignore[arg-type]
            key = key.to(value.dtype)
            if layer.key_bias is not None:
                query, key, value = _with_key_bias(query, key, value, layer, positions)
            new.extend((key, value))
            options |= {"window": layer.window, "chunk": layer.chunk, "bias": layer.bias}
            return paged_attention(query, key, value, pool, table, next(offsets), **options)  # type: ignore[arg-type]

        logits = self.run(attend, tokens, positions, wanted, extent)
        results = {"logits": logits, "entries": entries_of(new, self.dtype)}
        return results | ({"queries": torch.cat(queries, 1)} if queries else {})

    def source_entries(self, states: Tensor) -> Tensor:
        """Returns cross-attention's entries for the encoder's output, which is (token, feature)."""
        layers, new = iter(self.layers), list[Tensor]()

        def keep(call: AttentionCall) -> Tensor:
            if next(layers).is_cross:
                new.extend((call.key, call.value))
            return call.value.new_zeros(*call.query.shape[:2], call.value.shape[2])

        zero = torch.zeros(1, dtype=torch.int64)
        self.run(keep, self._token, zero, zero, source=states)
        return entries_of(new, self.dtype)


class SourceEntries(torch.nn.Module):
    """`Step.source_entries` as a module, whose layers have the same paths as in the step."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.model, self._compute, self.training = step.model, step.source_entries, False

    def forward(self, states: Tensor) -> Tensor:
        return self._compute(states)


def _with_key_bias(
    query: Tensor, key: Tensor, value: Tensor, layer: Layer, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Adds a feature whose product is the key's bias, so that the cache keeps it with the key."""
    assert layer.key_bias is not None
    key, value = (x.repeat_interleave(query.shape[1] // layer.kv_heads, 1) for x in (key, value))
    bias = F.embedding(positions, layer.key_bias)[..., None].to(key.dtype)
    query = F.pad(query, (0, _BIAS_FEATURES), value=1 / layer.scale)
    return query, torch.cat([key, F.pad(bias, (0, _BIAS_FEATURES - 1))], 2), value
