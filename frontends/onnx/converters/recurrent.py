"""RNN, GRU and LSTM."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from tvm import ir, tirx

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import recurrent, shapes
from tessera_tvm.frontends.ops.positions import along, within
from tessera_tvm.frontends.ops.recurrent import Activation
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import shape
from tessera_tvm.ir.types import Dim, Value


def _number(x: ir.Expr, value: float) -> ir.Expr:
    return tirx.const(value, x.ty.dtype)


def _clamped(x: ir.Expr, low: float, high: float) -> ir.Expr:
    return tirx.Select(x < low, _number(x, low), tirx.Select(x > high, _number(x, high), x))


# Each activation, and the defaults of the alpha and the beta that it takes.
_ACTIVATIONS: dict[str, tuple[Callable[..., ir.Expr], tuple[float, ...]]] = {
    "relu": (recurrent.relu, ()),
    "tanh": (recurrent.tanh, ()),
    "sigmoid": (recurrent.sigmoid, ()),
    "softsign": (lambda x: x / (1 + tirx.abs(x)), ()),
    "softplus": (lambda x: recurrent.relu(x) + tirx.log1p(tirx.exp(-tirx.abs(x))), ()),
    "leakyrelu": (lambda a, x: tirx.Select(x < 0, x * a, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: tirx.Select(x > a, x, _number(x, 0)), (1.0,)),
    "elu": (lambda a, x: tirx.Select(x < 0, (tirx.exp(x) - 1) * a, x), (1.0,)),
    "affine": (lambda a, b, x: x * a + b, (1.0, 0.0)),
    "scaledtanh": (lambda a, b, x: tirx.tanh(x * b) * a, (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: _clamped(x * a + b, 0.0, 1.0), (0.2, 0.5)),
}
# For each operator: the kind of cell, the position of each of `recurrent.Cell`'s gates in ONNX's
# weights, and the default activation for each role.
_KINDS: dict[str, tuple[recurrent.Kind, list[int], dict[str, str]]] = {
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
        function, defaults = _ACTIVATIONS[choice("activations", name.lower(), *_ACTIVATIONS)]
        yield partial(function, *(next(s, d) for s, d in zip(sources, defaults, strict=False)))


def _clipped(function: Activation, clip: float | None) -> Activation:
    return function if clip is None else lambda x: function(_clamped(x, -clip, clip))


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
    clip: float | None = None,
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
    if layout:
        x = shapes.swap_axes(x, 0, 1)
        hidden, memory = (v if v is None else shapes.swap_axes(v, 0, 1) for v in (hidden, memory))
    steps, batch, _ = shape(x)
    rows, features = len(order) * size, shape(weights)[2]
    x = sizes.conform(x, (steps, batch, features), "the input")
    if lengths is not None:
        lengths = sizes.conform(lengths, [batch], "the lengths")
        sizes.require(within(lengths, 0, steps + 1), "a sequence's length is out of range")
    names = activations or list(roles.values()) * len(directions)
    if len(names) < len(roles) * len(directions):
        raise sizes.mismatch(f"{node.operator} needs {len(roles) * len(directions)} activations")
    functions = _activations(names, activation_alpha, activation_beta)

    def for_direction(value: Value | None, index: int, what: str, *dims: Dim) -> Value | None:
        if value is None:
            return None
        return shapes.select(sizes.conform(value, (len(directions), *dims), what), 0, index)

    def reorder_gates(value: Value | None, start: int = 0) -> Value | None:
        if value is None:
            return None
        return shapes.concat([shapes.narrow(value, 0, start + g * size, size) for g in order], 0)

    results = []
    for index, reverse in enumerate(directions):
        bias = for_direction(biases, index, "the bias", 2 * rows)
        chosen: dict[str, Any] = {
            role: _clipped(next(functions), None if role == "output" else clip) for role in roles
        }
        cell = recurrent.Cell(
            kind,
            reorder_gates(for_direction(weights, index, "the input weights", rows, features)),
            reorder_gates(for_direction(recurrence, index, "the recurrence weights", rows, size)),
            reorder_gates(bias),
            reorder_gates(bias, rows),
            reverse,
            reset_after_matmul=bool(linear_before_reset),
            coupled=bool(input_forget),
            peepholes=for_direction(peepholes, index, "the peepholes", 3 * size),
            **chosen,
        )
        first = [for_direction(v, index, "an initial state", batch, size) for v in (hidden, memory)]
        states, *last = recurrent.recurrent(cell, x, first[0], first[1], lengths)
        if lengths is not None:  # ONNX Runtime gives zeros for an empty sequence
            last = [P.where(P.gt(along(lengths, 0, 2), 0), state, 0) for state in last]
        results.append((states, *last))
    states, *last = zip(*results, strict=True)
    states = shapes.permute(shapes.stack(states, 1), (2, 0, 1, 3) if layout else range(4))
    return states, *(shapes.stack(state, 1 if layout else 0) for state in last)
