"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tessera_tvm.frontends.ops import recurrent, shapes
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import BY_NAME, Converter, converts
from tessera_tvm.ir.types import Value
from tessera_tvm.schedules.families.recurrent.activations import Activation
from tessera_tvm.schedules.families.recurrent.operator import Kind, Options

# By PyTorch's name for a layer: its kind of cell, and the activation of its candidate state.
_LAYERS: dict[str, tuple[Kind, str]] = {
    "lstm": ("lstm", "tanh"),
    "gru": ("gru", "tanh"),
    "rnn_tanh": ("rnn", "tanh"),
    "rnn_relu": ("rnn", "relu"),
}


def _layers(
    name: str,
    x: Value,
    lengths: Value | None,
    initial: Sequence[Value],
    parameters: Sequence[Value],
    _has_biases: bool,
    layers: int,
    bidirectional: bool,
    batch_first: bool = False,
) -> list[Value]:
    (kind, candidate), directions = _LAYERS[name], 2 if bidirectional else 1
    activations = list(map(Activation, ("sigmoid", candidate, "tanh"))) * directions
    options = Options(kind, [False, True][:directions], activations, batch_first)
    per_cell, last = len(parameters) // (layers * directions), []
    for first in range(0, layers * directions, directions):
        own = parameters[first * per_cell : (first + directions) * per_cell]
        # The input and hidden weights come first, then any biases, then any projection.
        stacked = [shapes.stack(own[n::per_cell], 0) for n in range(per_cell)]
        projection = stacked.pop() if per_cell % 2 else None
        layer = replace(recurrent.Layer(options, *stacked), projection=projection)
        hidden, *memory = (shapes.narrow(state, 0, first, directions) for state in initial)
        x, *finals = recurrent.recurrent(layer, x, hidden, next(iter(memory), None), lengths)
        last.append(finals)
    return [x, *(shapes.concat([finals[n] for finals in last], 0) for n in range(len(initial)))]


def _padded(
    name: str,
    x: Value,
    initial: Value | Sequence[Value],
    parameters: Sequence[Value],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> list[Value]:
    if train and dropout and layers > 1:
        raise Unsupported("with dropout in training mode")
    states = initial if name == "lstm" else [initial]
    return _layers(
        name, x, None, states, parameters, has_biases, layers, bidirectional, batch_first
    )


BY_NAME["tessera::recurrent_with_lengths"] = Converter(_layers)
for _name in _LAYERS:
    converts(getattr(aten, _name).input)(partial(_padded, _name))
