"""Recognizes activations that a model computes from elementary operators.

GELU and SiLU are each a polynomial in x and in a gate, such as erf(x / sqrt(2)). Candidates are
expanded into such polynomials and compared, so the order of their operations does not matter.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, producer, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.graph import op_name, operand_orders
from tessera_tvm.ir.types import Value, same_shape
from tessera_tvm.passes.rewrite import rule

Polynomial = dict[tuple[int, int], float]  # (power of x, power of the gate) -> coefficient

_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative")
_SLOPE = math.sqrt(2 / math.pi)
_HALF_PLUS_HALF = {(1, 0): 0.5, (1, 1): 0.5}

# Maps the gate's operator to (the gate's argument, the whole expression, the fused activation).
_FORMS: dict[str, tuple[Polynomial, Polynomial, Callable[[Value], Value]]] = {
    "erf": ({(1, 0): math.sqrt(0.5)}, _HALF_PLUS_HALF, R.nn.gelu),
    "tanh": ({(1, 0): _SLOPE, (3, 0): _SLOPE * 0.044715}, _HALF_PLUS_HALF, R.nn.gelu_tanh),
    "sigmoid": ({(1, 0): 1.0}, {(1, 1): 1.0}, R.nn.silu),
}


def _ancestors(value: Value, depth: int) -> Iterator[Value]:
    yield value
    if depth and (call := producer(value, *_ARITHMETIC)) is not None:
        for arg in call.args:
            yield from _ancestors(arg, depth - 1)


def _expand(value: Value, x: Value, gate: Value, depth: int = 6) -> Polynomial | None:
    """Returns `value` as a polynomial in `x` and `gate`, or None if it depends on anything else."""
    if value.same_as(x) or value.same_as(gate):
        return {(1, 0) if value.same_as(x) else (0, 1): 1.0}
    if (number := scalar_value(value)) is not None:
        return {(0, 0): number}
    call = value if op_name(value) else producer(value, *_ARITHMETIC)
    if call is None or not depth:
        return None
    parts = [part for arg in call.args if (part := _expand(arg, x, gate, depth - 1))]
    return _combine(op_name(call), *parts) if len(parts) == len(call.args) else None


def _combine(name: str, a: Polynomial, b: Polynomial | None = None) -> Polynomial | None:
    if b is None:
        return {powers: -c for powers, c in a.items()}
    if name == "divide":
        divisor = b.get((0, 0)) if len(b) == 1 else None
        return {powers: c / divisor for powers, c in a.items()} if divisor else None
    total: Polynomial = defaultdict(float, {} if name == "multiply" else a)
    for (p, q), c in b.items():
        if name == "multiply":
            for (r, s), d in a.items():
                total[p + r, q + s] += c * d
        else:
            total[p, q] += c if name == "add" else -c
    return total


def _matches(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], c, rel_tol=1e-6) for powers, c in wanted.items())


@rule("multiply", "divide", "add")
def recognize_activation(call: ir.Call) -> Value | None:
    if dtype(call) != "float32":
        return None
    for gate in dict.fromkeys(x for arg in call.args for x in _ancestors(arg, 3)):
        if (function := producer(gate, *_FORMS)) is None:
            continue
        inner, outer, activation = _FORMS[op_name(function)]
        for x in dict.fromkeys(_ancestors(function.args[0], 4)):
            if (
                _matches(_expand(function.args[0], x, gate), inner)
                and _matches(_expand(call, x, gate), outer)
                and same_shape(shape(x), shape(call))
            ):
                return activation(x)
    return None


def _argument_of(value: Value, function: str) -> Value | None:
    """Returns x if `value` is the named math function of x."""
    call = value if op_name(value) else producer(value, "tessera.libm")
    return call.args[0] if call is not None and call.attrs["function"] == function else None


@rule("tessera.libm")
def recognize_softplus(call: ir.Call) -> Value | None:
    """Matches log1p(exp(-|x|)), the core of log-sigmoid and of losses on logits."""
    operand = _argument_of(call, "log1p")
    power = None if operand is None else producer(operand, "exp")
    negated = None if power is None else producer(power.args[0], "negative")
    if power is None or negated is None or producer(negated.args[0], "abs") is None:
        return None
    return ops.libm("softplus", power.args[0])


@rule("multiply")
def recognize_mish(call: ir.Call) -> Value | None:
    """Matches x * tanh(softplus(x)), which is how ONNX spells Mish before opset 18."""
    for x, gate in operand_orders(call):
        tanh = producer(gate, "tanh")
        if tanh is not None and x.same_as(_argument_of(tanh.args[0], "softplus")):
            return ops.libm("mish", x)
    return None
