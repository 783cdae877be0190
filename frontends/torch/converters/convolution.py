"""Convolution and pooling."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tvm.relax import op as R

from tessera_tvm.frontends.ops import convolution, pooling, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Value, is_float

Ints = Sequence[int] | int


def per_axis(values: Ints, count: int) -> list[int]:
    """Expands an argument to one value for each spatial axis. A single value stands for all."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


def _batched(x: Value, count: int, function: Callable[[Value], Value]) -> Value:
    """Applies a function of (batch, channel, *spatial) to a tensor whose batch axis is optional."""
    if rank(x) == count + 2:
        return function(x)
    return shapes.select(function(shapes.unsqueeze(x, 0)), 0, 0)


@converts(aten.conv1d, aten.conv2d, aten.conv3d)
def conv(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints | str,
    dilation: Ints,
    groups: int,
) -> Value:
    count = rank(weight) - 2
    strides, dilations = per_axis(stride, count), per_axis(dilation, count)
    if padding == "same":
        totals = [d * (size - 1) for d, size in zip(dilations, shape(weight)[2:], strict=True)]
        pads = [(total // 2, total - total // 2) for total in totals]
    else:
        pads = [(pad, pad) for pad in per_axis(0 if isinstance(padding, str) else padding, count)]
    apply = partial(convolution.convolution, strides=strides, pads=pads, dilations=dilations)
    return _batched(x, count, lambda x: apply(x, weight, bias, groups=groups))


@converts(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    output_padding: Ints,
    groups: int,
    dilation: Ints,
) -> Value:
    count = rank(weight) - 2

    apply = partial(
        convolution.transposed_convolution,
        strides=per_axis(stride, count),
        pads=[(pad, pad) for pad in per_axis(padding, count)],
        dilations=per_axis(dilation, count),
        output_padding=per_axis(output_padding, count),
    )

    return _batched(x, count, lambda x: apply(x, weight, bias, groups=groups))


@converts(aten.convolution)
def any_convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Value:
    if transposed:
        return conv_transpose(x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(x, weight, bias, stride, padding, dilation, groups)


def _windows(
    count: int, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, ceil_mode: bool
) -> list[pooling.Window]:
    parts = (per_axis(x, count) for x in (kernel, stride or kernel, dilation, padding, padding))
    return [pooling.Window(k, s, d, a, b, ceil_mode) for k, s, d, a, b in zip(*parts, strict=True)]


def _average(
    x: Value, windows: list[pooling.Window], count_padding: bool, divisor: int | None = None
) -> Value:
    if is_float(dtype(x)):
        return pooling.average_pool(x, windows, count_padding, divisor)
    # Integers are summed first and then divided, so the result is truncated only once.
    ones = shapes.full((1, 1, *shape(x)[2:]), 1, "float64")
    share = pooling.average_pool(ones, windows, count_padding, divisor)
    counts = R.round(P.div(pooling.sum_pool(ones, windows), share))
    sums = R.round(pooling.sum_pool(P.cast(x, "float64"), windows))
    return P.cast(P.div(sums, counts), dtype(x))


def _register_pools(count: int) -> None:
    def operator(name: str) -> object:
        return getattr(aten, name.replace("#", f"{count}d"))

    @converts(operator("max_pool#"))
    def max_pool(x: Value, *geometry: Any) -> Value:
        return _batched(x, count, lambda x: pooling.max_pool(x, _windows(count, *geometry)))

    @converts(operator("max_pool#_with_indices"))
    def max_pool_with_indices(x: Value, *geometry: Any) -> tuple[Value, Value]:
        windows = _windows(count, *geometry)
        indices = _batched(x, count, lambda x: pooling.max_pool_indices(x, windows))
        return max_pool(x, *geometry), indices

    @converts(operator("avg_pool#"))
    def average_pool(
        x: Value, kernel: Ints, stride: Ints, padding: Ints, ceil_mode: bool, *divisor: Any
    ) -> Value:
        windows = _windows(count, kernel, stride, padding, 1, ceil_mode)
        return _batched(x, count, lambda x: _average(x, windows, *divisor))

    @converts(operator("adaptive_avg_pool#"))
    def adaptive_average_pool(x: Value, _sizes: object, *, call: Call) -> Value:
        return _batched(x, count, lambda x: pooling.adaptive_average_pool(x, call.shape[-count:]))

    @converts(operator("adaptive_max_pool#"))
    def adaptive_max_pool(x: Value, _sizes: object, *, call: Call) -> tuple[Value, Value]:
        sizes = call.shape[-count:]
        values = _batched(x, count, lambda x: pooling.adaptive_max_pool(x, sizes))
        return values, _batched(x, count, lambda x: pooling.adaptive_max_pool_indices(x, sizes))

    if count > 1:
        converts(operator("_adaptive_avg_pool#"))(adaptive_average_pool)


for _count in (1, 2, 3):
    _register_pools(_count)
