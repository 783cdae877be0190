"""LSTM, GRU and plain recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tessera_tvm.frontends.ops import recurrent, shapes
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.table import aten, converts
from tessera_tvm.ir.types import Value


def _layers(operator: Any, kind: Any, **options: Any) -> None:
    @converts(operator.input)
    def convert(
        x: Value,
        first: Any,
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
        first = first if kind == "lstm" else [first]
        directions = 2 if bidirectional else 1
        share = len(parameters) // (layers * directions)
        x = shapes.swap_axes(x, 0, 1) if batch_first else x
        last = []
        for layer in range(layers):
            sequences = []
            for direction in range(directions):
                number = layer * directions + direction
                own = list(parameters[number * share : (number + 1) * share])
                projection = own.pop() if share % 2 else None
                given = dict(zip(_WEIGHTS, own, strict=False)) | options
                cell = recurrent.Cell(kind, reverse=direction == 1, projection=projection, **given)
                sequence, *states = recurrent.recurrent(
                    cell, x, *(shapes.select(state, 0, number) for state in first)
                )
                sequences.append(sequence)
                last.append(states)
            x = shapes.concat(sequences, 2)
        finals = [shapes.stack([states[i] for states in last], 0) for i in range(len(first))]
        return [shapes.swap_axes(x, 0, 1) if batch_first else x, *finals]


_WEIGHTS = ("input_weight", "hidden_weight", "input_bias", "hidden_bias")

_layers(aten.lstm, "lstm")
_layers(aten.gru, "gru")
_layers(aten.rnn_tanh, "rnn")
_layers(aten.rnn_relu, "rnn", candidate=recurrent.relu)
