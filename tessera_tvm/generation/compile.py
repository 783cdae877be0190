"""Compiles a Hugging Face language model into a `Generator`."""

from __future__ import annotations

from numbers import Integral
from typing import TYPE_CHECKING, Any

from tessera_tvm.base.options import check_names, require
from tessera_tvm.compiler.options import OPTION_NAMES
from tessera_tvm.compiler.program import import_model
from tessera_tvm.driver import api
from tessera_tvm.generation.generator import Generator

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_USUAL_LENGTH = 2048


def compile_generator(
    model: PreTrainedModel, max_length: int | None = None, **options: Any
) -> Generator:
    """Compiles a Hugging Face causal language model, with a key-value cache.

    Args:
        max_length: The most tokens in a sequence. By default 2,048, or the model's limit if lower.
        options: Those of `compile`. `precision="int8-weights"` or `"int4-weights"` is faster.
    """
    from torch.export import Dim

    from tessera_tvm.generation.causal_lm import as_step, unsupported_model

    check_names(options, ["max_length", "timeout", *OPTION_NAMES])
    with as_step(model) as (step, examples):
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        length = min(limit, _USUAL_LENGTH) if max_length is None else max_length
        fits = isinstance(length, Integral) and 8 <= int(length) <= limit
        require(fits, "max_length", length, f"this model takes from 8 to {limit} tokens")
        count, past = Dim("count", min=1, max=int(length)), Dim("past", min=0, max=int(length) - 1)
        sizes = {0: count}, tuple({0: past} for _ in examples[1:])
        program = import_model(step, examples, dynamic_shapes=sizes)
    if state := [program.signature.inputs[n].name for n, _ in program.signature.state]:
        problem = f"it changes {state[0]} as the sequence grows, which would invalidate the cache"
        raise unsupported_model(problem)
    return Generator(api.compile(program, **options))
