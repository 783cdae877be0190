"""Normalization layers."""

from collections.abc import Sequence

import ml_dtypes
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.ops import normalization, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.frontends.torch.tensors import dtype_name
from tessera_tvm.ir.builder import dtype, rank
from tessera_tvm.ir.types import Value, is_empty, working_dtype

Parameter = Value | None  # a weight, a bias or a running statistic, any of which may be absent


@converts(aten.layer_norm)
def layer_norm(
    x: Value, sizes: Sequence[int], weight: Parameter, bias: Parameter, eps: float, *_: object
) -> Value:
    return normalization.layer_norm(x, rank(x) - len(sizes), weight, bias, eps)


@converts(aten.native_layer_norm)
def native_layer_norm(
    x: Value, sizes: Sequence[int], weight: Parameter, bias: Parameter, eps: float, *, call: Call
) -> list[Value]:
    mean, variance = normalization.moments(x, range(rank(x) - len(sizes), rank(x)))
    statistics = (mean, R.rsqrt(P.add(variance, eps)))
    saved = [P.cast(part, dtype_name(call.result[1].dtype)) for part in statistics]
    return [layer_norm(x, sizes, weight, bias, eps), *saved]


@converts(aten.rms_norm)
def rms_norm(x: Value, sizes: Sequence[int], weight: Parameter, eps: float | None) -> Value:
    if eps is None:
        eps = float(ml_dtypes.finfo(numpy_dtype(working_dtype(dtype(x)))).eps)
    return normalization.rms_norm(x, rank(x) - len(sizes), weight, eps)


@converts(aten.group_norm)
def group_norm(
    x: Value, groups: int, weight: Parameter, bias: Parameter, eps: float, *_: object
) -> Value:
    return normalization.group_norm(x, groups, weight, bias, eps)


@converts(aten.batch_norm)
def batch_norm(
    x: Value, *tensors: Parameter, training: bool, momentum: float, eps: float, cudnn_enabled: bool
) -> Value:
    weight, bias, mean, variance = tensors
    if training:
        moments = normalization.moments(x, [0, *range(2, rank(x))])
        mean, variance = map(shapes.flatten, moments)
    return normalization.batch_norm(x, mean, variance, weight, bias, eps)


@converts(aten._native_batch_norm_legit_no_training)
def inference_batch_norm(
    x: Value, *tensors: Parameter, momentum: float, eps: float, call: Call
) -> list[Value]:
    weight, bias, mean, variance = tensors
    saved = call.result[1]
    if not is_empty(saved.shape):
        raise Unsupported("with saved statistics")
    empty = shapes.full(saved.shape, 0, dtype_name(saved.dtype))
    return [normalization.batch_norm(x, mean, variance, weight, bias, eps), empty, empty]


@converts(aten.instance_norm)
def instance_norm(
    x: Value,
    weight: Parameter,
    bias: Parameter,
    mean: Parameter,
    variance: Parameter,
    use_input_stats: bool,
    _momentum: float,
    eps: float,
    *_: object,
) -> Value:
    if use_input_stats:
        return normalization.instance_norm(x, weight, bias, eps)
    return normalization.batch_norm(x, mean, variance, weight, bias, eps)
