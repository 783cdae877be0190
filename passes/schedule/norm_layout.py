"""Fits norms, softmaxes and reductions to the order in which their operands lie in memory."""

from collections.abc import Sequence

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.builder import dtype, emit, producer, rank, shape
from tessera_tvm.ir.graph import op_name, permutation, reduced_axes
from tessera_tvm.ir.types import WIDE_FLOATS, Value, is_static, same_dim
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.passes.schedule.decompose import reference_for
from tessera_tvm.passes.schedule.sinking import (
    channels_last_order,
    in_order,
    restored,
    stored_order,
)
from tessera_tvm.schedules.common.reduced_axes import Axes
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families.reduction import statistics, terms
from tessera_tvm.schedules.families.rows import cpu, row
from tessera_tvm.schedules.families.scan.operator import CUMULATIVE
from tessera_tvm.schedules.plan import typical

_FEW_ROWS, _LONG_ROW = 8, 1 << 17
_SHORT_ROW, _MANY_STEPS = 32, 16


def _joined(means: Value, variances: Value, axes: Sequence[int]) -> Value:
    """Joins the moments of equal parts: the variance within them plus that between their means."""
    mean, between = statistics.moments(means, axes)
    return ir.Tuple([mean, R.add(R.mean(variances, list(axes), keepdims=True), between)])


@rule(statistics.MOMENTS.name)
def group_moments_channels_last(call: ir.Call) -> Value | None:
    """Takes each channel's moments, whose vectors run across the channels, and then joins them."""
    view = producer(call.args[0], "reshape")
    if view is None or rank(view) != 3 or reduced_axes(call) != (2,):
        return None
    x, (batch, groups, _) = view.args[0], shape(view)
    if stored_order(x) != channels_last_order(rank(x)) or not same_dim(shape(x)[0], batch):
        return None
    if not (is_static([channels := shape(x)[1], groups]) and groups and channels % groups == 0):
        return None
    both = statistics.moments(x, range(2, rank(x)))
    means, variances = (emit(R.reshape(x, (batch, groups, channels // groups))) for x in both)
    return _joined(means, variances, [2])


@rule(*terms.REDUCTIONS, statistics.MOMENTS.name, statistics.EXTREMA.name)
def reduce_before_transpose(call: ir.Call) -> Value | None:
    """Reduces a transposed tensor as it is stored, and transposes the smaller result."""
    moved = producer(call.args[0], "permute_dims")
    if moved is None:
        return None
    (x,), order = moved.args, permutation(moved)
    axes = sorted(order[axis] for axis in reduced_axes(call))
    if op_name(call) in terms.REDUCTIONS:
        reduced = getattr(R, op_name(call))(x, axes, keepdims=True)
        return R.reshape(R.permute_dims(reduced, order), shape(call))
    pair = statistics.MOMENTS if op_name(call) == statistics.MOMENTS.name else statistics.EXTREMA
    both = emit(pair(x, axis=axes))
    return ir.Tuple([R.permute_dims(both[n], order) for n in (0, 1)])


@rule("sum", "mean", "max", "min", statistics.MOMENTS.name)
def reduce_outer_axes_first(call: ir.Call) -> Value | None:
    """Leaves a few contiguous terms for a second step, so that the first has whole vectors."""
    (x,), target, reduced = call.args, context().target, reduced_axes(call)
    axes = Axes(shape(x), reduced)
    if not isinstance(target, CpuTarget) or target.strict or dtype(x) not in WIDE_FLOATS:
        return None
    if not axes.along or typical(axes.width) >= _SHORT_ROW or typical(axes.steps) < _MANY_STEPS:
        return None
    outer = [axis for axis in reduced if axis < axes.row_axes[0]]
    if op_name(call) == statistics.MOMENTS.name:
        return _joined(*statistics.moments(x, outer), axes.row_axes)
    reduce = getattr(R, op_name(call))
    return R.reshape(reduce(reduce(x, outer, keepdims=True), axes.row_axes), shape(call))


@rule(CUMULATIVE.name)
def scan_before_transpose(call: ir.Call) -> Value | None:
    if not (order := stored_order(call.args[0])):
        return None
    x, axis = in_order(call.args[0], order), order.index(int(call.attrs["axis"]))
    return restored(CUMULATIVE(x, kind=call.attrs["kind"], axis=axis), order)


@rule(*row.SOFTMAXES, *row.NORMS)
def rows_before_transpose(call: ir.Call) -> Value | None:
    """Computes a softmax or a norm on a tensor as it is stored, if its rows lie differently there.

    A softmax across channels-last is left alone, since its kernel transposes as it reads.
    """
    (x, *affine), axes, name = call.args, row.axes_of(call), op_name(call)
    moved, last = producer(x, "permute_dims"), rank(call) - 1
    if moved is None or producer(moved.args[0], "permute_dims") is not None or len(axes) != 1:
        return None
    order = tuple(map(permutation(moved).index, range(rank(call))))
    if (axes[0] == last) == (axes[0] == order[-1]) or (name in row.SOFTMAXES and axes[0] != last):
        return None
    if axes[0] == last and not isinstance(context().target, CpuTarget):
        return None  # only a CPU has a kernel for strided rows
    (stored,), axis = moved.args, order.index(axes[0])
    if name == row.PRECISE_LOG_SOFTMAX.name:
        return restored(row.PRECISE_LOG_SOFTMAX(stored, axis=axis), order)
    how = (axis,) if name in row.SOFTMAXES else (*affine, [axis], call.attrs.epsilon)
    return restored(getattr(R.nn, name.removeprefix("nn."))(stored, *how), order)


@rule(*row.SOFTMAXES, *row.NORMS)
def stream_long_rows(call: ir.Call) -> Value | None:
    """Computes a softmax or a norm as reductions and arithmetic, if its rows are too long.

    Those read memory in order and share a row between threads. That is better for a few long rows,
    and for strided rows that do not fit L1.
    """
    target, (count, length) = context().target, row.as_rows(call)
    if not isinstance(target, CpuTarget) or family_of(call, target) is None:
        return None
    if cpu.is_strided(call):
        streams = not cpu.choose(call, target).staged
    else:
        streams = is_static([count, length]) and count < _FEW_ROWS and length >= _LONG_ROW
    return reference_for(call) if streams else None
