"""The cache that `transformers` sees: the rows of a padded batch, as sequences in pages.

Padding is never computed or stored. Rows with one prompt, as beams have, share its pages.
"""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import to_numpy, to_torch
from tessera_tvm.generation.decoder import Decoder, Feed
from tessera_tvm.generation.paged_cache import CachedSequence, PagedCache
from tessera_tvm.generation.steps import Steps

# The last decoder that each model finished with. Using its memory again saves page faults.
_idle: weakref.WeakKeyDictionary[Steps, list[Decoder]] = weakref.WeakKeyDictionary()
_MAX_IDLE_BYTES = 1 << 29


def refusal(what: str, where: str, hint: str) -> LaunchError:
    message = f"an accelerated model cannot generate with {what}"
    return LaunchError(message, code="E_LAUNCH_INVALID_ARGUMENT", where=where, hints=hint)


def _retire(idle: list[Decoder], decoder: Decoder) -> None:
    caches = [x for x in (decoder.cache, decoder.sources) if x]
    for cache in caches:
        cache.clear()
    if sum(x.pool.nbytes for x in caches) <= _MAX_IDLE_BYTES:
        idle[:] = [decoder]


class BatchCache(Cache):
    """Holds a `generate` call's keys and values. A later call on that model can continue it."""

    is_compileable, is_croppable, offloading = False, True, False  # type: ignore[assignment]

    def __init__(self, steps: Steps) -> None:
        self.steps, idle = steps, _idle.setdefault(steps, [])
        try:
            self._decoder = idle.pop()
        except IndexError:
            self._decoder = Decoder(steps.step)
        weakref.finalize(self, _retire, idle, self._decoder)
        self.reset()

    def reset(self) -> None:
        for cache in filter(None, (self._decoder.cache, self._decoder.sources)):
            cache.clear()
        self._sequences: list[CachedSequence] = []
        self._sources: list[CachedSequence] = []  # by row, if the model has an encoder
        self._is_real = np.ones((0, 0), bool)  # by row and column, false for padding
        self._extent = 0
        self._dense: dict[bool, DynamicCache] = {}
        self._source_keys: tuple[list[CachedSequence], Tensor] = [], torch.empty(0)

    def __deepcopy__(self, memo: dict[int, Any]) -> BatchCache:
        """A copy has pages of its own, and belongs to the same model."""
        memo |= {id(x): x for x in (self.steps, self.steps.step)}
        twin = object.__new__(BatchCache)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def __repr__(self) -> str:
        return f"<BatchCache of {len(self._sequences)} rows and {self.get_seq_length()} tokens>"

    def __len__(self) -> int:
        return len(self.steps.shapes)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._is_real.shape[1]

    def activate_past_recording(self, **_: object) -> None:
        """Does nothing, since pages keep every token."""

    def update(self, *_: object, **__: object) -> Any:
        hint = "continue it with the accelerated model that returned it"
        raise refusal("its cache in another model", "cache", hint)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        parents = beam_idx.tolist()
        self._sequences = self._decoder.cache.reorder(self._sequences, parents)
        self._sources = [self._sources[n] for n in parents] if self._sources else []
        self._is_real, self._dense = self._is_real[parents], {}

    def batch_select_indices(self, indices: Tensor) -> None:
        self.reorder_cache(torch.arange(len(self._sequences))[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(len(self._sequences)).repeat_interleave(repeats))

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise refusal("a positive number in crop", "crop", "give -n to remove n tokens")
        self._is_real, self._dense = self._is_real[:, : tokens_to_remove or None], {}
        for sequence, length in zip(self._sequences, self._is_real.sum(1).tolist(), strict=True):
            self._decoder.cache.truncate(sequence, length)

    @property
    def needs_sources(self) -> bool:
        return bool(self.steps.project_source) and not self._sources

    def set_sources(self, states: Tensor, mask: Tensor | None) -> None:
        """Stores cross-attention's keys and values, once for each run of equal rows."""
        pages, project = self._decoder.sources, self.steps.project_source
        assert pages and project
        is_real = np.ones(states.shape[:2], bool)
        if mask is not None and self.steps.obeys_source_mask and not mask.all():
            if mask.shape != is_real.shape or not mask.any(1).all():
                what = "a mask that hides a whole row, or is not as long as the encoder's output"
                raise refusal(what, "attention_mask", "generate for one input at a time")
            is_real = to_numpy(mask) != 0
        firsts = [
            n
            for n in range(len(states))
            if not n or (is_real[n] != is_real[n - 1]).any() or not states[n].equal(states[n - 1])
        ]
        rows = [
            x if x.size == y.size else x[y]
            for x, y in ((to_numpy(states[n]), is_real[n]) for n in firsts)
        ]
        sources = [pages.add() for _ in rows]
        entries = project(rows[0] if len(rows) == 1 else np.concatenate(rows))
        pages.append(sources, [len(row) for row in rows], entries)
        self._sources = [
            sources[n - 1] for n in np.searchsorted(firsts, range(len(states)), "right")
        ]

    def advance(
        self,
        tokens: np.ndarray,
        mask: np.ndarray | None,
        positions: np.ndarray | None,
        keep: int,
        with_queries: bool,
    ) -> np.ndarray:
        """Adds columns of tokens, and returns the logits of the last `keep`, or zeros for padding.

        `mask` covers the cached columns too. `with_queries` is as in `Decoder.feed`.
        """
        (batch, count), seen = tokens.shape, self.get_seq_length()
        is_real = self._checked_mask(mask, batch, count)
        is_new = is_real[:, seen:]
        if positions is None:
            if self.steps.takes_positions and not is_real.all():
                raise refusal("padding but no position_ids", "position_ids", "pass them too")
            positions = np.arange(seen, seen + count)
        positions = np.broadcast_to(positions, tokens.shape).astype(np.int64)
        if count > 1 and (tokens[:, :-1] == self.steps.skipped_token).any():
            what = "the padding token inside the decoder's prompt, for this architecture"
            raise refusal(what, "decoder_input_ids", "generate for one input at a time")
        extent = max(int(positions.max()) + 1, self._extent * self.steps.extent_only_grows)

        sources: Sequence[CachedSequence | None] = self._sources or [None for _ in range(batch)]
        kept = is_new[:, -keep:].sum(1).tolist()
        rows = zip(tokens.astype(np.int64), positions, kept, sources, strict=True)
        if not is_new.all():
            rows = (
                (x[real], y[real], *more) for (x, y, *more), real in zip(rows, is_new, strict=True)
            )  # type: ignore[assignment]
        run = partial(self._decoder.feed, extent=extent, with_queries=with_queries)
        if self._sequences:
            logits = run([Feed(x, *row) for x, row in zip(self._sequences, rows, strict=True)])
        else:
            logits = self._start(list(rows), run)
        self._is_real, self._extent, self._dense = is_real, extent, {}
        if len(logits) == batch * keep:
            return logits.reshape(batch, keep, -1)
        padded = np.zeros((batch, keep, logits.shape[1]), logits.dtype)
        padded[is_new[:, -keep:]] = logits
        return padded

    def _start(
        self, rows: Sequence[tuple[Any, ...]], run: Callable[[list[Feed]], np.ndarray]
    ) -> np.ndarray:
        """Runs each distinct prompt once. A row holds the fields of a `Feed`, but its sequence."""
        pages, feeds, numbers, parents = self._decoder.cache, [], {}, []  # type: ignore[var-annotated]
        for row in rows:
            key = row[0].tobytes(), row[1].tobytes(), *row[2:]
            if key not in numbers:
                numbers[key] = len(feeds)
                feeds.append(Feed(pages.add(), *row))
            parents.append(numbers[key])
        logits = run(feeds)
        self._sequences = pages.reorder([x.sequence for x in feeds], parents)
        if len(feeds) == len(rows):
            return logits
        parts = np.split(logits, np.cumsum([x.keep for x in feeds]))
        return np.concatenate([parts[n] for n in parents])

    def _checked_mask(self, mask: np.ndarray | None, batch: int, count: int) -> np.ndarray:
        seen, where = self.get_seq_length(), "attention_mask"
        is_real = np.ones((batch, seen + count), bool) if mask is None else mask != 0
        if is_real.shape != (batch, seen + count):
            what = f"a mask of shape {list(is_real.shape)}"
            raise refusal(
                what, where, f"give one of {[batch, seen + count]}, for all tokens so far"
            )
        if self._sequences and not np.array_equal(is_real[:, :seen], self._is_real):
            what = "other rows or padding than its cache was filled with"
            raise refusal(what, where, "keep them as they were, or start without a cache")
        if not self.steps.ignores_padding and not is_real.all():
            what = "padding, which changes this architecture's results"
            raise refusal(what, where, "generate for one prompt at a time")
        if mask is not None and not is_real[:, -1].all():
            if not is_real.any(1).all():
                hint = "give each row a token; leave out prefill_chunk_size for a padded batch"
                raise refusal("a row that is all padding so far", where, hint)
            raise refusal("padding on the right", where, 'set tokenizer.padding_side = "left"')
        if seen + count > self.steps.gapless_beyond and (is_real[:, :-1] > is_real[:, 1:]).any():
            what = "masked tokens between others, since it has a window or a position bias"
            raise refusal(what, where, "leave those tokens out, and pad on the left")
        if seen + count > (window := self.steps.stray_window):
            what = f"over {window} tokens, since its config has a window that its layers ignore"
            raise refusal(what, "sliding_window", "set model.config.sliding_window = None")
        return is_real

    def source_keys(self) -> Tensor:
        """Returns cross-attention's keys in float32, as (row, layer, head, key, feature)."""
        if self._source_keys[0] != self._sources:
            layers: list[Any] = self.cross_attention_cache.layers
            keys = torch.stack([layer.keys for layer in layers], 1)
            self._source_keys = self._sources, keys.float()
        return self._source_keys[1]

    @property
    def layers(self) -> list[Any]:  # type: ignore[override]
        return self.self_attention_cache.layers

    @property
    def self_attention_cache(self) -> DynamicCache:
        """A copy of the keys and values in the library's own form, with zeros for padding."""
        return self._as_dense(is_cross=False)

    @property
    def cross_attention_cache(self) -> DynamicCache:
        """The same for cross-attention, with each row's padding at its end."""
        return self._as_dense(is_cross=True)

    def _as_dense(self, is_cross: bool) -> DynamicCache:
        if is_cross not in self._dense:
            pages, sequences, is_real = self._decoder.cache, self._sequences, self._is_real
            if is_cross:
                pages, sequences = self._decoder.sources or pages, self._sources
                lengths = np.array([x.length for x in sequences], int)
                is_real = np.arange(lengths.max(initial=0)) < lengths[:, None]
            shapes = self.steps.source_shapes if is_cross else self.steps.shapes
            self._dense[is_cross] = _dense_cache(pages, sequences, is_real, shapes)
        return self._dense[is_cross]


def _dense_cache(
    pages: PagedCache,
    sequences: Sequence[CachedSequence],
    is_real: np.ndarray,
    shapes: Sequence[tuple[int, int, int]],
) -> DynamicCache:
    entries = np.zeros((*is_real.shape, pages.pool[0, :, 0].size), pages.pool.dtype)
    for row, sequence in enumerate(sequences):
        entries[row, is_real[row]] = pages.read(sequence)
    parts = iter(to_torch(entries).split([n * size for n, *sizes in shapes for size in sizes], 2))
    return DynamicCache(
        [
            tuple(next(parts).unflatten(2, (heads, size)).transpose(1, 2) for size in sizes)
            for heads, *sizes in shapes
        ]
    )
