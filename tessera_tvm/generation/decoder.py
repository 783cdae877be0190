"""Runs a compiled step of generation over a paged cache. It needs NumPy alone.

A step takes the new `tokens` of several sequences one after another, their `positions`, the indices
of the tokens whose logits are `wanted`, and a cache's `pool` and `table`. It returns their
`logits`, and the new tokens' `entries` for the cache. Some steps take more:

- `extent` is the length from which a model derives its rotary frequencies.
- `source_pool` and `source_table` follow it, and hold the keys and values of an encoder's output.
  Such a step also returns the wanted tokens' `queries` for those keys.

The signature bounds the tokens of one call by `count`, and those of a sequence by `rows`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from tessera_tvm.base.errors import LaunchError, OptionError
from tessera_tvm.generation.paged_cache import CachedSequence, PagedCache
from tessera_tvm.runtime.model import CompiledModel

_INPUTS = {"tokens", "positions", "wanted", "pool", "table"}


@dataclass(slots=True)
class Feed:
    """New tokens for one sequence. Logits are computed for the last `keep` of them."""

    sequence: CachedSequence
    tokens: np.ndarray  # in int64, like the positions
    positions: np.ndarray
    keep: int = 1
    source: CachedSequence | None = None  # what cross-attention reads, in `Decoder.sources`


class Decoder:
    """A step and its cache. One thread may use it at a time, and many may share one `model`."""

    def __init__(self, model: CompiledModel) -> None:
        if not self.accepts(model):
            message = f"{model!r} is not a generator's model"
            raise OptionError(message, hints="use compile_generator")
        signature = model.signature
        inputs = {spec.name: spec for spec in signature.inputs}
        limits = {symbol.name: symbol.high or 0 for symbol in signature.symbols}

        def cache_for(name: str) -> PagedCache:
            page = [size for size in inputs[name].shape if isinstance(size, int)]
            return PagedCache(page, inputs[name].dtype)

        self.model, self.max_length, self._chunk = model, limits["rows"], limits["count"]
        self.vocabulary = cast(int, signature.outputs[0].shape[-1])
        self.cache = cache_for("pool")
        self.sources = cache_for("source_pool") if "source_pool" in inputs else None
        self._has_extent = "extent" in inputs

    @staticmethod
    def accepts(model: object) -> bool:
        """Whether `model` is a compiled step."""
        if not isinstance(model, CompiledModel):
            return False
        symbols = {x.name for x in model.signature.symbols}
        return {x.name for x in model.signature.inputs} >= _INPUTS and symbols >= {"count", "rows"}

    def run(self, new: Sequence[tuple[CachedSequence, np.ndarray]]) -> np.ndarray:
        """Adds tokens to sequences, and returns the logits that follow each one's last token."""
        feeds = [Feed(x, ids, np.arange(x.length, x.length + len(ids))) for x, ids in new]
        return self.feed(feeds)

    def feed(
        self, feeds: Sequence[Feed], extent: int | None = None, *, with_queries: bool = False
    ) -> np.ndarray:
        """Adds tokens to sequences, and returns the kept logits. A failure changes no sequence.

        Without an `extent`, each sequence's own length decides its rotary frequencies.
        `with_queries` puts cross-attention's queries after each row of logits.
        """
        lengths = [x.sequence.length for x in feeds]
        ends = [length + len(x.tokens) for length, x in zip(lengths, feeds, strict=True)]
        if max(ends) > self.max_length:
            raise LaunchError(
                f"{max(ends)} tokens are more than the {self.max_length} that a sequence can have",
                where="max_length",
                hints="use fewer tokens, or compile with a larger max_length if the model allows",
            )
        groups = [(feeds, extent or 0)]
        if self._has_extent and extent is None:
            groups = [([x], end) for x, end in zip(feeds, ends, strict=True)]
        if (total := sum(ends) - sum(lengths)) > self._chunk:
            self.cache.reserve(total)
        try:
            calls = ((x, n) for group, n in groups for x in _chunks(group, self._chunk))
            parts = [self._step(*call, with_queries) for call in calls]
        except BaseException:
            for feed, length in zip(feeds, lengths, strict=True):
                if feed.sequence.length > length:
                    self.cache.truncate(feed.sequence, length)
            raise
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _step(self, feeds: Sequence[Feed], extent: int, with_queries: bool) -> np.ndarray:
        sequences, counts = [x.sequence for x in feeds], [len(x.tokens) for x in feeds]
        ends = zip(feeds, itertools.accumulate(counts), strict=True)
        wanted = [index for x, end in ends for index in range(end - x.keep, end)]
        arrays = [(x.tokens, x.positions) for x in feeds]
        inputs = [*(map(np.concatenate, zip(*arrays, strict=True)) if feeds[1:] else arrays[0])]
        inputs += np.array(wanted or [0]), self.cache.pool, self.cache.table(sequences, counts)
        if self._has_extent:
            inputs.append(np.array(extent))
        if self.sources:  # neighbours with one source share a row, so that it is read once
            runs = itertools.groupby(feeds, lambda x: x.source)
            rows = [(source, sum(len(x.tokens) for x in run)) for source, run in runs]
            inputs += self.sources.pool, self.sources.table(*zip(*rows, strict=True))
        results = self.model(*inputs)
        self.cache.append(sequences, counts, results["entries"])
        logits = results["logits"]
        return (np.hstack([logits, results["queries"]]) if with_queries else logits)[: len(wanted)]


def _chunks(feeds: Sequence[Feed], size: int) -> Iterator[list[Feed]]:
    """Cuts the feeds into calls of at most `size` tokens."""
    chunk: list[Feed] = []
    room = size
    for feed in feeds:
        while (later := len(feed.tokens) - room) > 0:
            sequence, tokens, positions = feed.sequence, feed.tokens, feed.positions
            kept_now = max(feed.keep - later, 0)
            yield [*chunk, Feed(sequence, tokens[:room], positions[:room], kept_now, feed.source)]
            feed = Feed(
                sequence, tokens[room:], positions[room:], feed.keep - kept_now, feed.source
            )
            chunk, room = [], size
        chunk.append(feed)
        room -= len(feed.tokens)
        if not room:
            yield chunk
            chunk, room = [], size
    if chunk:
        yield chunk
