"""LSTM, GRU and plain recurrent layers."""

from collections.abc import Sequence
from dataclasses import replace

from tessera_tvm.frontends.ops import recurrent, shapes
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.internals import OpOverloadPacket
from tessera_tvm.frontends.torch.table import aten, converts
from tessera_tvm.ir.types import Value


def _register(
    operator: OpOverloadPacket,
    kind: recurrent.Kind,
    candidate: recurrent.Activation = recurrent.tanh,
) -> None:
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
        per_cell = len(parameters) // (layers * directions)
        x = shapes.swap_axes(x, 0, 1) if batch_first else x
        last = []
        for layer in range(layers):
            sequences = []
            for reverse in (False, True)[:directions]:
                number = layer * directions + reverse
                own = list(parameters[number * per_cell : (number + 1) * per_cell])
                projection = own.pop() if per_cell % 2 else None
                cell = recurrent.Cell(kind, *own)  # the input and hidden weights, then any biases
                cell = replace(cell, reverse=reverse, candidate=candidate, projection=projection)
                first = (shapes.select(state, 0, number) for state in initial)
                sequence, *states = recurrent.recurrent(cell, x, *first)
                sequences.append(sequence)
                last.append(states)
            x = shapes.concat(sequences, 2)
        finals = [shapes.stack([states[i] for states in last], 0) for i in range(len(initial))]
        return [shapes.swap_axes(x, 0, 1) if batch_first else x, *finals]


_register(aten.lstm, "lstm")
_register(aten.gru, "gru")
_register(aten.rnn_tanh, "rnn")
_register(aten.rnn_relu, "rnn", recurrent.relu)
