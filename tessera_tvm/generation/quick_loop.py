"""Shortens the slow parts of the generation loop of `transformers`, and keeps every result's bits.

With a compiled model, the passes that the loop makes over the whole vocabulary can take as long as
the model does.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.generation import logits_process as library

_BLOCK = 128  # tokens

# For each processor that only bans some tokens: which ones it bans after a sequence of some length.
_BANS: dict[type, Callable[[Any, int], Tensor | None]] = {
    library.MinLengthLogitsProcessor: lambda x, length: (
        x.eos_token_id if length < x.min_length else None
    ),
    library.MinNewTokensLengthLogitsProcessor: lambda x, length: (
        x.eos_token_id if length - x.prompt_length_to_skip < x.min_new_tokens else None
    ),
    library.SuppressTokensAtBeginLogitsProcessor: lambda x, length: (
        x.begin_suppress_tokens if length == x.begin_index else None
    ),
    library.SuppressTokensLogitsProcessor: lambda x, _: x.suppress_tokens,
}


class _QuickProcessors(library.LogitsProcessorList):
    """Bans tokens by their index, where the library searches the vocabulary for them."""

    def __call__(self, input_ids: Any, scores: Any, **more: Any) -> Any:
        is_own = False  # whether `scores` is a copy that nothing else has seen
        for processor in self:
            if (bans := _BANS.get(type(processor))) is None or scores.dtype != torch.float32:
                alone = library.LogitsProcessorList([processor])
                scores, is_own = alone(input_ids, scores, **more), False
            elif (banned := bans(processor, input_ids.shape[-1])) is not None:
                scores, is_own = scores if is_own else scores.clone(), True
                ids = banned.numpy().astype(np.int64).ravel()
                scores.numpy()[..., ids[(ids >= 0) & (ids < scores.shape[-1])]] = -np.inf
        return scores


class QuickLoop:
    """Goes before `GenerationMixin` among the bases of a class."""

    def _get_logits_processor(self, *args: Any, **named: Any) -> library.LogitsProcessorList:
        return _QuickProcessors(super()._get_logits_processor(*args, **named))  # type: ignore[misc]

    def _get_top_k_continuations(
        self, accumulated_log_probs: Tensor, **named: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Lets beam search choose among only the tokens that have a chance."""
        choose = functools.partial(super()._get_top_k_continuations, **named)  # type: ignore[misc]
        scores = accumulated_log_probs.numpy().reshape(named["batch_size"], named["num_beams"], -1)
        tokens = None if named["do_sample"] else _contenders(scores, named["beams_to_keep"])
        if tokens is None:
            return choose(accumulated_log_probs)
        best, sequences, beams = choose(torch.from_numpy(scores.take(tokens, 2)).flatten(1))
        chosen = sequences.numpy()[:, :, named["cur_len"]]
        chosen[...] = tokens[chosen]
        return best, sequences, beams


def _contenders(scores: np.ndarray, count: int) -> np.ndarray | None:
    """Returns tokens that include each row's best `count`, of scores that are (row, beam, token).

    Returns None if the best have ties, whose order depends on all the scores.
    """
    best = scores.max(1)
    peaks = np.maximum.reduceat(best, np.arange(0, best.shape[1], _BLOCK), axis=1)
    if peaks.shape[1] <= count or np.isnan(peaks).any():
        return None
    floor = np.partition(peaks, -count - 1, axis=1)[:, -count - 1, None]
    if not np.isfinite(floor).all():
        return None
    tokens = np.flatnonzero((best >= floor).any(0))
    top = np.sort(scores.take(tokens, 2).reshape(len(scores), -1))[:, -count - 1 :]
    return None if (top[:, 1:] == top[:, :-1]).any() else tokens


@functools.cache
def _openmp_setter() -> Callable[[int], object] | None:
    """Finds the function that sets the calling thread's limit. `torch.set_num_threads` sets all."""
    try:
        return ctypes.CDLL(
            str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so")
        ).omp_set_num_threads
    except (OSError, AttributeError):
        return None


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """Keeps PyTorch's workers asleep. After each operator they would spin on the model's cores."""
    setter, before = _openmp_setter() or (lambda _: None), torch.get_num_threads()
    setter(1)
    try:
        yield
    finally:
        setter(before)
