"""Estimates how large each feature of each activation is, from a model's weights alone.

A trained network has a few features that are far larger than the rest, and the weights that they
meet must be rounded with the most care. Those features show in the norms' gains and in the weights
of earlier layers, so it is enough to pass root mean squares through the graph, as if all features
were independent. An estimate only guides rounding: a poor one costs accuracy, and nothing else.
"""

from collections.abc import Callable
from functools import reduce

import numpy as np
from tvm import ir

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.graph import Graph, dims, op_name, operands, permutation, reduced_axes
from tessera_tvm.ir.nodes import CachedType
from tessera_tvm.ir.types import Value, is_float

Magnitude = np.ndarray  # a root mean square for each index of the last axis, or one for them all

_UNKNOWN = np.ones(1)
_SAMPLED_ROWS = 1024  # of a constant, such as an embedding table
_CHUNK = 1 << 16  # weights that are squared at a time
_FLOOR = 0.02  # of the mean importance; it is added to each, so that no input is given up
_ATTENTION = 0.5  # an average of values is smaller than they are

_ELEMENTWISE: dict[str, Callable[..., Magnitude]] = {
    **dict.fromkeys(("add", "subtract"), np.hypot),
    **dict.fromkeys(("maximum", "minimum"), np.maximum),
    **dict.fromkeys(("nn.relu", "nn.gelu", "nn.gelu_tanh", "nn.silu"), lambda x: 0.55 * x),
    **dict.fromkeys(("tanh", "erf"), lambda x: np.minimum(x, 1)),
    "sigmoid": lambda x: np.full(1, 0.55),
    "multiply": np.multiply,
    "divide": np.divide,
    "square": np.square,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: x**-0.5,
    "where": lambda _, a, b: np.maximum(a, b),
    "nn.rms_norm": lambda x, gain: x / _overall(x) * gain,
    "nn.layer_norm": lambda x, gain, bias: np.hypot(x / _overall(x) * gain, bias),
}
# These keep the features of their first operand, provided that they keep its last axis.
_MOVING = {
    *("astype", "negative", "abs", "clip", "tessera.check", "broadcast_to", "nn.pad", "take"),
    *("reshape", "expand_dims", "squeeze", "permute_dims", "strided_slice", "mean", "sum", "max"),
}


class Magnitudes:
    """The estimates for one function, whose bindings and weights the open builder must know."""

    def __init__(self, graph: Graph) -> None:
        self._known: dict[Value, Magnitude] = {}
        with np.errstate(all="ignore"):
            for var, value in graph.values.items():
                if _is_float_tensor(var) and op_name(value) and evaluate.weight(var) is None:
                    self._known[var] = _fitted(self._estimate(value), var)

    def importance(self, value: Value) -> np.ndarray:
        """Returns the mean squares of a value's features, relative to their mean."""
        magnitude = np.broadcast_to(self._of(value), shape(value)[-1:])
        # Rounding hides the last bits, which depend on how this machine's NumPy sums.
        return ((magnitude / _overall(magnitude)) ** 2 + _FLOOR).round(3).astype(np.float32)

    def _of(self, value: Value) -> Magnitude:
        if value not in self._known:
            weight = evaluate.weight(value) if _is_float_tensor(value) else None
            found = _UNKNOWN if weight is None else _measured(weight.array())
            self._known[value] = found if np.isfinite(found).all() else _UNKNOWN
        return self._known[value]

    def _estimate(self, call: ir.Call) -> Magnitude:
        name, given = op_name(call), operands(call)
        if name in _ELEMENTWISE:
            return _ELEMENTWISE[name](*map(self._of, given))
        if name == "matmul" and rank(given[1]) == 2 and (weight := evaluate.weight(given[1])):
            return _through_layer(self._of(given[0]), weight.array())
        if name == "power" and (exponent := evaluate.scalar_value(given[1])) is not None:
            return self._of(given[0]) ** exponent
        if name == "concat" and (call.attrs.axis or 0) % rank(call) != rank(call) - 1:
            return reduce(np.maximum, map(self._of, given))
        if name in _MOVING:
            return _moved(call, self._of(given[0]))
        sources = [_overall(self._known[x]) for x in given if x in self._known]
        return min(sources, default=_UNKNOWN) * (_ATTENTION if "attention" in name else 1)


def _is_float_tensor(value: Value) -> bool:
    return type(value.ty) is CachedType and is_float(dtype(value))


def _overall(magnitude: Magnitude) -> Magnitude:
    return np.sqrt(np.mean(magnitude**2, keepdims=True))


def _fitted(magnitude: Magnitude, value: Value) -> Magnitude:
    """Gives up the features' differences if the value has other features, and all if need be."""
    if not 1e-30 < _overall(magnitude)[0] < 1e30:
        return _UNKNOWN
    width = shape(value)[-1] if rank(value) else 1
    return magnitude if isinstance(width, int) and width == len(magnitude) else _overall(magnitude)


def _measured(array: np.ndarray) -> Magnitude:
    if not array.size:
        return _UNKNOWN
    rows = array.reshape(-1, *array.shape[-1:] or (1,))
    rows = rows[:: max(len(rows) // _SAMPLED_ROWS, 1)].astype(np.float64)
    return np.sqrt(np.mean(rows**2, 0))


def _through_layer(magnitude: Magnitude, matrix: np.ndarray) -> Magnitude:
    k, n = matrix.shape
    if not matrix.size:
        return _UNKNOWN
    squares, count = np.broadcast_to(magnitude**2, k).astype(np.float32), max(_CHUNK // k, 1)
    parts = (np.square(matrix[:, x : x + count], dtype=np.float32) for x in range(0, n, count))
    return np.sqrt(np.concatenate([np.einsum("k,kn->n", squares, x) for x in parts]), dtype=float)


def _moved(call: ir.Call, magnitude: Magnitude) -> Magnitude:
    name, last = op_name(call), rank(call.args[0]) - 1
    if len(magnitude) == 1:
        return magnitude
    if name == "strided_slice":
        for axis, *bounds in zip(*map(dims, call.args[1:]), strict=True):
            if axis in (last, -1) and all(isinstance(x, int) for x in bounds):
                return magnitude[slice(*bounds)] if rank(call) and shape(call)[-1] else _UNKNOWN
    if name in ("mean", "sum", "max") and last in reduced_axes(call):
        return magnitude.mean(keepdims=True)
    is_mixed = name == "permute_dims" and permutation(call)[-1] != last
    is_mixed |= name == "take" and call.attrs.axis in (None, last, -1)
    return _overall(magnitude) if is_mixed else magnitude
