"""Makes a model's step, and proves it against the model itself before anything is compiled."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache, PreTrainedModel

from tessera_tvm.base.errors import ExportError, TesseraError
from tessera_tvm.base.options import require
from tessera_tvm.base.tensors import to_numpy, to_torch
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.generation.paged_cache import PagedCache, page_shape
from tessera_tvm.generation.tracing.calling import (
    decoder_prefix,
    logits_of,
    sample_source,
    sample_tokens,
    takes_positions,
)
from tessera_tvm.generation.tracing.interception import private_copy, unsupported_model
from tessera_tvm.generation.tracing.probing import Attention, Recording, measure
from tessera_tvm.generation.tracing.step import Step

_SHORTEST, _USUAL, _LONGEST = 8, 1 << 15, 1 << 17  # limits of a sequence's length
_LIMIT_NAMES = "max_target_positions", "max_position_embeddings", "max_seq_len"


def proven_step(model: PreTrainedModel, max_length: int | None) -> tuple[Step, int]:
    """Returns the step, and the most tokens for which it computes what the model does."""
    if model.training:
        raise unsupported_model("it is in training mode", "call model.eval() first")
    with torch.no_grad(), _as_refusal():
        *longer, shortest = _lengths(model, max_length)
        for length in longer:
            try:
                with _as_refusal():
                    return _checked_step(model, length), length
            except ExportError:
                continue
        return _checked_step(model, shortest), shortest


def _lengths(model: PreTrainedModel, max_length: int | None) -> list[int]:
    """Returns the limits to try. Only a table of position embeddings sets a hard one."""
    config = model.config.get_text_config(decoder=True)
    stated = next((n for x in _LIMIT_NAMES if (n := getattr(config, x, None) or 0) > 0), None)
    is_open = stated is None or getattr(config, "rope_parameters", None)
    if max_length is not None:
        limit = max(stated or 0, _LONGEST) if is_open else stated
        fits = isinstance(max_length, Integral) and _SHORTEST <= max_length <= limit
        require(fits, "max_length", max_length, f"this model takes {_SHORTEST} to {limit} tokens")
        return [int(max_length)]
    first = min(stated or _USUAL, _LONGEST)
    halves = [first >> n for n in range(1, first.bit_length()) if first >> n >= 2048]
    return [*([_USUAL] if is_open and first < _USUAL else []), first, *halves]


@contextmanager
def _as_refusal() -> Iterator[None]:
    """Reports a failure in the model's code, which has met a call that it was not written for."""
    try:
        yield
    except TesseraError:
        raise
    except Exception as error:
        text = f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]
        refusal = unsupported_model(f"it fails with a cache of only keys and values ({text})")
        refusal.where = ""
        refusal.place(locations.of_exception(error))
        raise refusal from error


def _checked_step(model: PreTrainedModel, max_length: int) -> Step:
    kinds = getattr(model.config.get_text_config(decoder=True), "layer_types", None) or ()
    try:
        with _as_refusal():
            attention = measure(model, max_length)
    except ExportError as error:
        usual = {"full_attention", "sliding_attention", "chunked_attention"}
        if unusual := set(kinds) - usual:
            raise unsupported_model(f"it has layers of the type {min(unusual)}") from error
        raise
    step = Step(model, attention, model.dtype)
    _check_farthest_token(step, attention)
    _check_two_sequences(step, private_copy(model, is_intercepted=False))
    return step


def _is_close(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = (x.float().nan_to_num(neginf=0) for x in (found, expected))
    allowed = 2e-4 if dtype.itemsize > 2 else 0.1
    return bool((found - expected).abs().max() <= allowed * expected.abs().max())


def _check_farthest_token(step: Step, attention: Attention) -> None:
    """Checks that `positions` tells the model all that it would read from a long cache."""
    recording, length = Recording(), torch.tensor(attention.max_length)
    step.run(recording, sample_tokens(step.model, 1), length[None] - 1, torch.tensor([0]), length)
    for found, expected in zip(recording.calls, attention.farthest, strict=True):
        pairs = (found.query, expected.query), (found.key[-1], expected.key[-1])
        if not all(_is_close(*pair, step.dtype) for pair in pairs):
            raise unsupported_model(
                f"it reads positions from the length of its cache, within {int(length)} tokens",
                "a smaller max_length may work",
            )


def _check_two_sequences(step: Step, model: PreTrainedModel) -> None:
    """Feeds two sequences side by side in two steps, and compares the logits with the model's."""
    tokens = sample_tokens(model, 7), sample_tokens(model, 5).flip(0)
    states = sample_source(model, 9)
    sources = [] if states is None else states.split([5, 4])
    rows = itertools.zip_longest(tokens, sources)
    expected = [logits_of(model, x, torch.arange(len(x)), source) for x, source in rows]
    run = _runner(step, len(tokens), sources)
    for parts in ((slice(0, 4), slice(0, 2)), (slice(4, 7), slice(2, 5))):
        positions = torch.cat([torch.arange(x.start, x.stop) for x in parts])
        logits = run([x[part] for x, part in zip(tokens, parts, strict=True)], positions)
        right = torch.cat([x[part] for x, part in zip(expected, parts, strict=True)])
        if not _is_close(logits, right[1:], step.dtype):
            raise unsupported_model("it remembers more of earlier tokens than keys and values")


def _runner(
    step: Step, count: int, sources: Sequence[Tensor]
) -> Callable[[Sequence[Tensor], Tensor], Tensor]:
    """Returns a function that feeds `count` sequences, and gives all logits but the first."""
    cache, source_cache = (empty_cache(step, is_cross=x) for x in (False, bool(sources)))
    sequences, encoded = ([x.add() for _ in range(count)] for x in (cache, source_cache))
    if sources:
        entries = step.source_entries(torch.cat(list(sources)))
        source_cache.append(encoded, list(map(len, sources)), to_numpy(entries))

    def run(tokens: Sequence[Tensor], positions: Tensor) -> Tensor:
        counts = list(map(len, tokens))
        arrays = [cache.pool, cache.table(sequences, counts)]
        arrays += [source_cache.pool, source_cache.table(encoded, counts)]
        inputs = torch.cat(list(tokens)), positions, torch.arange(1, len(positions))
        pool, table, *source = map(to_torch, arrays)
        results = step(*inputs, pool, table, positions.max() + 1, *source)
        cache.append(sequences, counts, to_numpy(results["entries"]))
        return results["logits"]

    return run


def ignores_padding(step: Step, model: PreTrainedModel) -> bool:
    """Whether leaving out a prompt's padding gives what the model gives with its own cache."""
    model, prefix = private_copy(model, is_intercepted=False), decoder_prefix(model)
    tokens, source, mask = sample_tokens(model, 4), sample_source(model, 5), torch.arange(4) > 0
    positions = (torch.arange(4) - int(takes_positions(model))).clamp(min=0)
    cache = (
        DynamicCache() if source is None else EncoderDecoderCache(DynamicCache(), DynamicCache())
    )
    with torch.no_grad(), _as_refusal():
        for part in (slice(0, 3), slice(3, 4)):
            more = {"cache": cache, f"{prefix}attention_mask": mask[None, : part.stop].long()}
            expected = logits_of(model, tokens[part], positions[part], source, **more)
        found = _runner(step, 1, [] if source is None else [source])([tokens[1:]], positions[1:])
    return _is_close(found[-1:], expected, step.dtype)


def empty_cache(step: Step, *, is_cross: bool) -> PagedCache:
    dtype = str(step.dtype).removeprefix("torch.")
    return PagedCache(page_shape(step.shapes(is_cross=is_cross)), dtype)


def neutral_token_types(model: PreTrainedModel) -> frozenset[str]:
    """Returns the arguments that give each token a type, and that do nothing if all are zero."""
    names = [x for x in inspect.signature(model.forward).parameters if x.endswith("token_type_ids")]
    if not names or model.config.is_encoder_decoder:
        return frozenset()
    model, tokens = private_copy(model, is_intercepted=False), sample_tokens(model, 4)
    with torch.no_grad(), _as_refusal():
        plain, zeros = logits_of(model, tokens, None, None), torch.zeros_like(tokens)[None]
        typed = {name: logits_of(model, tokens, None, None, **{name: zeros}) for name in names}
    return frozenset(
        name for name, logits in typed.items() if _is_close(logits, plain, torch.float32)
    )
