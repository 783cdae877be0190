"""The `calibration` option for language models: sequences of tokens, or text that they sample."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.generation.decoder import Decoder, Feed
from tessera_tvm.runtime.calibration import Calibration, calibration_error, key_of
from tessera_tvm.runtime.model import CompiledModel

SAMPLE = "sample"

_SEQUENCES, _LENGTH = 32, 128  # of the text that a model samples
_HINT = f'give sequences of token ids, such as tokenizer(texts).input_ids, or "{SAMPLE}"'


@dataclass(frozen=True)
class TokenCalibration(Calibration):
    """Its `run` takes a step of generation. Without `sequences`, that samples its own."""

    sequences: tuple[np.ndarray, ...] = field(default=(), repr=False)


def check_tokens(given: object, first_token: int | None) -> TokenCalibration | None:
    """Validates the option. `first_token` is the one with which the model's texts may start."""
    if given is None or isinstance(given, TokenCalibration):
        return given
    if isinstance(given, str) and given == SAMPLE:
        return TokenCalibration(partial(sample_tokens, first_token), f"{SAMPLE} {first_token}")
    if not (sequences := tuple(_sequences(given))):
        raise calibration_error("there are no tokens to calibrate on", _HINT)
    return TokenCalibration(partial(_read, sequences), key_of(sequences), sequences)


def _sequences(given: object) -> Iterator[np.ndarray]:
    """Yields each sequence that has tokens. A tokenizer's result loses its padding."""
    masks = None
    if isinstance(given, Mapping) and "input_ids" in given:
        given, masks = given["input_ids"], given.get("attention_mask")
    is_scalar = getattr(given, "ndim", None) == 0
    if not isinstance(given, Iterable) or isinstance(given, str | Mapping) or is_scalar:
        raise calibration_error(f"calibration cannot be this {type(given).__name__}", _HINT)
    for n, sequence in enumerate(given):
        try:
            ids = to_numpy(sequence)
        except (TypeError, ValueError):  # rows of different lengths, or no numbers at all
            ids = np.array(None)
        if not ids.size:
            continue
        if ids.dtype.kind not in "iu" or not ids.ndim or ids.size != ids.shape[-1]:
            message = f"calibration sample {n + 1} is not one sequence of integers"
            raise calibration_error(message, _HINT)
        ids = ids.reshape(-1).astype(np.int64)
        if (ids := ids if masks is None else ids[to_numpy(masks[n]).reshape(-1) != 0]).size:
            yield ids


def pieces(sequences: Sequence[np.ndarray], length: int, vocabulary: int) -> list[np.ndarray]:
    """Checks the tokens, and cuts sequences that are longer than the model takes."""
    for ids in sequences:
        if (wrong := ids[(ids < 0) | (ids >= vocabulary)]).size:
            message = f"the model has no token {wrong[0]}, but only 0 to {vocabulary - 1}"
            raise calibration_error(message, "use the model's own tokenizer")
    return [ids[n : n + length] for ids in sequences for n in range(0, len(ids), length)]


def _read(sequences: Sequence[np.ndarray], step: CompiledModel) -> None:
    decoder = Decoder(step)
    for ids in pieces(sequences, decoder.max_length, decoder.vocabulary):
        sequence = decoder.cache.add()
        for start in range(0, len(ids), _LENGTH):  # the last layer sees only the kept tokens
            part = ids[start : start + _LENGTH]
            decoder.feed([Feed(sequence, part, np.arange(len(part)) + start, len(part))])
        decoder.cache.free(sequence)


def sample_tokens(first_token: int | None, step: CompiledModel) -> np.ndarray:
    """Returns rows of tokens that the model samples after random ones, with a fixed seed."""
    decoder, random = Decoder(step), np.random.default_rng(0)
    sequences = [decoder.cache.add() for _ in range(_SEQUENCES)]
    tokens = random.integers(
        decoder.vocabulary, size=(_SEQUENCES, min(_LENGTH, decoder.max_length))
    )
    has_first = first_token is not None and 0 <= first_token < decoder.vocabulary
    if has_first:  # some models need it, and others see it only in special places
        tokens[::2, 0] = first_token or 0
    for n in range(1, tokens.shape[1]):
        logits = decoder.run(list(zip(sequences, tokens[:, n - 1 : n], strict=True)))
        logits = np.nan_to_num(logits.astype(np.float32), copy=False)
        totals = np.exp(logits - logits.max(1, keepdims=True)).cumsum(1)
        drawn = (totals < random.random((_SEQUENCES, 1), np.float32) * totals[:, -1:]).sum(1)
        rows = slice(1, None, 2) if has_first and n == 1 else slice(None)
        tokens[rows, n] = drawn[rows]
    return tokens
