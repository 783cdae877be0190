"""RNN, GRU and LSTM, and the LSTM with quantized weights."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import recurrent, shapes
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import shape
from tessera_tvm.ir.types import Dim, Value
from tessera_tvm.schedules.families.recurrent.activations import Activation
from tessera_tvm.schedules.families.recurrent.operator import ROLES, Kind, Options

# For each activation, the defaults of the alpha and the beta that it takes.
_PARAMETERS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("relu", "tanh", "sigmoid", "softsign", "softplus"), ()),
    "leakyrelu": (0.01,),
    "thresholdedrelu": (1.0,),
    "elu": (1.0,),
    "affine": (1.0, 0.0),
    "scaledtanh": (1.0, 1.0),
    "hardsigmoid": (0.2, 0.5),
}
# For each operator: the kind of cell, the position of each of `recurrent.Layer`'s gates in ONNX's
# weights, and the default activation for each role.
_KINDS: dict[str, tuple[Kind, list[int], dict[str, str]]] = {
    "RNN": ("rnn", [0], {"candidate": "tanh"}),
    "GRU": ("gru", [1, 0, 2], {"gate": "sigmoid", "candidate": "tanh"}),
    "LSTM": ("lstm", [0, 2, 3, 1], {"gate": "sigmoid", "candidate": "tanh", "output": "tanh"}),
}


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    """Binds each activation to the next unused alpha and beta, if it takes those parameters."""
    sources = iter(alphas), iter(betas)
    for name in names:
        known = choice("activations", name.lower(), *_PARAMETERS)
        defaults = _PARAMETERS[known]
        yield Activation(known, *(next(s, d) for s, d in zip(sources, defaults, strict=False)))


@converts(*_KINDS)
def layer(
    x: Value,
    weights: Value,
    recurrence: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    activations: Sequence[str] = (),
    clip: float = math.inf,
    direction: str = "forward",
    hidden_size: int | None = None,
    input_forget: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
    node: Node,
) -> tuple[Value, ...]:
    kind, order, roles = _KINDS[node.operator]
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = backward[choice("direction", direction, *backward)]
    size = hidden_size or shape(recurrence)[2]
    if not isinstance(size, int):
        raise Unsupported("with a hidden size that is known only at run time")
    batch_axis, count = 0 if layout else 1, len(directions)
    steps, batch = shape(x)[1 - batch_axis], shape(x)[batch_axis]
    rows, features = len(order) * size, shape(weights)[2]
    x = sizes.conform(x, (*shape(x)[:2], features), "the input")
    if lengths is not None:
        lengths = sizes.conform(lengths, [batch], "the lengths")
        sizes.require(within(lengths, 0, steps + 1), "a sequence's length is out of range")
    names = activations or list(roles.values()) * count
    if len(names) < len(roles) * count:
        raise sizes.mismatch(f"{node.operator} needs {len(roles) * count} activations")
    given, unused = _activations(names, activation_alpha, activation_beta), Activation("tanh")
    functions = [next(given) if role in roles else unused for role in ROLES * count]

    def conformed(value: Value, what: str, *dims: Dim) -> Value:
        return sizes.conform(value, (count, *dims), what)

    def reordered(value: Value, start: int = 0) -> Value:
        return shapes.concat([shapes.narrow(value, 1, start + g * size, size) for g in order], 1)

    def initial(state: Value | None) -> Value | None:
        if state is None:
            return None
        return conformed(shapes.swap_axes(state, 1, batch_axis), "an initial state", batch, size)

    bias = None if biases is None else conformed(biases, "the bias", 2 * rows)
    cells = recurrent.Layer(
        Options(kind, directions, functions, bool(layout), clip, bool(input_forget)),
        reordered(conformed(weights, "the input weights", rows, features)),
        reordered(conformed(recurrence, "the recurrence weights", rows, size)),
        input_bias=None if bias is None else reordered(bias),
        hidden_bias=None if bias is None else reordered(bias, rows),
        peepholes=None if peepholes is None else conformed(peepholes, "the peepholes", 3 * size),
        reset_after_matmul=bool(linear_before_reset),
    )
    states, *last = recurrent.recurrent(cells, x, initial(hidden), initial(memory), lengths)
    if lengths is not None:  # ONNX Runtime gives zeros for an empty sequence
        last = [P.where(P.gt(along(lengths, 1, 3), 0), state, 0) for state in last]
    states = shapes.reshape(states, (*shape(x)[:2], count, size))
    states = states if layout else shapes.swap_axes(states, 1, 2)
    return states, *(shapes.swap_axes(state, 1, batch_axis) for state in last)


@converts("com.microsoft::DynamicQuantizeLSTM", attributes_of=layer)
def quantized_lstm(*operands: Value | None, **attributes: Any) -> tuple[Value, ...]:
    """Dequantizes the weights, which are transposed. Inputs and states stay in float32."""
    if len(operands) != 12:
        raise sizes.mismatch(f"DynamicQuantizeLSTM takes 12 inputs, and has {len(operands)}")
    x, weights, recurrence, *others = operands[:8]

    def dequantized(values: Value, *grid: Value) -> Value:
        values, dims = shapes.swap_axes(P.cast(values, "float32"), 1, 2), shape(grid[0])
        scale, zero = (shapes.reshape(P.cast(n, "float32"), (*dims, 1, 1)[:3]) for n in grid)
        return P.mul(P.sub(values, zero), scale)

    matrices = dequantized(weights, *operands[8:10]), dequantized(recurrence, *operands[10:])
    attributes["node"] = attributes["node"].as_operator("LSTM")
    return layer(x, *matrices, *others, **attributes)
