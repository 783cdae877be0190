"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Sequence
from dataclasses import replace

from tessera_tvm.frontends.ops import recurrent, shapes
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.internals import OpOverloadPacket
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import converts
from tessera_tvm.ir.types import Value
from tessera_tvm.schedules.families.recurrent.activations import Activation
from tessera_tvm.schedules.families.recurrent.operator import Kind, Options


def _register(operator: OpOverloadPacket, kind: Kind, candidate: str = "tanh") -> None:
    activations = list(map(Activation, ("sigmoid", candidate, "tanh")))

    @converts(operator.input)
    def convert(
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
        initial = initial if kind == "lstm" else [initial]
        directions = 2 if bidirectional else 1
        options = Options(kind, [False, True][:directions], activations * directions, batch_first)
        per_cell, last = len(parameters) // (layers * directions), []
        for first in range(0, layers * directions, directions):
            own = parameters[first * per_cell : (first + directions) * per_cell]
            # The input and hidden weights come first, then any biases, then any projection.
            stacked = [shapes.stack(own[n::per_cell], 0) for n in range(per_cell)]
            projection = stacked.pop() if per_cell % 2 else None
            layer = replace(recurrent.Layer(options, *stacked), projection=projection)
            states = (shapes.narrow(state, 0, first, directions) for state in initial)
            x, *finals = recurrent.recurrent(layer, x, *states)
            last.append(finals)
        return [x, *(shapes.concat([finals[n] for finals in last], 0) for n in range(len(initial)))]


_register(aten.lstm, "lstm")
_register(aten.gru, "gru")
_register(aten.rnn_tanh, "rnn")
_register(aten.rnn_relu, "rnn", "relu")
