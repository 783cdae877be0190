"""Recognizes RMS norm, layer norm and softmax that a model computes from elementary operators."""

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import constant, dtype, producer, rank, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.graph import op_name, operand_orders, reduced_axes, with_args
from tessera_tvm.ir.types import WIDE_FLOATS, Value, is_one, is_static, same_shape
from tessera_tvm.passes.rewrite import rewriter, rule


def _trailing_reduction(value: Value, name: str) -> tuple[Value, int] | None:
    """Returns (x, count) if `value` is the keepdims reduction `name` of x's last `count` axes."""
    reshape = producer(value, "reshape")
    call = producer(value if reshape is None else reshape.args[0], name)
    if call is None:
        return None
    x, axes = call.args[0], reduced_axes(call)
    kept = (*shape(x)[: rank(x) - len(axes)], *(1,) * len(axes))
    last = axes == tuple(range(rank(x) - len(axes), rank(x)))
    return (x, len(axes)) if axes and last and same_shape(shape(value), kept) else None


def _under_root(factor: Value, dividing: bool) -> Value | None:
    """Returns v if multiplying by `factor` (or `dividing` by it) amounts to dividing by sqrt(v)."""
    inverse = producer(factor, "divide")
    if inverse is not None and scalar_value(inverse.args[0]) == 1:
        return _under_root(inverse.args[1], not dividing)
    root = producer(factor, "sqrt" if dividing else "rsqrt")
    return None if root is None else root.args[0]


def _mean_square(value: Value, x: Value) -> tuple[int, float] | None:
    """Returns (count, epsilon) if `value` is mean(x * x) over the last `count` axes + epsilon."""
    total = producer(value, "add")
    for mean, epsilon in () if total is None else operand_orders(total):
        found, number = _trailing_reduction(mean, "mean"), scalar_value(epsilon)
        square = None if found is None else producer(found[0], "multiply")
        if found and number is not None and square is not None and all(map(x.same_as, square.args)):
            return found[1], number
    return None


@rule("multiply", "divide")
def recognize_norm(call: ir.Call) -> Value | None:
    for x, factor in operand_orders(call):
        variance = _under_root(factor, dividing=op_name(call) == "divide")
        found = None if variance is None else _mean_square(variance, x)
        if found is None or dtype(x) not in WIDE_FLOATS or not same_shape(shape(x), shape(call)):
            continue
        count, epsilon = found
        sizes, axes = shape(x)[-count:], list(range(-count, 0))
        if not is_static(sizes):
            continue
        ones = constant(np.ones(sizes, dtype(x)), "gamma")
        centred = producer(x, "subtract")
        mean = None if centred is None else _trailing_reduction(centred.args[1], "mean")
        if centred is not None and mean and mean[0].same_as(centred.args[0]) and mean[1] == count:
            zeros = constant(np.zeros(sizes, dtype(x)), "beta")
            return R.nn.layer_norm(mean[0], ones, zeros, axes, epsilon)
        return R.nn.rms_norm(x, ones, axes, epsilon)
    return None


@rule("nn.layer_norm", "nn.rms_norm")
def stored_affine(call: ir.Call) -> Value | None:
    """Materializes a constant scale or shift that is a broadcast, since norms cannot fuse one."""
    x, *affine = call.args
    known = {a: w for a in affine if not evaluate.literal(a) and (w := evaluate.weight(a))}
    if not known:
        return None
    return with_args(call, x, *(rewriter().weight(known[a]) if a in known else a for a in affine))


def _is_filled(value: Value, number: float) -> bool:
    weight = evaluate.literal(value)
    return weight is not None and bool((weight.array() == number).all())


@rule("multiply", "add")
def absorb_affine(call: ir.Call) -> Value | None:
    """Moves the scale or shift that follows a norm into the norm, if it has none of its own."""
    for result, term in operand_orders(call):
        norm = producer(result, "nn.layer_norm", "nn.rms_norm")
        if norm is None or not rewriter().used_once(result):
            continue
        x, gamma, *beta = norm.args
        sizes, count = shape(term), rank(gamma)
        trailing = sorted(a % rank(x) for a in norm.attrs.axes) == list(range(rank(x)))[-count:]
        fits = same_shape(sizes[-count:], shape(gamma)) and all(map(is_one, sizes[:-count]))
        keeps_rank = rank(call) == rank(x)
        if not (trailing and fits and keeps_rank and all(_is_filled(b, 0) for b in beta)):
            continue
        if op_name(call) == "multiply" and _is_filled(gamma, 1):
            return with_args(norm, x, R.reshape(term, shape(gamma)), *beta)
        if op_name(call) == "add" and beta:
            return with_args(norm, x, gamma, R.reshape(term, shape(gamma)))
    return None


@rule("divide")
def recognize_softmax(call: ir.Call) -> Value | None:
    """Matches only the form that subtracts the maximum, as the other overflows on large inputs."""
    weights, total = producer(call.args[0], "exp"), _trailing_reduction(call.args[1], "sum")
    shifted = None if weights is None else producer(weights.args[0], "subtract")
    if shifted is None:
        return None
    peak = _trailing_reduction(shifted.args[1], "max")
    if not (total and peak and total[1] == peak[1] == 1 and dtype(call) in WIDE_FLOATS):
        return None
    matches = total[0].same_as(call.args[0]) and peak[0].same_as(shifted.args[0])
    return R.nn.softmax(peak[0], -1) if matches else None
