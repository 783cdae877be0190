"""Recognizes the norms and softmaxes that a model computes from elementary operators."""

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops.normalization import is_plain_group_norm
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import constant, dtype, producer, rank, shape, shape_at_rank
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.graph import op_name, operand_orders, reduced_axes, with_args
from tessera_tvm.ir.types import WIDE_FLOATS, Value, is_static, same_dim, same_shape
from tessera_tvm.passes.rewrite import rewriter, rule

Axes = tuple[int, ...]
_NORMS = ("nn.layer_norm", "nn.rms_norm", "nn.group_norm")


def _row_reduction(value: Value, name: str) -> tuple[Value, Axes] | None:
    """Returns (x, axes) if `value` is the keepdims reduction `name` of one axis or the last few."""
    reshape = producer(value, "reshape")
    call = producer(value if reshape is None else reshape.args[0], name)
    if call is None:
        return None
    x, axes = call.args[0], reduced_axes(call)
    kept = [1 if axis in axes else size for axis, size in enumerate(shape(x))]
    is_row = len(axes) == 1 or (axes and axes[0] == rank(x) - len(axes))
    return (x, axes) if is_row and same_shape(shape(value), kept) else None


def _under_root(factor: Value, dividing: bool) -> Value | None:
    """Returns v if multiplying by `factor` (or `dividing` by it) amounts to dividing by sqrt(v)."""
    inverse = producer(factor, "divide")
    if inverse is not None and scalar_value(inverse.args[0]) == 1:
        return _under_root(inverse.args[1], not dividing)
    root = producer(factor, "sqrt" if dividing else "rsqrt")
    return None if root is None else root.args[0]


def _mean_square(value: Value, x: Value) -> tuple[Axes, float] | None:
    """Returns (axes, epsilon) if `value` is mean(x * x) over those axes + epsilon."""
    total = producer(value, "add")
    for mean, epsilon in () if total is None else operand_orders(total):
        found, number = _row_reduction(mean, "mean"), scalar_value(epsilon)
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
        reduced, epsilon = found
        sizes, axes = tuple(shape(x)[n] for n in reduced), [n - rank(x) for n in reduced]
        if not is_static(sizes):
            continue
        ones = constant(np.ones(sizes, dtype(x)), "gamma")
        centred = producer(x, "subtract")
        mean = None if centred is None else _row_reduction(centred.args[1], "mean")
        if centred is not None and mean and mean[0].same_as(centred.args[0]) and mean[1] == reduced:
            zeros = constant(np.zeros(sizes, dtype(x)), "beta")
            return R.nn.layer_norm(mean[0], ones, zeros, axes, epsilon)
        return R.nn.rms_norm(x, ones, axes, epsilon)
    return None


@rule(*_NORMS)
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


def _lines_up(norm: ir.Call, term: Value) -> bool:
    """Tells whether `term` broadcasts against a norm's result just as the norm's own scale does."""
    grouped = op_name(norm) == "nn.group_norm"
    if grouped and not is_plain_group_norm(norm):
        return False
    axes = [1] if grouped else [axis % rank(norm) for axis in norm.attrs.axes]
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape(norm))]
    return axes == sorted(axes) and same_shape(shape_at_rank(term, rank(norm)), sizes)


@rule("multiply", "add")
def absorb_affine(call: ir.Call) -> Value | None:
    """Moves the scale or shift that follows a norm into the norm, if it has none of its own."""
    for result, term in operand_orders(call):
        norm = producer(result, *_NORMS)
        if norm is None or not rewriter().used_once(result):
            continue
        x, gamma, *beta = norm.args
        if (
            rank(call) != rank(x)
            or not _lines_up(norm, term)
            or not all(_is_filled(b, 0) for b in beta)
        ):
            continue
        if op_name(call) == "multiply" and _is_filled(gamma, 1):
            return with_args(norm, x, R.reshape(term, shape(gamma)), *beta)
        if op_name(call) == "add" and beta:
            return with_args(norm, x, gamma, R.reshape(term, shape(gamma)))
    return None


@rule("reshape")
def recognize_group_norm(call: ir.Call) -> Value | None:
    """Matches an instance norm, or a plain layer norm, of a view with groups as its second axis."""
    norm = producer(call.args[0], "nn.group_norm", "nn.layer_norm")
    if norm is None or producer(norm.args[0], "reshape") is None or min(rank(norm), rank(call)) < 3:
        return None
    (batch, groups, *_), (items, channels, *_) = shape(norm), shape(call)
    grouped, gamma, beta = norm.args
    if not (same_dim(batch, items) and is_static([groups, channels]) and groups and channels):
        return None
    if channels % groups or [a % rank(norm) for a in norm.attrs.axes] != [*range(2, rank(norm))]:
        return None
    if op_name(norm) == "nn.layer_norm":
        if not (dtype(call) in WIDE_FLOATS and _is_filled(gamma, 1) and _is_filled(beta, 0)):
            return None
        gamma, beta = (constant(np.full(channels, n, dtype(call))) for n in (1, 0))
    elif is_plain_group_norm(norm) and norm.attrs.num_groups == groups:
        columns = (R.reshape(x, (groups, 1)) for x in (gamma, beta))
        repeated = (R.broadcast_to(x, (groups, channels // groups)) for x in columns)
        gamma, beta = (R.reshape(x, (channels,)) for x in repeated)
    else:
        return None
    x, axes = R.reshape(grouped, shape(call)), list(range(2, rank(call)))
    return R.nn.group_norm(x, gamma, beta, groups, 1, axes, norm.attrs.epsilon)


@rule("divide")
def recognize_softmax(call: ir.Call) -> Value | None:
    """Matches only the form that subtracts the maximum, as the other overflows on large inputs."""
    weights, total = producer(call.args[0], "exp"), _row_reduction(call.args[1], "sum")
    shifted = None if weights is None else producer(weights.args[0], "subtract")
    if shifted is None:
        return None
    peak = _row_reduction(shifted.args[1], "max")
    if not (
        total and peak and total[1] == peak[1] and len(peak[1]) == 1 and dtype(call) in WIDE_FLOATS
    ):
        return None
    matches = total[0].same_as(call.args[0]) and peak[0].same_as(shifted.args[0])
    return R.nn.softmax(peak[0], peak[1][0] - rank(call)) if matches else None
