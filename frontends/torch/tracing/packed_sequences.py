"""Lets a trace pack and pad sequences, and run recurrent layers on packed ones.

PyTorch's own functions read the lengths in C++, which a trace cannot do. Those here are gathers. A
packed sequence is padded again for a recurrent layer, whose kernel takes each sequence's length.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.internals import assume_true, is_fake

_BATCH = "tessera_batch"  # the attribute of a traced `batch_sizes` that says its first element


def _pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    assume_true(lengths.shape[0] == x.shape[1])
    is_valid = (lengths > 0).all() & (lengths <= x.shape[0]).all() & (lengths.diff() <= 0).all()
    internals.assert_tensor(
        is_valid, "the lengths to pack must be in range, and sorted if enforced"
    )
    steps = lengths[0].item()
    assume_true(steps >= 1)
    assume_true(steps <= x.shape[0])
    is_real = torch.arange(x.shape[0])[:, None] < lengths
    batch_sizes = (torch.arange(steps)[:, None] < lengths).sum(1)
    setattr(batch_sizes, _BATCH, x.shape[1])
    return x[is_real], batch_sizes


def _real_steps(batch_sizes: Tensor, steps: int, batch: int | None = None) -> Tensor:
    """Returns a mask of (step, sequence), which is false for padding."""
    batch = getattr(batch_sizes, _BATCH, batch)
    numbers, count = torch.arange(steps), batch_sizes.shape[0]
    sizes = torch.where(numbers < count, batch_sizes[numbers.clamp(max=count - 1)], 0)
    return torch.arange(batch_sizes[0].item() if batch is None else batch) < sizes[:, None]


def _padded(data: Tensor, is_real: Tensor, fill: float) -> Tensor:
    rows = data[(is_real.flatten().cumsum(0) - 1).view(is_real.shape)]
    return rows.masked_fill(~is_real[(..., *[None] * (data.ndim - 1))], fill)


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: int
) -> tuple[Tensor, Tensor]:
    padded = _padded(data, is_real := _real_steps(batch_sizes, steps), fill)
    return padded.transpose(0, 1) if batch_first else padded, is_real.sum(0)


@torch.library.custom_op("tessera::recurrent_with_lengths", mutates_args=())
def _recurrent(
    kind: str,
    x: Tensor,
    lengths: Tensor,
    states: list[Tensor],
    weights: list[Tensor],
    has_biases: bool,
    layers: int,
    bidirectional: bool,
) -> list[Tensor]:
    """Returns the outputs and the last states of a padded batch. This kernel is the reference."""
    packed, first = pack_padded_sequence(x, lengths), states if kind == "lstm" else states[0]
    options = weights, has_biases, layers, 0.0, False, bidirectional
    data, *last = getattr(torch, kind)(packed.data, packed.batch_sizes, first, *options)
    return [pad_packed_sequence(packed._replace(data=data), total_length=len(x))[0], *last]


@_recurrent.register_fake
def _(_kind: str, x: Tensor, _lengths: Tensor, states: list[Tensor], *others: Any) -> list[Tensor]:
    features = states[0].shape[2] * (1 + others[-1])
    return [x.new_empty(*x.shape[:2], features), *(s.new_empty(s.shape) for s in states)]


def _run_layer(layer: nn.RNNBase, input: PackedSequence, hx: Any = None) -> tuple[object, object]:
    data, batch_sizes, order, original_order = input
    if layer.training and layer.dropout and layer.num_layers > 1:
        raise NotImplementedError("a recurrent layer has dropout in training mode")
    is_real = _real_steps(
        batch_sizes, batch_sizes.shape[0], None if order is None else order.shape[0]
    )
    kind, count = layer.mode.lower(), layer.num_layers * (1 + layer.bidirectional)
    if hx is None:
        widths = [layer.proj_size or layer.hidden_size, layer.hidden_size][: 1 + (kind == "lstm")]
        states = [data.new_zeros(count, is_real.shape[1], width) for width in widths]
    else:
        states = [x if order is None else x[:, order] for x in (hx if kind == "lstm" else [hx])]
    weights = [weight for cell in layer.all_weights for weight in cell]
    options = weights, layer.bias, layer.num_layers, layer.bidirectional
    outputs, *last = _recurrent(kind, _padded(data, is_real, 0), is_real.sum(0), states, *options)
    places = is_real.flatten().nonzero()[:, 0][torch.arange(data.shape[0])]
    last = [x if original_order is None else x[:, original_order] for x in last]
    packed = input._replace(data=outputs.flatten(0, 1)[places])
    return packed, tuple(last) if kind == "lstm" else last[0]


def _when_traced(ours: Callable[..., object], original: Callable[..., object]) -> Any:
    @wraps(original)
    def choose(*args: Any, **named: Any) -> object:
        if ours is not _run_layer:
            return (ours if is_fake(args[0]) else original)(*args, **named)
        packed = next((x for x in (*args, *named.values()) if isinstance(x, PackedSequence)), None)
        return (ours if packed and is_fake(packed.data) else original)(*args, **named)

    return choose


@contextmanager
def traceable() -> Iterator[None]:
    """Replaces PyTorch's functions, for fake tensors alone."""
    replaced: list[Any] = [(kind, "forward", _run_layer) for kind in (nn.LSTM, nn.GRU, nn.RNN)]
    with ExitStack() as stack:
        for owner, name, ours in (*replaced, (*internals.PACK, _pack), (*internals.PAD, _pad)):
            stack.enter_context(patch.object(owner, name, _when_traced(ours, getattr(owner, name))))
        yield
