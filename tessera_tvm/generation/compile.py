"""Compiles a Hugging Face language model into a `Generator`."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tessera_tvm.base.logging import LOG
from tessera_tvm.base.options import check_names
from tessera_tvm.driver.request import OPTIONS
from tessera_tvm.generation.generator import Generator
from tessera_tvm.generation.sampling import Sampling

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

_SAME_NAME = (
    "min_new_tokens",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "suppress_tokens",
)
_SAMPLED = Sampling(temperature=1.0, top_k=50)  # what transformers assumes under `do_sample`
# Settings that change transformers' tokens and that a generator lacks, with their neutral values.
_LACKING = {
    "num_beams": 1,
    "min_length": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "top_h": None,
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "stop_strings": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "watermarking_config": None,
}


def compile_generator(
    model: PreTrainedModel, max_length: int | None = None, **options: Any
) -> Generator:
    """Compiles a Hugging Face causal language model, with a key-value cache.

    The generator keeps the end tokens and the sampling settings of the model's `generation_config`.

    Args:
        max_length: The most tokens in a sequence. By default, the model's limit.
        options: Those of `compile`. `precision="int8-weights"` or `"int4-weights"` is faster.
    """
    from tessera_tvm.generation.steps import compile_step

    check_names(options, ["max_length", *OPTIONS])
    stored = _sampling_of(getattr(model, "generation_config", None)).stored()
    step = compile_step(model, max_length, **options)
    others = tuple(replace(variant, generation=stored) for variant in step._artifact.others)
    step._artifact = replace(step._artifact, generation=stored, others=others)
    return Generator(step)


def _sampling_of(config: GenerationConfig | None) -> Sampling:
    if config is None:
        return Sampling()
    lacking = (x for x, none in _LACKING.items() if getattr(config, x, None) not in (None, none))
    if names := ", ".join(lacking):
        LOG.warning("a Generator does not apply the model's %s; tessera.accelerate does", names)
    base = _SAMPLED.updated(temperature=config.temperature) if config.do_sample else Sampling()
    return base.updated(stop=config.eos_token_id, **{x: getattr(config, x) for x in _SAME_NAME})
