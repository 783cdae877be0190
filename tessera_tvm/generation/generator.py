"""Generates text with a compiled step and a cache of keys and values."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterator, Set
from numbers import Integral, Real

import numpy as np

from tessera_tvm.base.errors import LaunchError, OptionError
from tessera_tvm.base.tensors import numpy_dtype, to_numpy
from tessera_tvm.runtime.model import CompiledModel

_CHUNK = 512  # the most tokens in one call, which bounds the mask and the intermediate values
_WHOLE_NUMBER = "give a whole number, 0 or more"


class Generator:
    """Generates one sequence at a time. For several at once, give each a generator of one `model`.

    The cache is written once for each token, and attention reads it where it is.
    """

    def __init__(self, model: CompiledModel) -> None:
        """Takes another generator's `model`, or a saved one that `tessera.load` has opened."""
        signature = getattr(model, "signature", None)
        limits = {symbol.name: symbol.high for symbol in signature.symbols} if signature else {}
        if not signature or set(limits) != {"count", "past"}:
            message = f"{model!r} is not a generator's model"
            raise OptionError(message, hints="use compile_generator")
        self.model, self.max_length, self.position = model, limits["count"] or 0, 0
        self._changes = 0  # lets an iterator from `generate` notice that its sequence is gone
        layers = signature.inputs[1:]
        shape = len(layers), self.max_length, *(n for n in layers[0].shape if isinstance(n, int))
        self._cache = np.empty(shape, numpy_dtype(layers[0].dtype))  # untouched pages cost nothing

    def __getstate__(self) -> tuple[CompiledModel, np.ndarray]:
        """Lets a copy or a pickle continue from the same position, with a cache of its own."""
        return self.model, self._cache[:, : self.position]

    def __setstate__(self, saved: tuple[CompiledModel, np.ndarray]) -> None:
        model, cache = saved
        Generator.__init__(self, model)
        self.position = cache.shape[1]
        self._cache[:, : self.position] = cache

    def rewind(self, position: int = 0) -> None:
        """Forgets the tokens from `position` on."""
        if not isinstance(position, Integral) or not 0 <= position <= self.position:
            raise OptionError(f"cannot rewind to {position!r}", hints=f"use 0 to {self.position}")
        self.position, self._changes = int(position), self._changes + 1

    def feed(self, tokens: object) -> np.ndarray:
        """Adds tokens to the sequence, and returns the logits for the next token."""
        try:
            ids = to_numpy(tokens)
        except ValueError:  # rows of different lengths
            ids = np.array(tokens, object)
        if ids.dtype.kind not in "iu" or not ids.size or ids.size != (ids.shape or (1,))[-1]:
            raise LaunchError(
                f"the tokens must be one sequence of integers, not {ids.dtype}{list(ids.shape)}",
                code="E_LAUNCH_INVALID_ARGUMENT",
                hints="give a list of token ids, or a tensor of one row",
            )
        ids, end = ids.reshape(-1).astype(np.int64), self.position
        if end + ids.size > self.max_length:
            raise LaunchError(
                f"{end + ids.size} tokens are more than the {self.max_length} that the cache holds",
                hints="rewind, or compile with a larger max_length",
            )
        for first in range(0, ids.size, _CHUNK):
            logits, new = self.model(ids[first : first + _CHUNK], *self._cache[:, :end])
            self._cache[:, end : end + new.shape[1]] = new
            end += new.shape[1]
        self.position = end  # only now, so that a failure leaves the sequence as it was
        self._changes += 1
        return logits

    def generate(
        self,
        prompt: object,
        max_new_tokens: int = 128,
        *,
        stop: int | Collection[int] | None = None,
        temperature: float = 0.0,
        seed: int | None = None,
    ) -> Iterator[int]:
        """Starts a new sequence, and yields its next tokens, greedily or sampled at a temperature.

        Generation ends after a token in `stop`, or when the sequence has `max_length` tokens.
        """
        if not isinstance(max_new_tokens, Integral) or max_new_tokens < 0:
            raise OptionError(f"max_new_tokens cannot be {max_new_tokens!r}", hints=_WHOLE_NUMBER)
        if not isinstance(temperature, Real) or not 0 <= temperature < math.inf:
            raise OptionError(f"the temperature cannot be {temperature!r}", hints="give 0 or more")
        stops = set(stop) if isinstance(stop, Set) else set(np.array(stop, object).ravel()) - {None}
        if not all(isinstance(token, Integral) for token in stops):
            raise OptionError(f"stop cannot be {stop!r}", hints="give token ids, not their text")
        if seed is not None and (not isinstance(seed, Integral) or seed < 0):
            raise OptionError(f"the seed cannot be {seed!r}", hints=_WHOLE_NUMBER)
        self.rewind()
        first_logits, random = self.feed(prompt), np.random.default_rng(seed)
        count = min(max_new_tokens, self.max_length - self.position)

        def tokens(logits: np.ndarray, changes: int) -> Iterator[int]:
            for left in reversed(range(count)):
                if temperature:  # the argmax of logits plus Gumbel noise samples their softmax
                    noise = random.gumbel(size=logits.shape)
                    logits = logits.astype(np.float64) / temperature + noise
                yield (token := int(logits.argmax()))
                if token in stops or not left:
                    return
                if changes != self._changes:
                    raise LaunchError(
                        "the generator has gone on to another sequence",
                        code="E_LAUNCH_INVALID_ARGUMENT",
                        hints="finish one before the next, or make a Generator(model) for each",
                    )
                logits, changes = self.feed(token), self._changes

        return tokens(first_logits, self._changes)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model. `Generator(tessera.load(path))` needs neither PyTorch nor TVM."""
        self.model.save(path)
