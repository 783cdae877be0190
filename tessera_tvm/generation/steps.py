"""Compiles a Hugging Face model as steps of generation, which `Decoder` runs."""

from __future__ import annotations

import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch.export import Dim

from tessera_tvm.base.errors import ExportError, OptionError
from tessera_tvm.base.options import as_tuple, require
from tessera_tvm.base.tensors import to_torch
from tessera_tvm.driver import api, routes
from tessera_tvm.driver.request import Request
from tessera_tvm.generation.calibration import check_tokens
from tessera_tvm.runtime.model import CompiledModel

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from tessera_tvm.generation.tracing.step import Shape, Step

_CHUNK = 512  # the most tokens in one call, which bounds the intermediate values
_ACCELERATE = "use tessera.accelerate(model).generate(...)"

_Input = tuple[object, dict[int, Dim] | None]  # an example, and its symbolic sizes


@dataclass(frozen=True, eq=False)
class Steps:
    """What `accelerate` generates with, and what it must know of the model to call it rightly."""

    step: CompiledModel
    shapes: list[Shape]
    project_source: CompiledModel | None  # from the encoder's output to cross-attention's entries
    source_shapes: list[Shape]
    obeys_source_mask: bool
    ignores_padding: bool
    takes_positions: bool
    skipped_token: int | None  # one that the model leaves out when it counts positions
    extent_only_grows: bool
    gapless_beyond: float  # in a longer sequence, a masked token in the middle changes distances
    stray_window: float  # one that the library's cache applies, and the model itself does not
    neutral_token_types: frozenset[str]


def compile_step(
    model: PreTrainedModel, max_length: int | None = None, **options: Any
) -> CompiledModel:
    """Compiles the step of a decoder-only model. `options` are those of `compile`."""
    if not all(hasattr(model, name) for name in ("forward", "set_attn_implementation")):
        raise _not_a_decoder(f"it is a {type(model).__name__}", "give a Hugging Face causal model")
    if model.config.is_encoder_decoder:
        raise _not_a_decoder("it has an encoder, and a Generator has none", _ACCELERATE)
    from tessera_tvm.generation.tracing.positions import longrope_switch
    from tessera_tvm.generation.tracing.trial import proven_step

    options["keep_float32"] = as_tuple(options.get("keep_float32"))
    check_module_paths(model, options["keep_float32"])
    if switch := longrope_switch(model):  # where some models compute the whole cache again
        max_length = switch if max_length is None else max_length
        hint = f"its rotary frequencies switch after {switch} tokens; for more, {_ACCELERATE}"
        require(
            not isinstance(max_length, int) or max_length <= switch, "max_length", max_length, hint
        )
    return _compile_step(*proven_step(model, max_length), options)


def compile_steps(model: PreTrainedModel, options: Mapping[str, Any]) -> Steps:
    """Compiles all that a model's `generate` runs, apart from its encoder."""
    from tessera_tvm.generation.tracing import calling, positions, probing, trial

    step, max_length = trial.proven_step(model, None)
    source_shapes, ignores_padding = step.shapes(is_cross=True), trial.ignores_padding(step, model)
    spans = [0 if x.bias is not None else x.window or x.chunk or math.inf for x in step.layers]
    padding = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None)
    return Steps(
        step=_compile_step(step, max_length, options),
        shapes=step.shapes(is_cross=False),
        project_source=_compile_projection(step, options) if source_shapes else None,
        source_shapes=source_shapes,
        obeys_source_mask=bool(source_shapes) and probing.obeys_source_mask(model, step.by_pattern),
        ignores_padding=ignores_padding,
        takes_positions=calling.takes_positions(model),
        skipped_token=padding if positions.skips_padding(model) else None,
        extent_only_grows=not positions.longrope_switch(model),
        gapless_beyond=min(spans),
        stray_window=probing.stray_window(model, step.layers),
        neutral_token_types=trial.neutral_token_types(model),
    )


def check_module_paths(model: torch.nn.Module, kept: Iterable[str]) -> None:
    """Checks `keep_float32` for a model that is compiled in parts, of which none has all layers."""
    paths = [path for path, _ in model.named_modules() if path]
    for name in (x for x in kept if x not in paths):
        hint = f"the nearest are: {', '.join(difflib.get_close_matches(str(name), paths, 3, 0))}"
        raise OptionError(f"the model has no module {name!r}", where="keep_float32", hints=hint)


def _not_a_decoder(problem: str, hint: str) -> ExportError:
    message = f"cannot make a Generator of this model: {problem}"
    return ExportError(message, code="E_UNSUPPORTED_OP", where="the model", hints=hint)


def _compile_step(step: Step, max_length: int, options: Mapping[str, Any]) -> CompiledModel:
    from tessera_tvm.generation.tracing.calling import sample_tokens

    if options.get("precision") not in (None, "tf32") and step.dtype == torch.float32:
        step.dtype = torch.float16  # rounds less than the weights do, and halves what is read
    first_token = getattr(step.model.config.get_text_config(), "bos_token_id", None)
    options = {**options, "calibration": check_tokens(options.get("calibration"), first_token)}
    count = Dim("count", min=1, max=min(_CHUNK, max_length))
    rows = Dim("rows", min=1, max=max_length)
    examples = [sample_tokens(step.model, 7), torch.arange(7), torch.arange(2, 7)]
    inputs: list[_Input] = list(zip(examples, ({0: count}, {0: count}, {0: rows}), strict=True))
    inputs += _cache_inputs(step, "")
    has_source = bool(step.shapes(is_cross=True))
    inputs += [(torch.tensor(7), None)] if step.has_extent or has_source else []
    inputs += _cache_inputs(step, "source_") if has_source else []
    return _compile(step, inputs, options)


def _cache_inputs(step: Step, prefix: str) -> list[_Input]:
    """Returns a pool and a table for seven new tokens."""
    from tessera_tvm.generation.tracing.trial import empty_cache

    cache = empty_cache(step, is_cross=bool(prefix))
    sequences, width = [cache.add(), cache.add()], cache.pool[0, :, 0].size
    cache.append(sequences, [20, 20], np.zeros((40, width), cache.pool.dtype))
    table = {0: Dim(f"{prefix}sequences", min=1), 1: Dim(f"{prefix}columns", min=3)}
    return [
        (to_torch(cache.pool), {0: Dim(f"{prefix}pages", min=1)}),
        (to_torch(cache.table(sequences, [3, 4])), table),
    ]


def _compile_projection(step: Step, options: Mapping[str, Any]) -> CompiledModel:
    from tessera_tvm.generation.tracing.calling import sample_source
    from tessera_tvm.generation.tracing.step import SourceEntries

    states = sample_source(step.model, 5), {0: Dim("count", min=1)}
    return _compile(SourceEntries(step), [states], options)


def _compile(
    source: torch.nn.Module, inputs: Sequence[_Input], options: Mapping[str, Any]
) -> CompiledModel:
    examples, sizes = zip(*inputs, strict=True)
    with api.compiling(api.name_of(source)):
        request = Request(**options).validated()
        kept = [f"model.{name}" for name in request.keep_float32]  # the path from a `Step`
        request = replace(request, keep_float32=kept, is_part=bool(kept))
        return api.finish(routes.from_source(source, examples, sizes, request), request)
