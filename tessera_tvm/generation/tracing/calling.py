"""Calls a model's decoder, whether or not the model has an encoder."""

from __future__ import annotations

import inspect
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from tessera_tvm.generation.tracing.interception import unsupported_model


@dataclass
class _Encoded(BaseModelOutput):
    attention_mask: Tensor | None = None  # which some encoders return, if they shorten their input


def decoder_prefix(model: PreTrainedModel) -> str:
    """Returns what the names of the decoder's arguments start with."""
    return "decoder_" if model.config.is_encoder_decoder else ""


def takes_positions(model: PreTrainedModel) -> bool:
    return f"{decoder_prefix(model)}position_ids" in inspect.signature(model.forward).parameters


def sample_tokens(model: PreTrainedModel, count: int) -> Tensor:
    """Returns token ids for a trial. None is the padding token, which some models skip."""
    padding = getattr(model.config.get_text_config(decoder=True), "pad_token_id", None)
    return torch.tensor([n for n in range(3, count + 4) if n != padding][:count])


def sample_source(model: PreTrainedModel, count: int) -> Tensor | None:
    """Returns values that stand for the encoder's output for `count` tokens, if there is one."""
    if not model.config.is_encoder_decoder:
        return None
    width = getattr(model.get_encoder(), "config", model.config).hidden_size
    return torch.randn(count, width, generator=torch.Generator().manual_seed(0)).to(model.dtype)


def logits_of(
    model: PreTrainedModel,
    tokens: Tensor,
    positions: Tensor | None,
    source: Tensor | None,
    **more: object,
) -> Tensor:
    """Runs the model on one row of tokens. `source` is the encoder's output for that row."""
    prefix = decoder_prefix(model)
    arguments = {f"{prefix}input_ids": tokens[None], "use_cache": "cache" in more, **more}
    if positions is not None and takes_positions(model):
        arguments[f"{prefix}position_ids"] = positions[None]
    if source is not None:
        mask = more.get("attention_mask")
        arguments["encoder_outputs"] = _Encoded(source[None], attention_mask=mask)  # type: ignore[arg-type]
    logits = getattr(model(**arguments, return_dict=True), "logits", None)
    if not isinstance(logits, Tensor) or logits.ndim != 3:
        raise unsupported_model("it gives no logits", "load it with a head, such as ForCausalLM")
    return logits[0]
