"""Chooses a sequence's next token from its logits, with NumPy alone.

The settings have the meanings that `transformers` gives them, and apply in the same order. The
random numbers are NumPy's.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence, Set
from dataclasses import asdict, dataclass, fields, replace
from numbers import Integral
from typing import Any

import numpy as np

from tessera_tvm.base.errors import ArtifactError, NumericsError
from tessera_tvm.base.options import check_names, check_number, require

_VERSION = 1
_FIRST_CANDIDATES = 64  # top-p sorts this many tokens first, which is usually enough


@dataclass(frozen=True)
class Sampling:
    """Says how tokens are chosen, and which end a sequence. The defaults change nothing."""

    stop: tuple[int, ...] = ()
    min_new_tokens: int = 0
    temperature: float = 0.0  # at 0, the likeliest token is taken
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        for name in ("stop", "suppress_tokens"):
            object.__setattr__(self, name, _token_ids(name, getattr(self, name)))
        for name in ("min_new_tokens", "top_k", "no_repeat_ngram_size"):
            check_number(name, getattr(self, name), 0, whole=True)
        check_number("temperature", self.temperature, 0)
        for name in ("top_p", "min_p"):
            value = check_number(name, getattr(self, name), 0)
            require(value <= 1, name, value, "give a probability, from 0 to 1")
        penalty = check_number("repetition_penalty", self.repetition_penalty, 0)
        require(penalty > 0, "repetition_penalty", penalty, "give 1 for none, or more to penalize")
        for name in ("presence_penalty", "frequency_penalty"):
            check_number(name, getattr(self, name), -100)

    def updated(self, **changes: object) -> Sampling:
        """Returns a copy with other settings. One that is None keeps its value."""
        check_names(changes, [field.name for field in fields(self)])
        given = {name: value for name, value in changes.items() if value is not None}
        return replace(self, **given)  # type: ignore[arg-type]

    def stored(self) -> dict[str, object]:
        """Returns the settings in the form that an artifact's header has for them."""
        plain = {name: np.array(value).tolist() for name, value in asdict(self).items()}
        return {"version": _VERSION, "sampling": plain}

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Sampling:
        """Reads what `stored` returned. An artifact without it has no defaults of its own."""
        if (version := stored.get("version", _VERSION)) != _VERSION:
            raise ArtifactError(
                f"the generator's defaults are of version {version}, and not {_VERSION}",
                where="the artifact's header",
                hints="upgrade Tessera, or compile the generator again",
            )
        return cls().updated(**stored.get("sampling", {}))


def _token_ids(name: str, given: object) -> tuple[int, ...]:
    ids = set(given) if isinstance(given, Set) else set(np.array(given, object).ravel())
    ids.discard(None)  # as a tokenizer gives for a special token that it lacks
    are_ids = all(isinstance(token, Integral) and int(token) >= 0 for token in ids)
    require(are_ids, name, given, "give token ids, not their text")
    return tuple(sorted(map(int, ids)))


class Sampler:
    """Chooses the tokens of one sequence, and remembers them for the penalties."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], seed: int | None) -> None:
        if seed is not None:
            check_number("seed", seed, 0, whole=True)
        self.sampling, self.new_tokens = sampling, list[int]()
        self._prompt, self._random = list(prompt), np.random.default_rng(seed)

    def choose(self, scores: np.ndarray) -> int:
        """Takes the next token, given its `scores`."""
        if self.sampling.temperature:
            tokens, weights = candidates(scores, self.sampling)
            token = int(self._random.choice(tokens, p=weights / weights.sum()))
        else:
            token = int(scores.argmax())
        self.new_tokens.append(token)
        return token

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """Returns the logits after the penalties, with minus infinity for a banned token."""
        sampling, scores = self.sampling, logits.astype(np.float32)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = _within(self._prompt + self.new_tokens, scores)
            old = scores[seen]
            scores[seen] = np.where(old < 0, old * penalty, old / penalty)
        if self.new_tokens and (sampling.presence_penalty or sampling.frequency_penalty):
            seen, counts = np.unique(self.new_tokens, return_counts=True)
            scores[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if banned := self._banned():
            scores[_within(banned, scores)] = -np.inf
        if not math.isfinite(highest := scores.max()):
            raise NumericsError(
                f"no token can be chosen, since the highest score is {highest}",
                code="E_NAN_INF",
                phase="run",
                where=f"position {len(self._prompt) + len(self.new_tokens)}",
                hints="check the weights and their dtype, and that some token is not suppressed",
            )
        return scores

    def _banned(self) -> list[int]:
        sampling, size = self.sampling, self.sampling.no_repeat_ngram_size
        banned = list(sampling.suppress_tokens)
        if len(self.new_tokens) < sampling.min_new_tokens:
            banned += sampling.stop
        if 0 < size <= len(self._prompt) + len(self.new_tokens):
            history = np.array(self._prompt + self.new_tokens)
            ngrams = np.lib.stride_tricks.sliding_window_view(history, size)
            banned += list(ngrams[(ngrams[:, :-1] == ngrams[-1, 1:]).all(1), -1])
        return banned


def _within(tokens: Sequence[int], scores: np.ndarray) -> np.ndarray:
    """Leaves out the ids that have no score, as some of a model's input tokens may not."""
    ids = np.array(tokens, np.int64)
    return ids[ids < scores.size]


def candidates(scores: np.ndarray, sampling: Sampling) -> tuple[np.ndarray, np.ndarray]:
    """Returns the tokens that top-k, top-p and min-p leave, and their relative probabilities."""
    tokens = np.arange(scores.size)
    if 0 < sampling.top_k < scores.size:  # tokens that tie with the last are kept
        tokens = np.flatnonzero(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k])
    with np.errstate(over="ignore"):  # a tiny temperature gives minus infinity
        weights = np.exp((scores[tokens].astype(np.float64) - scores.max()) / sampling.temperature)
    if sampling.top_p < 1:
        kept = _nucleus(weights, sampling.top_p * weights.sum())
        tokens, weights = tokens[kept], weights[kept]
    likely = weights >= sampling.min_p
    return tokens[likely], weights[likely]


def _nucleus(weights: np.ndarray, mass: float) -> np.ndarray:
    """Returns the places of the fewest weights that sum to `mass`, without sorting them all."""
    count = _FIRST_CANDIDATES
    while True:
        count = min(count, weights.size)
        top = np.sort(np.argpartition(weights, -count)[-count:])
        top = top[np.argsort(-weights[top], kind="stable")]
        sums = np.cumsum(weights[top])
        if sums[-1] >= mass or count == weights.size:
            return top[: np.searchsorted(sums, mass) + 1]
        count *= 16
