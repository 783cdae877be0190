"""The activation functions that a recurrent cell may use, under ONNX's names in lower case."""

from collections.abc import Callable
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.schedules.common import Emitter, Vector, functions, vec


class Activation(NamedTuple):
    """A function's name, and the two parameters that some of the functions take."""

    name: str
    alpha: float = 0.0
    beta: float = 0.0

    def __call__(self, e: Emitter, x: Vector) -> Vector:
        x = e.keep(x)
        return e.keep(_FUNCTIONS[self.name](e, x, vec.like(self.alpha, x), vec.like(self.beta, x)))


def clamped(x: Vector, low: float, high: float) -> Vector:
    """Limits `x` to a range, and keeps NaN."""
    return vec.smaller(vec.like(high, x), vec.larger(vec.like(low, x), x))


def _if_negative(x: Vector, value: Vector) -> Vector:
    return vec.select(x < vec.like(0, x), value, x)


def _softplus(e: Emitter, x: Vector) -> Vector:
    decay = e.keep(functions.exp(e, e.keep(tirx.abs(x) * vec.like(-1, x))))
    return _if_negative(x, vec.like(0, x)) + functions.libm(e, "log1p", decay)


_FUNCTIONS: dict[str, Callable[[Emitter, Vector, Vector, Vector], Vector]] = {
    "sigmoid": lambda e, x, a, b: functions.sigmoid(e, x),
    "tanh": lambda e, x, a, b: functions.tanh(e, x),
    "relu": lambda e, x, a, b: _if_negative(x, vec.like(0, x)),
    "softsign": lambda e, x, a, b: x / (tirx.abs(x) + vec.like(1, x)),
    "softplus": lambda e, x, a, b: _softplus(e, x),
    "leakyrelu": lambda e, x, a, b: _if_negative(x, x * a),
    "thresholdedrelu": lambda e, x, a, b: vec.select(x > a, x, 0),
    "elu": lambda e, x, a, b: _if_negative(x, (functions.exp(e, x) - vec.like(1, x)) * a),
    "affine": lambda e, x, a, b: x * a + b,
    "scaledtanh": lambda e, x, a, b: functions.tanh(e, e.keep(x * b)) * a,
    "hardsigmoid": lambda e, x, a, b: clamped(e.keep(x * a + b), 0, 1),
}
