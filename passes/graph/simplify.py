"""Removes data movement that cancels out, and simplifies arithmetic."""

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.builder import dtype, emit, producer, rank, scalar, shape
from tessera_tvm.ir.evaluate import scalar_value
from tessera_tvm.ir.graph import dims, op_name, operand_orders, permutation, reduced_axes, with_args
from tessera_tvm.ir.types import (
    WIDE_FLOATS,
    Dim,
    Value,
    is_float,
    is_one,
    matching_axes,
    numel,
    same_dim,
    same_shape,
)
from tessera_tvm.passes.rewrite import rule


@rule("reshape", "broadcast_to", "nn.pad", "strided_slice")
def same_shape_is_identity(call: ir.Call) -> Value | None:
    if op_name(call) == "strided_slice" and not call.attrs.assume_inbound:
        return None
    if op_name(call) == "nn.pad" and any(dims(call.attrs.pad_width)):
        return None
    return call.args[0] if same_shape(shape(call), shape(call.args[0])) else None


@rule("concat")
def concat_of_one(call: ir.Call) -> Value | None:
    parts = call.args[0].fields
    return parts[0] if len(parts) == 1 else None


def _sliced(part: Value, axis: int) -> tuple[Value, Dim] | None:
    """Returns the tensor of which `part` is one slice along `axis`, and the slice's position."""
    call = producer(part, "strided_slice")
    if call is None or not call.attrs.assume_inbound or not is_one(shape(part)[axis]):
        return None
    return (call.args[0], dims(call.args[2])[0]) if tuple(dims(call.args[1])) == (axis,) else None


@rule("concat")
def concat_of_own_slices(call: ir.Call) -> Value | None:
    """Removes the stacking of all of a tensor's slices, such as a complex tensor's two parts."""
    axis, whole = (call.attrs.axis or 0) % rank(call), None
    for position, part in enumerate(call.args[0].fields):
        found = _sliced(part, axis)
        if found is None or not same_dim(found[1], position):
            return None
        if whole is not None and not whole.same_as(found[0]):
            return None
        whole = found[0]
    return whole if whole is not None and same_shape(shape(whole), shape(call)) else None


@rule("astype")
def needless_cast(call: ir.Call) -> Value | None:
    """Removes a cast to the same dtype, or one that undoes a lossless widening."""
    (x,) = call.args
    if dtype(x) == dtype(call):
        return x
    inner = producer(x, "astype")
    if inner is None or dtype(inner.args[0]) != dtype(call):
        return None
    narrow, wide = numpy_dtype(dtype(call)), numpy_dtype(dtype(x))
    exact = np.can_cast(narrow, wide, "safe") and narrow.itemsize < wide.itemsize
    return inner.args[0] if exact else None


@rule("reshape", "broadcast_to")
def merge_repeats(call: ir.Call) -> Value | None:
    inner = producer(call.args[0], op_name(call))
    return None if inner is None else with_args(call, inner.args[0], call.args[1])


@rule("permute_dims")
def merge_permutes(call: ir.Call) -> Value | None:
    axes = permutation(call)
    if axes == tuple(range(len(axes))):
        return call.args[0]
    inner = producer(call.args[0], "permute_dims")
    if inner is None:
        return None
    return R.permute_dims(inner.args[0], [permutation(inner)[axis] for axis in axes])


@rule("reshape")
def permute_without_reshapes(call: ir.Call) -> Value | None:
    """Transposes directly where an exporter merged batch axes, transposed, and split them again."""
    middle = producer(call.args[0], "permute_dims")
    inner = None if middle is None else producer(middle.args[0], "reshape")
    if inner is None:
        return None
    source, merged, axes = inner.args[0], shape(inner), permutation(middle)
    parts: list[range] = []
    for merged_axes, source_axes in matching_axes(merged, shape(source)):
        if merged_axes.stop - merged_axes.start != 1:
            return None
        parts.append(range(source_axes.start, source_axes.stop))
    order = [axis for n in axes for axis in parts[n]]
    return R.reshape(R.permute_dims(source, order), shape(call))


@rule("multiply", "divide", "add", "subtract")
def neutral_operand(call: ir.Call) -> Value | None:
    """Removes x * 1 and x / 1, and for integers x + 0 and x - 0. In floats, -0.0 + 0.0 is 0.0."""
    neutral = 1 if op_name(call) in ("multiply", "divide") else 0
    if not neutral and is_float(dtype(call)):
        return None
    for x, other in operand_orders(call):
        if scalar_value(other) == neutral and same_shape(shape(x), shape(call)):
            return x
    return None


@rule("power")
def small_power(call: ir.Call) -> Value | None:
    """Strength-reduces the same exponents that PyTorch computes without `pow`."""
    x, exponent = call.args[0], scalar_value(call.args[1])
    if exponent is None or not is_float(dtype(x)) or not same_shape(shape(x), shape(call)):
        return None
    if exponent in (2, 3):
        square = R.multiply(x, x)
        return square if exponent == 2 else R.multiply(square, x)
    if exponent in (-1, -2):
        return R.divide(scalar(1, dtype(x)), x if exponent == -1 else R.multiply(x, x))
    unary = {1: emit, 0.5: R.sqrt, -0.5: R.rsqrt}.get(exponent)
    return unary(x) if unary else None


@rule("divide")
def sum_over_count(call: ir.Call) -> Value | None:
    total = producer(call.args[0], "sum")
    if total is None or dtype(call) not in WIDE_FLOATS:
        return None
    axes, divisor = reduced_axes(total), scalar_value(call.args[1])
    count = numel(shape(total.args[0])[axis] for axis in axes)
    if not isinstance(count, int) or count != divisor or is_one(count):
        return None
    return R.reshape(R.mean(total.args[0], axes, total.attrs.keepdims), shape(call))
