"""Normalization layers. A weight or a bias of None is left out."""

from collections.abc import Sequence

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import (
    Dim,
    Value,
    is_empty,
    is_one,
    is_static,
    numel,
    same_dim,
    same_shape,
)
from tessera_tvm.schedules.families.reduction import statistics


def moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    """Returns the mean and the biased variance, in at least float32, with the reduced axes kept."""
    x = P.widen(x)
    mean = emit(R.mean(x, list(axes), keepdims=True))
    centred = P.sub(x, mean)
    return mean, emit(R.mean(P.mul(centred, centred), list(axes), keepdims=True))


def layer_norm(x: Value, axis: int, weight: Value | None, bias: Value | None, eps: float) -> Value:
    """Normalizes over the axes from `axis` on. The weight and the bias broadcast against `x`."""
    x = emit(x)
    axes = list(range(axis % rank(x), rank(x)))
    if _fits_relax_norm(weight, x, axis) and _fits_relax_norm(bias, x, axis):
        gamma, beta = _or_filled(weight, x, axis, 1), _or_filled(bias, x, axis, 0)
        return emit(R.nn.layer_norm(x, gamma, beta, axes, eps))
    return _affine(layer_norm(P.widen(x), axis, None, None, eps), weight, bias, dtype(x))


def rms_norm(x: Value, axis: int, weight: Value | None, eps: float) -> Value:
    x = emit(x)
    if _fits_relax_norm(weight, x, axis):
        axes = list(range(axis % rank(x), rank(x)))
        return emit(R.nn.rms_norm(x, _or_filled(weight, x, axis, 1), axes, eps))
    return _affine(rms_norm(P.widen(x), axis, None, eps), weight, None, dtype(x))


def batch_norm(
    x: Value, mean: Value, variance: Value, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """Normalizes with given statistics, which line up with the axes of `x` from the channel on."""
    wide = P.widen(x)
    factor = P.div(1, R.sqrt(P.add(P.cast(variance, dtype(wide)), eps)))
    factor = factor if weight is None else P.mul(factor, weight)
    shift = P.sub(0 if bias is None else P.cast(bias, dtype(wide)), P.mul(factor, mean))
    return _affine(wide, along(factor, 1, rank(x)), along(shift, 1, rank(x)), dtype(x))


def group_norm(
    x: Value, groups: Dim, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """Normalizes each group of channels. The weight and the bias have one element per channel."""
    x = emit(x)
    gamma, beta = (
        shapes.full(shape(x)[1:2], default, dtype(x))
        if given is None
        else shapes.reshape(given, shape(x)[1:2])
        for given, default in ((weight, 1), (bias, 0))
    )
    fits = rank(x) > 2 and is_static([groups, shape(x)[1]]) and not is_empty(shape(x))
    # TVM's operator takes only one dtype, and not bfloat16.
    if not fits or dtype(x) == "bfloat16" or {dtype(gamma), dtype(beta)} != {dtype(x)}:
        return decomposed_group_norm(x, groups, gamma, beta, eps)
    return emit(R.nn.group_norm(x, gamma, beta, groups, 1, list(range(2, rank(x))), eps))


def is_plain_group_norm(call: ir.Call) -> bool:
    """Tells whether a call of `nn.group_norm` has the form that `group_norm` gives."""
    attrs, count = call.attrs, rank(call)
    axes = [axis % count for axis in (attrs.channel_axis, *attrs.axes)]
    return bool(attrs.center and attrs.scale) and axes == list(range(1, count))


def decomposed_group_norm(x: Value, groups: Dim, gamma: Value, beta: Value, eps: float) -> Value:
    """Computes a group norm as statistics, and then arithmetic that is elementwise on `x` itself.

    That arithmetic works in any layout, and fuses with whatever follows it.
    """
    if is_empty(shape(x)):
        return x
    batch, channels, *rest = shape(x)
    members = 1 if same_dim(channels, groups) else channels // groups
    if is_one(members) and rest:
        mean, variance = statistics.moments(x, range(2, rank(x)))
    else:
        rows = shapes.reshape(x, (batch, groups, members * numel(rest)))
        mean, variance = statistics.moments(rows, [2])

    def per_channel(statistic: Value) -> Value:
        column = shapes.reshape(statistic, (batch, groups, 1))
        repeated = shapes.broadcast_to(column, (batch, groups, members))
        return shapes.reshape(repeated, (batch, channels, *[1] * len(rest)))

    scale = P.div(1, R.sqrt(P.add(per_channel(variance), eps)))
    # Negating the repeated mean makes it a stored tensor, which is read a vector at a time.
    centred = P.add(P.widen(x), R.negative(per_channel(mean)))
    scale = P.mul(scale, along(gamma, 1, rank(x)))
    return _affine(centred, scale, along(beta, 1, rank(x)), dtype(x))


def instance_norm(x: Value, weight: Value | None, bias: Value | None, eps: float) -> Value:
    return group_norm(x, shape(x)[1], weight, bias, eps)


def _fits_relax_norm(parameter: Value | None, x: Value, axis: int) -> bool:
    if parameter is None:
        return True
    return dtype(parameter) == dtype(x) and same_shape(shape(parameter), shape(x)[axis:])


def _or_filled(given: Value | None, x: Value, axis: int, default: int) -> Value:
    return shapes.full(shape(x)[axis:], default, dtype(x)) if given is None else given


def _affine(y: Value, weight: Value | None, bias: Value | None, result: str) -> Value:
    y = y if weight is None else P.mul(y, weight)
    return P.cast(y if bias is None else P.add(y, bias), result)
