"""Makes a model take each token's position as data, so that one row can hold several sequences.

`position_ids` does that for most models. The others count positions from the length of the cache,
in one module. Rotary frequencies that change with a sequence's length get that length as data too.
"""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

_SWITCH = "original_max_position_embeddings"


def _parameters(module: Module) -> set[str]:
    return set(inspect.signature(module.forward).parameters)


def position_embeddings(model: PreTrainedModel) -> list[Module]:
    """Returns the modules that count positions from the length of the cache."""
    return [x for x in model.modules() if "cache_length" in _parameters(x)]


def skips_padding(model: PreTrainedModel) -> bool:
    """Whether positions are counted from the token ids, which may leave out padding tokens."""
    names = map(_parameters, position_embeddings(model))
    return any("input_ids" in x and "position_ids" not in x for x in names)


def feed_positions(model: PreTrainedModel, positions: Callable[[], Tensor], count: int) -> None:
    """Makes the model's position embeddings use `positions()`, which are less than `count`."""
    decoder = model.get_decoder()
    if model.config.is_encoder_decoder and "position_ids" in _parameters(decoder):
        decoder.register_forward_pre_hook(
            lambda _, args, named: (args, named | {"position_ids": positions()[None]}),
            with_kwargs=True,
        )
        return
    for module in position_embeddings(model):
        if "position_ids" in _parameters(module):
            module.forward = partial(_embed, module.forward, positions)
        elif "input_ids" in _parameters(module):
            padding = model.config.get_text_config(decoder=True).pad_token_id
            ids = torch.tensor([[padding + 1] * count + [padding]])
            table = module(input_ids=ids, cache_length=0)[0]
            module.forward = partial(_look_up, table, padding, positions)


def _embed(
    forward: Callable[..., Tensor], positions: Callable[[], Tensor], *args: object, **named: object
) -> Tensor:
    given = inspect.signature(forward).bind(*args, **named).arguments
    own = given.get("position_ids")
    return forward(
        **given | {"position_ids": positions() if own is None else positions().view_as(own)}
    )


def _look_up(
    table: Tensor,
    padding: int,
    positions: Callable[[], Tensor],
    input_ids: Tensor,
    *_: object,
    **__: object,
) -> Tensor:
    """Reads each position's embedding from `table`, whose last row is for the padding token."""
    return F.embedding(torch.where(input_ids == padding, len(table) - 1, positions()), table)


def changing_rotaries(model: PreTrainedModel) -> Iterator[tuple[Any, str]]:
    """Yields each rotary embedding whose frequencies depend on the length, with its kind."""
    for module in model.modules():
        kinds = getattr(module, "rope_type", None)
        for kind in kinds.values() if isinstance(kinds, dict) else [kinds]:
            if _is_changing(kind):
                yield module, str(kind)


def _is_changing(kind: object) -> bool:
    return isinstance(kind, str) and ("dynamic" in kind or kind == "longrope")


def feed_extent(model: PreTrainedModel, extent: Callable[[], Tensor]) -> None:
    """Makes changing rotary frequencies those for a length of `extent()`, and keeps no state."""
    for module, _ in changing_rotaries(model):
        module.forward = partial(_rotate, module, extent)


def _rotate(
    module: Any,
    extent: Callable[[], Tensor],
    x: Tensor,
    position_ids: Tensor,
    layer_type: str | None = None,
) -> object:
    fixed, config = copy.copy(module), module.config
    kind = module.rope_type[layer_type] if layer_type else module.rope_type
    if _is_changing(kind):
        prefix = f"{layer_type}_" if layer_type else ""
        limit, length = module.original_max_seq_len, extent()
        if kind == "longrope":
            parameters = (
                config.rope_parameters[layer_type] if layer_type else config.rope_parameters
            )
            limit = parameters[_SWITCH]
            length = limit + 1
        long, _ = ROPE_INIT_FUNCTIONS[kind](config, x.device, seq_len=length, layer_type=layer_type)
        short = getattr(module, f"{prefix}original_inv_freq")
        vars(fixed)[f"{prefix}inv_freq"] = torch.where(extent() > limit, long, short)
        vars(fixed)["rope_type"] = {layer_type: "default"} if layer_type else "default"
    named = {"layer_type": layer_type} if layer_type else {}
    return type(module).forward(fixed, x, position_ids, **named)


def longrope_switch(model: PreTrainedModel) -> int | None:
    """Returns the length after which LongRoPE takes its long frequencies, if the model uses it."""
    for module, kind in changing_rotaries(model):
        if kind == "longrope":
            parameters = module.config.rope_parameters
            groups = [parameters, *(x for x in parameters.values() if isinstance(x, dict))]
            return min(x[_SWITCH] for x in groups if _SWITCH in x)
    return None
