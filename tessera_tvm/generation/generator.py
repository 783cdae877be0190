"""`Generator`, which makes text with a compiled step and needs NumPy alone."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Iterator
from numbers import Integral
from typing import Any

import numpy as np

from tessera_tvm.base.errors import LaunchError, NumericsError, OptionError
from tessera_tvm.base.options import check_number
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.generation.completion import Completion
from tessera_tvm.generation.contiguous import ContiguousDecoder
from tessera_tvm.generation.decoder import Decoder
from tessera_tvm.generation.sampling import Sampling
from tessera_tvm.runtime.model import CompiledModel


class Generator:
    """Generates text with a key-value cache, which each token is written to once.

    `generate`, `feed` and `rewind` work on the generator's own sequence. `add` and `step` run any
    number of others together. Calls from several threads take turns.
    """

    def __init__(self, model: CompiledModel) -> None:
        """Takes another generator's `model`, or a saved one that `tessera.load` has opened."""
        kind = ContiguousDecoder if ContiguousDecoder.accepts(model) else Decoder
        self._decoder: Any = kind(model)  # the two kinds have their own classes of sequence
        self.model, self.max_length = model, int(self._decoder.max_length)
        self.sampling = Sampling.from_stored(model._artifact.generation)
        self._own = self._decoder.cache.add()
        self._changes = 0  # lets an iterator from `generate` notice that its sequence is gone
        self._sequences: dict[Completion, Any] = {}  # those that hold a part of the cache
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, object]:
        """Lets a copy or a pickle continue from the same place, with a cache of its own."""
        with self._lock:
            state = {name: value for name, value in vars(self).items() if name != "_lock"}
            return copy.deepcopy(state, {id(self.model): self.model})

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    @property
    def position(self) -> int:
        """The length of the generator's own sequence."""
        return self._own.length

    def rewind(self, position: int = 0) -> None:
        """Forgets the tokens from `position` on."""
        with self._lock:
            if not isinstance(position, Integral) or not 0 <= position <= self.position:
                message, hint = f"cannot rewind to {position!r}", f"use 0 to {self.position}"
                raise OptionError(message, where="position", hints=hint)
            self._decoder.cache.truncate(self._own, int(position))
            self._changes += 1

    def feed(self, tokens: object) -> np.ndarray:
        """Adds tokens to the sequence, and returns the logits for the next token."""
        with self._lock:
            (logits,) = self._decoder.run([(self._own, self._ids(tokens, self.position))])
            self._changes += 1
            return logits

    def generate(
        self, prompt: object, max_new_tokens: int = 128, *, seed: int | None = None, **sampling: Any
    ) -> Iterator[int]:
        """Starts the sequence again, and yields its next tokens.

        It ends after an end token, or when the sequence has `max_length` tokens.

        Args:
            seed: Makes sampling repeat.
            sampling: Settings that replace the model's, which are in `self.sampling`: `stop`,
                `min_new_tokens`, `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`,
                `presence_penalty`, `frequency_penalty`, `no_repeat_ngram_size`, `suppress_tokens`.
        """
        completion = self._completion(prompt, max_new_tokens, seed, sampling)

        def tokens(logits: np.ndarray, changes: int) -> Iterator[int]:
            while not completion.finish_reason:
                yield completion._extend(completion._sampler.scores(logits))
                if completion.finish_reason:
                    return
                with self._lock:
                    if changes != self._changes:
                        raise LaunchError(
                            "the generator has gone on to another sequence",
                            code="E_LAUNCH_INVALID_ARGUMENT",
                            where="generate",
                            hints="finish one before the next, or run several with add and step",
                        )
                    logits, changes = self.feed(completion._unread), self._changes

        with self._lock:
            self.rewind()
            return tokens(self.feed(completion._unread), self._changes)

    def add(
        self, prompt: object, max_new_tokens: int = 128, *, seed: int | None = None, **sampling: Any
    ) -> Completion:
        """Starts another sequence, which joins the next `step`. The arguments are `generate`'s."""
        completion = self._completion(prompt, max_new_tokens, seed, sampling)
        with self._lock:
            self._sequences[completion] = self._decoder.cache.add()
        return completion

    @property
    def running(self) -> list[Completion]:
        """The completions that have not finished, in the order in which they were added."""
        return [x for x in self._sequences.copy() if not x.finish_reason]

    def step(self) -> dict[Completion, int]:
        """Makes one more token for each running completion, all together, and returns those tokens.

        If it raises, no completion has changed, except that one whose logits were not finite ends.
        """
        with self._lock:
            try:
                scores = self._next_scores(self.running)
                return {completion: completion._extend(x) for completion, x in scores.items()}
            finally:
                for completion in [x for x in self._sequences if x.finish_reason]:
                    self._decoder.cache.free(self._sequences.pop(completion))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model. `Generator(tessera.load(path))` needs neither PyTorch nor TVM."""
        self.model.save(path)

    def _next_scores(self, running: list[Completion]) -> dict[Completion, np.ndarray]:
        work = [(self._sequences[x], x._unread) for x in running]
        lengths, scores = [sequence.length for sequence, _ in work], {}
        try:
            rows = self._decoder.run(work) if work else ()
            for completion, logits in zip(running, rows, strict=True):
                try:
                    scores[completion] = completion._sampler.scores(logits)
                except NumericsError:
                    completion.finish_reason = "error"
                    raise
        except BaseException:
            for (sequence, _), length in zip(work, lengths, strict=True):
                self._decoder.cache.truncate(sequence, length)
            raise
        return scores

    def _completion(
        self, prompt: object, max_new_tokens: int, seed: int | None, settings: dict[str, object]
    ) -> Completion:
        """Checks a request at once, so that a bad one cannot fail a step that others share."""
        check_number("max_new_tokens", max_new_tokens, 0, whole=True)
        sampling, ids = self.sampling.updated(**settings), self._ids(prompt, 0)
        if (wrong := ids[(ids < 0) | (ids >= self._decoder.vocabulary)]).size:
            raise LaunchError(
                f"the model has no token {wrong[0]}, but only 0 to {self._decoder.vocabulary - 1}",
                code="E_LAUNCH_INVALID_ARGUMENT",
                where="prompt",
                hints="use the model's own tokenizer",
            )
        limit = min(max_new_tokens, self.max_length - ids.size)
        return Completion(ids.tolist(), limit, sampling, seed)

    def _ids(self, tokens: object, position: int) -> np.ndarray:
        """Returns tokens as a flat array, after checking that they fit after `position` others."""
        try:
            ids = to_numpy(tokens)
        except ValueError:  # rows of different lengths
            ids = np.array(tokens, object)
        if ids.dtype.kind not in "iu" or not ids.size or ids.size != (ids.shape or (1,))[-1]:
            raise LaunchError(
                f"the tokens must be one sequence of integers, not {ids.dtype}{list(ids.shape)}",
                code="E_LAUNCH_INVALID_ARGUMENT",
                where="tokens",
                hints="give a list of token ids, or a tensor of one row",
            )
        if (total := position + ids.size) > self.max_length:
            raise LaunchError(
                f"{total} tokens are more than the {self.max_length} that the cache holds",
                where="tokens",
                hints="rewind, or compile with a larger max_length",
            )
        return ids.reshape(-1).astype(np.int64)
