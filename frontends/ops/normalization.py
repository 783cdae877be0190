"""Normalization layers. A weight or a bias of None is left out."""

from collections.abc import Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.types import Value, as_expr, numel, same_shape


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
    x: Value, groups: int, weight: Value | None, bias: Value | None, eps: float
) -> Value:
    """Normalizes each group of channels. The weight and the bias have one element per channel."""
    x = emit(x)
    batch, channels, *rest = shape(x)
    rows = [as_expr(size) for size in (batch, groups, channels // groups * numel(rest))]
    grouped = emit(R.reshape(P.widen(x), rows))
    mean, variance = moments(grouped, [2])
    normal = P.mul(P.sub(grouped, mean), P.div(1, R.sqrt(P.add(variance, eps))))
    weight, bias = (p if p is None else along(p, 1, rank(x)) for p in (weight, bias))
    return _affine(emit(R.reshape(normal, x.ty.shape)), weight, bias, dtype(x))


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
