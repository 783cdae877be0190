"""Calibrates each compiled call of an accelerated model on the same sequences of tokens."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from tessera_tvm.base.logging import LOG
from tessera_tvm.generation.calibration import (
    SAMPLE,
    TokenCalibration,
    check_tokens,
    pieces,
    sample_tokens,
)
from tessera_tvm.runtime.calibration import Calibration, calibration_error
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.runtime.signature import TensorSpec

if TYPE_CHECKING:
    from torch.nn import Module
    from transformers import PreTrainedModel

    from tessera_tvm.integrations.huggingface.flattening import Flattened

_LONGEST = 512  # tokens in one call, which returns every layer's inputs
# How to make each argument that a text model may take from one sequence.
_ARGUMENTS: dict[object, Callable[[np.ndarray], np.ndarray]] = {
    "input_ids": np.copy,
    "attention_mask": np.ones_like,
    "token_type_ids": np.zeros_like,
    "position_ids": lambda ids: np.arange(len(ids)),
    "labels": np.zeros_like,
}


def check_calibration(given: object, thing: object) -> TokenCalibration:
    """Validates the option for a model, or for the model of a pipeline."""
    model = _text_model(thing if hasattr(thing, "modules") else getattr(thing, "model", None))
    if model is None or model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        message = "only a decoder-only or encoder-only text model can be calibrated on tokens"
        raise calibration_error(message, "leave it out, or use tessera.compile with sample calls")
    config = model.config.get_text_config()
    calibration = check_tokens(given, getattr(config, "bos_token_id", None))
    assert calibration is not None
    if not (calibration.sequences or model.can_generate()):
        message = f'calibration="{SAMPLE}" needs a model that generates text'
        raise calibration_error(message, "give sequences of token ids")
    pieces(calibration.sequences, _LONGEST, config.vocab_size)
    return calibration


def _text_model(root: object) -> PreTrainedModel | None:
    modules = root.modules() if hasattr(root, "modules") else ()
    return next((x for x in modules if hasattr(x, "main_input_name")), None)


def for_call(tokens: object, root: Module, call: Flattened) -> Calibration | None:
    """Returns the calibration of the code for `call`, if tokens determine all of its arguments."""
    if not isinstance(tokens, TokenCalibration) or (model := _text_model(root)) is None:
        return None
    names = [path[-1] for path in call.paths]
    if "input_ids" not in names or not all(name in _ARGUMENTS for name in names):
        LOG.warning("a call with %s is not calibrated", ", ".join(map(str, names)))
        return None
    return Calibration(partial(_make_calls, tokens, model, names), tokens.key)


def _make_calls(
    tokens: TokenCalibration, model: PreTrainedModel, names: list[object], probe: CompiledModel
) -> None:
    config, sequences = model.config.get_text_config(), tokens.sequences
    if not sequences:
        from tessera_tvm.generation.steps import compile_step

        step = compile_step(model, precision="int8-weights")
        sequences = tuple(sample_tokens(getattr(config, "bos_token_id", None), step))
    # Some models count their positions from 2.
    length = min(_LONGEST, max(getattr(config, "max_position_embeddings", _LONGEST) - 2, 1))
    for ids in pieces(sequences, length, config.vocab_size):
        pairs = zip(names, probe.signature.inputs, strict=False)
        probe(*(_shaped(_ARGUMENTS[name](ids), spec) for name, spec in pairs))


def _shaped(row: np.ndarray, spec: TensorSpec) -> np.ndarray:
    """Makes a batch of one row, or repeats the row to fill the sizes that are fixed."""
    free = (1, len(row))[: len(spec.shape)] + (1,) * (len(spec.shape) - 2)
    sizes = [n if isinstance(n, int) else m for n, m in zip(spec.shape, free, strict=True)]
    return np.resize(row, sizes).astype(spec.dtype)
