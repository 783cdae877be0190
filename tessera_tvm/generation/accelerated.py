"""Makes the `generate` of a `transformers` model run compiled steps.

The library's own loop chooses the tokens, so all of its options keep their meaning. Only the calls
that it makes to the model are ours.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast, Seq2SeqLMOutput

from tessera_tvm.base.tensors import to_numpy, to_torch
from tessera_tvm.generation.batch_cache import BatchCache, refusal
from tessera_tvm.generation.cross_weights import cross_weights
from tessera_tvm.generation.quick_loop import QuickLoop, one_torch_thread
from tessera_tvm.generation.steps import Steps

if TYPE_CHECKING:
    from transformers import GenerationConfig

_ORIGINAL = "use the original model for that"
_REFUSED_OPTIONS = "output_hidden_states", "assistant_early_exit", "use_mtp"

# The model whose `generate` is running in this thread, and the steps with which that call started.
_generating: ContextVar[tuple[object, Any]] = ContextVar("generating", default=(None, None))


class CompiledGeneration(QuickLoop):
    """Goes before a model's own class, among the bases of a class that has `_tessera_steps`.

    `forward` runs the steps if it is given a cache, asked for one, or called by `generate`.
    """

    _tessera_steps: Steps

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.forward = _with_steps(cls.forward)  # type: ignore[attr-defined]

    def generate(self: Any, *args: Any, **named: Any) -> Any:
        if named.get("cache_implementation") == "paged":
            raise refusal("continuous batching", "cache_implementation", "leave it out")
        token = _generating.set((self, self._tessera_steps))
        try:
            with one_torch_thread():
                return super().generate(*args, **named)  # type: ignore[misc]
        finally:
            _generating.reset(token)

    def init_continuous_batching(self, *_: object, **__: object) -> None:
        hint = "call generate, or use tessera.compile_generator"
        raise refusal("continuous batching", "generate_batch", hint)

    def _validate_generation_mode(self, mode: object, config: GenerationConfig, *more: Any) -> None:
        if config.output_attentions and not getattr(config, "return_token_timestamps", False):
            raise refusal("output_attentions", "output_attentions", _ORIGINAL)
        for name in _REFUSED_OPTIONS:
            if getattr(config, name, None):
                raise refusal(name, name, _ORIGINAL)
        if config.cache_implementation == "quantized":
            raise refusal("a quantized cache", "cache_implementation", "leave it out")
        super()._validate_generation_mode(mode, config, *more)  # type: ignore[misc]

    def _prepare_text_encoder_decoder_kwargs_for_generation(
        self, generation_config: GenerationConfig, **named: Any
    ) -> dict[str, Any]:
        """Word timestamps need none of the encoder's attention weights."""
        named["generation_config"] = config = copy.copy(generation_config)
        config.output_attentions = False
        return super()._prepare_text_encoder_decoder_kwargs_for_generation(**named)  # type: ignore[misc]

    def _prepare_cache_for_generation(
        self, generation_config: GenerationConfig, model_kwargs: dict[str, Any], *_: object
    ) -> None:
        if model_kwargs.get("cache") is None and generation_config.use_cache is not False:
            model_kwargs["cache"] = BatchCache(_steps_of(self))

    def _supports_logits_to_keep(self) -> bool:
        return True

    def _reorder_cache(self, cache: BatchCache | None, beam_idx: Tensor) -> BatchCache | None:
        if cache is not None:
            cache.reorder_cache(beam_idx)
        return cache


def _steps_of(model: Any) -> Steps:
    generating, steps = _generating.get()
    return steps if generating is model else model._tessera_steps


def _with_steps(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `forward` and keeps its signature, from which `generate` learns what to pass."""
    names = list(inspect.signature(forward).parameters)[1:]

    @functools.wraps(forward)
    def dispatch(self: Any, *args: Any, **named: Any) -> Any:
        given = dict(zip(names, args, strict=False)) | named
        given = {name: x for name, x in given.items() if x is not None}
        if "past_key_values" in given:
            given["cache"] = given.pop("past_key_values")
        wants_cache = given.get("use_cache") and "labels" not in given
        if wants_cache or "cache" in given or _generating.get()[0] is self:
            return _run_steps(self, given)
        return forward(self, *args, **named)

    return dispatch


def _run_steps(model: Any, given: dict[str, Any]) -> Any:
    """Does what the model's `forward` does with the `given` arguments, or refuses one by name."""
    cache, use_cache = given.pop("cache", None), given.pop("use_cache", True)
    steps = _steps_of(model)
    if cache is None:
        cache = BatchCache(steps)
    elif not isinstance(cache, BatchCache) or cache.steps is not steps:
        hint = "leave it out, or pass one that this model returned when given use_cache=True"
        raise refusal(f"a {type(cache).__name__} that it did not make", "cache", hint)
    prefix = "decoder_" if model.config.is_encoder_decoder else ""
    tokens, mask, positions = (
        to_numpy(given.pop(name)) if (name := prefix + x) in given else None
        for x in ("input_ids", "attention_mask", "position_ids")
    )
    keep, as_dict = given.pop("logits_to_keep", 0), given.pop("return_dict", True)
    is_generating = _generating.get()[0] is model  # and so has refused any other use of the weights
    times_words = bool(is_generating and prefix and given.pop("output_attentions", False))
    encoded, source_mask = given.pop("encoder_outputs", None), given.pop("attention_mask", None)
    inputs = {
        x: given.pop(x) for x in (model.main_input_name, "inputs_embeds") if prefix and x in given
    }
    for name, value in given.items():
        is_empty = value is False or (isinstance(value, dict) and not any(value.values()))
        if not is_empty and (name not in steps.neutral_token_types or value.any()):
            raise refusal(name, name, _ORIGINAL)
    if tokens is None or tokens.ndim != 2 or not tokens.size or tokens.dtype.kind not in "iu":
        name = f"{prefix}input_ids"
        raise refusal(f"these {name}", name, "give integers, in at least one row and one column")
    if not isinstance(keep, int):
        raise refusal("a tensor as logits_to_keep", "logits_to_keep", "give a number")
    if cache.needs_sources:
        if encoded is None:
            masks = {} if source_mask is None else {"attention_mask": source_mask}
            encoded = model.get_encoder()(**inputs, **masks, return_dict=True)
        source_mask = getattr(encoded, "attention_mask", source_mask)  # a shortened one, for audio
        cache.set_sources(encoded if isinstance(encoded, Tensor) else encoded[0], source_mask)
    keep = keep if 0 < keep < tokens.shape[1] and not times_words else tokens.shape[1]
    positions = _text_positions(positions, tokens.shape)
    logits, weights = to_torch(cache.advance(tokens, mask, positions, keep, times_words)), {}
    if times_words:
        keys = cache.source_keys()
        logits, queries = logits.tensor_split([-keys[0, :, :, 0].numel()], 2)
        weights = {"cross_attentions": cross_weights(queries, keys, steps.step.threads)}
        weights["decoder_attentions"] = ()
    kind: Any = Seq2SeqLMOutput if prefix else CausalLMOutputWithPast
    result = kind(logits=logits, cache=cache if use_cache else None, **weights)
    return result if as_dict else result.to_tuple()


def _text_positions(positions: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray | None:
    """Multimodal models give each token several positions, which are equal for text."""
    if positions is not None and positions.ndim == 3 and (positions == positions[0]).all():
        positions = positions[0]
    if positions is None or positions.shape in (shape, (1, shape[1])):
        return positions
    if positions.ndim == 2 and positions.shape[1] == shape[1] and (positions == positions[0]).all():
        return positions[:1]
    what = f"position_ids of shape {list(positions.shape)}"
    raise refusal(what, "position_ids", "give one position for each new token")
