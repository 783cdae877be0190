"""`Completion`, which is one prompt's answer as a generator makes it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from tessera_tvm.generation.sampling import Sampler, Sampling

FinishReason = Literal["stop", "length", "cancelled", "error"]


class Completion:
    """The answer to a prompt, which grows by one token in each `Generator.step`.

    Its `finish_reason` is None while it runs, and then "stop", "length", "cancelled" or "error".
    """

    def __init__(
        self, prompt: Sequence[int], limit: int, sampling: Sampling, seed: int | None
    ) -> None:
        self.finish_reason: FinishReason | None = None if limit else "length"
        self._sampler, self._limit = Sampler(sampling, prompt, seed), limit
        self._unread = np.array(prompt, np.int64)  # the tokens that the model has yet to see

    @property
    def tokens(self) -> list[int]:
        """The new tokens so far, with the one that stopped it."""
        return self._sampler.new_tokens.copy()

    def cancel(self) -> None:
        """Ends the completion before the next step. Any thread may call this."""
        self.finish_reason = self.finish_reason or "cancelled"

    def __repr__(self) -> str:
        return f"<Completion of {len(self.tokens)} tokens, {self.finish_reason or 'running'}>"

    def _extend(self, scores: np.ndarray) -> int:
        token = self._sampler.choose(scores)
        self._unread = np.array([token], np.int64)
        if token in self._sampler.sampling.stop:
            self.finish_reason = "stop"
        elif len(self._sampler.new_tokens) == self._limit:
            self.finish_reason = "length"
        return token
