"""Computes cross-attention's weights, from which Whisper derives the time of each word.

The attention kernel never stores its weights, so they are computed again from the step's queries
and the cached keys, and only for a call that asks for them.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor
from torch.export import Dim

from tessera_tvm.driver import api
from tessera_tvm.runtime.model import CompiledModel


def cross_weights(queries: Tensor, keys: Tensor, threads: int) -> tuple[Tensor, ...]:
    """Returns each layer's weights as (row, head, token, key).

    The scaled queries are (row, token, feature), with all layers and heads in the last axis. The
    keys are (row, layer, head, key, feature).
    """
    _, layers, heads, _, size = keys.shape
    by_head = queries.float().unflatten(2, (-1, size)).transpose(1, 2).flatten(0, 1).contiguous()
    weights = _compiled(size, threads)(by_head, keys.flatten(0, 2))
    return weights.unflatten(0, (-1, layers, heads)).unbind(1)


def _weights(queries: Tensor, keys: Tensor) -> Tensor:
    return (queries @ keys.mT).softmax(2)


@functools.cache
def _compiled(size: int, threads: int) -> CompiledModel:
    heads, tokens, keys = (Dim(name, min=1) for name in ("heads", "tokens", "keys"))
    examples = torch.zeros(2, 3, size), torch.zeros(2, 5, size)
    sizes = {0: heads, 1: tokens}, {0: heads, 1: keys}
    return api.compile(_weights, examples, dynamic_shapes=sizes, threads=threads)
