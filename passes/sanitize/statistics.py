"""Replaces the sorts and statistics that TVM lacks on a CPU, or computes wrongly.

TVM's versions may drop NaN, or accumulate in too narrow a dtype. Here NaN sorts above infinity, and
counts as both the largest and the smallest element.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops import normalization, padding, reduction, shapes, sorting
from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.graph import op_name, reduced_axes
from tessera_tvm.ir.types import Value, is_float
from tessera_tvm.passes.rewrite import rule


def _along_axis(call: ir.Call) -> tuple[Value, int]:
    """Returns the call's operand and axis. If it has no axis, the operand is flattened."""
    x, axis = call.args[0], call.attrs.axis
    return (shapes.flatten(x), 0) if axis is None else (x, int(axis) % rank(x))


@rule("argmax", "argmin", required=True)
def nan_in_arg_extrema(call: ir.Call) -> Value:
    found = reduction.arg_reduce(op_name(call).removeprefix("arg"), *_along_axis(call))
    return shapes.reshape(cast(found, dtype(call)), shape(call))


@rule("sort", "argsort", required=True)
def stable_sort(call: ir.Call) -> Value:
    values, order = sorting.sort(*_along_axis(call), bool(call.attrs.descending))
    return values if op_name(call) == "sort" else cast(order, dtype(call))


@rule("topk", required=True)
def stable_top_k(call: ir.Call) -> Value:
    x, axis = _along_axis(call)
    count = int(call.attrs.k) if call.attrs.k > 0 else shape(x)[axis]
    values, order = sorting.top_k(x, count, axis, bool(call.attrs.largest))
    order = cast(order, str(call.attrs.dtype))
    return {"values": values, "indices": order}.get(call.attrs.ret_type, ir.Tuple([values, order]))


@rule("cumsum", "cumprod", required=True)
def cumulative_scan(call: ir.Call) -> Value:
    (x, axis), kind = _along_axis(call), op_name(call).removeprefix("cum")
    if call.attrs.exclusive:
        widths = [(1, -1), *[(0, 0)] * (rank(x) - 1 - axis)]
        x = padding.pad(x, widths, value=reduction.identity(kind, dtype(x)))
    return reduction.scan(kind, cast(x, dtype(call)), axis)


@rule("variance", "std", required=True)
def wide_variance(call: ir.Call) -> Value | None:
    if not is_float(dtype(call)):
        return None
    _, variance = normalization.moments(call.args[0], reduced_axes(call))
    result = R.sqrt(variance) if op_name(call) == "std" else variance
    return shapes.reshape(cast(result, dtype(call)), shape(call))
