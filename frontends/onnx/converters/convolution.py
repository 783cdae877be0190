"""Convolutions and pooling."""

from collections.abc import Callable, Sequence

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import sizes
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import provable, simplified
from tessera_tvm.frontends.ops import convolution, indexing, pooling, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.pooling import Window
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Shape, Value, is_static, numel

Ints = list[int] | None
_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def per_axis(name: str, values: Ints, count: int, default: int) -> list[int]:
    """Validates an attribute that has `count` entries, and fills in `default` if it is absent."""
    values = values or [default] * count
    if len(values) != count or (default and min(values) < 1):
        raise sizes.mismatch(f"{name} is {values}, and needs {count} valid entries")
    return values


def to_channels_first(x: Value, channels_last: int) -> Value:
    return shapes.move_axis(x, -1, 1) if channels_last else x


def from_channels_first(x: Value, channels_last: int) -> Value:
    return shapes.move_axis(x, 1, -1) if channels_last else x


def add_channel_bias(y: Value, bias: Value | None) -> Value:
    bias = sizes.conform_optional(bias, shape(y)[1:2], "the bias")
    return y if bias is None else P.add(y, along(bias, 1, rank(y)))


def _split_padding(total: Dim, larger_last: bool) -> tuple[Dim, Dim]:
    small, large = simplified(total // 2), simplified(total - total // 2)
    return (small, large) if larger_last else (large, small)


def sliding_windows(
    lengths: Sequence[Dim],
    kernel: Sequence[Dim],
    strides: Ints,
    dilations: Ints,
    pads: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
) -> list[Window]:
    """Returns the window geometry for each spatial axis, from an operator's attributes."""
    count, mode = len(lengths), choice("auto_pad", auto_pad or "NOTSET", *_AUTO_PADS)
    if not is_static(kernel):
        raise Unsupported("with a kernel whose size is known only at run time")
    kernel = per_axis("the kernel's shape", list(kernel), count, 1)
    strides = per_axis("strides", strides, count, 1)
    dilations = per_axis("dilations", dilations, count, 1)
    pads = per_axis("pads", pads if mode == "NOTSET" else None, 2 * count, 0)
    result = []
    for i, length in enumerate(lengths):
        stride, reach, sides = strides[i], (kernel[i] - 1) * dilations[i] + 1, pads[i::count]
        if mode.startswith("SAME"):
            total = sizes.at_least(0, reach - 1 - (length + stride - 1) % stride)
            sides = list(_split_padding(total, mode == "SAME_UPPER"))
        ceil = bool(ceil_mode) and not mode.startswith("SAME")
        window = Window(kernel[i], stride, dilations[i], sides[0], sides[1], ceil)
        padded = length + window.before + window.overhang(length)
        sizes.require_at_most(reach, padded, "the padded input is smaller than the kernel")
        result.append(window)
    return result


def _checked_kernel(weight: Value, kernel_shape: Ints) -> Shape:
    kernel = kernel_shape or shape(weight)[2:]
    for own, stated in zip(shape(weight)[2:], kernel, strict=True):
        sizes.require_equal(own, stated, "the weight's shape and kernel_shape")
    return tuple(kernel)


@converts("Conv")
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    kernel, (outputs, inputs) = _checked_kernel(weight, kernel_shape), shape(weight)[:2]
    sizes.quotient(outputs, group, "the number of filters")
    x = sizes.conform(x, shapes.replaced(shape(x), 1, inputs * group), "the input")
    windows = sliding_windows(shape(x)[2:], kernel, strides, dilations, pads, auto_pad)
    return convolution.convolution(
        x,
        shapes.reshape(weight, (outputs, inputs, *kernel)),
        sizes.conform_optional(bias, [outputs], "the bias"),
        strides=[w.stride for w in windows],
        pads=[(w.before, w.after) for w in windows],
        dilations=[w.dilation for w in windows],
        groups=group,
    )


@converts("ConvTranspose")
def conv_transpose(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Value:
    kernel, (inputs, outputs) = _checked_kernel(weight, kernel_shape), shape(weight)[:2]
    if not is_static(kernel):
        raise Unsupported("with a kernel whose size is known only at run time")
    sizes.quotient(inputs, group, "the number of channels")
    x = sizes.conform(x, shapes.replaced(shape(x), 1, inputs), "the input")
    count, mode = rank(x) - 2, choice("auto_pad", auto_pad or "NOTSET", *_AUTO_PADS)
    strides = per_axis("strides", strides, count, 1)
    dilations = per_axis("dilations", dilations, count, 1)
    extra = per_axis("output_padding", output_padding, count, 0)
    pads = per_axis("pads", pads if mode == "NOTSET" else None, 2 * count, 0)
    crops = []
    for i, length in enumerate(shape(x)[2:]):
        full = strides[i] * (length - 1) + extra[i] + (kernel[i] - 1) * dilations[i] + 1
        crop = pads[i], pads[count + i]
        if output_shape:  # an output_shape above the full size is padded at the end
            total = sizes.at_least(0, full - output_shape[i - count])
            before, _ = _split_padding(total, mode == "SAME_UPPER")
            crop = before, simplified(full - output_shape[i - count] - before)
        elif mode.startswith("SAME"):
            total = sizes.at_least(0, full - length * strides[i])
            crop = _split_padding(total, mode == "SAME_UPPER")
        sizes.require_at_most(sum(crop) + 1, full, "the padding removes the whole result")
        crops.append(crop)
    return convolution.transposed_convolution(
        x,
        shapes.reshape(weight, (inputs, outputs, *kernel)),
        sizes.conform_optional(bias, [outputs * group], "the bias"),
        strides=strides,
        pads=crops,
        dilations=dilations,
        output_padding=extra,
        groups=group,
    )


def require_nonempty_image(x: Value) -> None:
    for length in shape(x)[2:]:
        sizes.require_at_most(1, length, "an axis to pool over is empty")


@converts("MaxPool", "AveragePool", "LpPool")
def pool(
    x: Value,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
    node: Node,
) -> tuple[Value, ...]:
    lengths = shape(x)[2:]
    windows = sliding_windows(lengths, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    require_nonempty_image(x)
    if node.operator == "AveragePool":
        if count_include_pad and any(map(_dilated_overhang, windows, lengths)):
            raise Unsupported("with dilations, ceil_mode and count_include_pad together")
        return (pooling.average_pool(x, windows, bool(count_include_pad)),)
    if node.operator == "LpPool":
        return (_lp_norm(x, p, lambda powers: pooling.sum_pool(powers, windows)),)
    y = pooling.max_pool(x, windows)
    return (y, _max_indices(x, windows, bool(storage_order))) if node.wants(1) else (y,)


def _dilated_overhang(window: Window, length: Dim) -> bool:
    """Tests for a dilated partial window, on whose divisor ONNX and ONNX Runtime disagree."""
    return window.dilation > 1 and not provable(window.overhang(length) <= window.after)


def _max_indices(x: Value, windows: list[Window], column_major: bool) -> Value:
    """Returns the offset of each maximum in the whole flattened input."""
    batch, channels, *lengths = shape(x)
    positions = pooling.max_pool_indices(x, windows)
    if column_major:
        numbers = shapes.reshape(shapes.iota(numel(lengths)), lengths[::-1])
        numbers = shapes.permute(numbers, range(len(lengths))[::-1])
        positions = indexing.lookup(shapes.flatten(numbers), positions, 0)
    planes = along(shapes.reshape(shapes.iota(batch * channels), (batch, channels)), 0, rank(x))
    return P.add(positions, P.mul(planes, numel(lengths)))


def _lp_norm(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    return P.cast(P.power(total(P.power(R.abs(P.widen(x)), p)), 1 / p), dtype(x))


@converts("GlobalAveragePool", "GlobalMaxPool")
def global_pool(x: Value, *, node: Node) -> Value:
    require_nonempty_image(x)
    kind = "max" if node.operator == "GlobalMaxPool" else "mean"
    return reduction.reduce(kind, x, range(2, rank(x)), True)


@converts("GlobalLpPool")
def global_lp_pool(x: Value, *, p: int = 2) -> Value:
    require_nonempty_image(x)
    return _lp_norm(x, p, lambda powers: reduction.reduce("sum", powers, range(2, rank(x)), True))
