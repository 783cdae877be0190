"""Compiles a Hugging Face language model into a `Generator`."""

from __future__ import annotations

import inspect
from numbers import Integral
from typing import TYPE_CHECKING, Any

from tessera_tvm.base.errors import OptionError
from tessera_tvm.compiler.program import import_model
from tessera_tvm.driver import api
from tessera_tvm.generation.generator import Generator

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_USUAL_LENGTH = 2048
_OPTIONS = sorted(
    {*inspect.signature(api.compile).parameters} - {"source", "example_inputs", "dynamic_shapes"}
)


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

    if unknown := [name for name in options if name not in _OPTIONS]:
        hint = f"the options are max_length, {', '.join(_OPTIONS)}"
        raise OptionError(f"there is no option {unknown[0]!r}", where=unknown[0], hints=hint)
    with as_step(model) as (step, examples):
        limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 30
        length = min(limit, _USUAL_LENGTH) if max_length is None else max_length
        if not isinstance(length, Integral) or not 8 <= int(length) <= limit:
            hint = f"this model takes from 8 to {limit} tokens"
            raise OptionError(f"max_length cannot be {length!r}", where="max_length", hints=hint)
        count, past = Dim("count", min=1, max=int(length)), Dim("past", min=0, max=int(length) - 1)
        sizes = {0: count}, tuple({0: past} for _ in examples[1:])
        program = import_model(step, examples, dynamic_shapes=sizes)
    if state := [program.signature.inputs[n].name for n, _ in program.signature.state]:
        problem = f"it changes {state[0]} as the sequence grows, which would invalidate the cache"
        raise unsupported_model(problem)
    return Generator(api.compile(program, **options))
