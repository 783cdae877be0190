"""Reductions and prefix scans, whose axes may be given at run time."""

from collections.abc import Callable, Sequence
from functools import partial

from tvm.relax import op as R

from tessera_tvm.frontends.onnx import run_time_axes, sizes
from tessera_tvm.frontends.onnx.registry import Node, converts
from tessera_tvm.frontends.ops import padding, reduction, shapes, special
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, emit, rank, shape, size_tensor
from tessera_tvm.ir.types import Value, is_float, numel

Reducer = Callable[[Value, Sequence[int], bool], Value]


def _mean(x: Value, axes: Sequence[int], keep: bool) -> Value:
    if is_float(dtype(x)):
        return reduction.reduce("mean", x, axes, keep)
    total = reduction.reduce("sum", P.cast(x, "int64"), axes, keep)
    return P.div(total, sizes.at_least(1, numel(shape(x)[axis] for axis in axes)))


def _sum_of_squares(x: Value, axes: Sequence[int], keep: bool) -> Value:
    wide = P.widen(x)
    return reduction.reduce("sum", P.mul(wide, wide), axes, keep)


_REDUCERS: dict[str, Reducer] = {
    "ReduceSum": partial(reduction.reduce, "sum"),
    "ReduceProd": partial(reduction.reduce, "prod"),
    "ReduceMax": partial(reduction.reduce, "max"),
    "ReduceMin": partial(reduction.reduce, "min"),
    "ReduceMean": _mean,
    "ReduceSumSquare": _sum_of_squares,
    "ReduceL1": lambda x, *how: reduction.reduce("sum", special.absolute(x), *how),
    "ReduceL2": lambda x, *how: R.sqrt(_sum_of_squares(P.to_float(x), *how)),
    "ReduceLogSum": lambda x, *how: R.log(reduction.reduce("sum", P.to_float(x), *how)),
    "ReduceLogSumExp": lambda x, *how: reduction.log_sum_exp(P.to_float(x), *how),
}


@converts(*_REDUCERS)
def reduce(
    x: Value,
    given: Value | None = None,
    *,
    axes: list[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
    node: Node,
) -> Value:
    reducer = _REDUCERS[node.operator]
    named = axes or [] if given is None else sizes.static(given)
    if named is None:
        return P.cast(_over_run_time_axes(reducer, x, given, bool(keepdims)), dtype(x))
    if not named and not noop_with_empty_axes:
        named = list(range(rank(x)))
    chosen = sorted({sizes.axis_index(axis, rank(x)) for axis in named})
    return P.cast(reducer(x, chosen, bool(keepdims)), dtype(x))


def _over_run_time_axes(reducer: Reducer, x: Value, axes: Value, keep: bool) -> Value:
    """Reduces by splitting each axis into a kept and a reduced one, one of which has size 1."""
    count, own = sizes.count(axes), size_tensor(shape(x))
    mask = run_time_axes.axis_mask(axes, rank(x))
    kept = sizes.read(P.where(P.gt(mask, 0), 1, own))
    reduced = sizes.read(P.where(P.gt(mask, 0), own, 1))
    pairs = shapes.reshape(x, [size for pair in zip(kept, reduced, strict=True) for size in pair])
    y = reducer(pairs, range(1, 2 * rank(x), 2), False)
    return y if keep else shapes.reshape(y, run_time_axes.without_axes(kept, mask, count))


@converts("ArgMax", "ArgMin")
def arg_reduce(
    x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0, node: Node
) -> Value:
    axis, kind = sizes.axis_index(axis, rank(x)), node.operator[3:].lower()
    rows = sizes.at_most(1, numel(shapes.replaced(shape(x), axis)))
    sizes.require_at_most(rows, shape(x)[axis], f"{node.operator} of an empty axis has no result")
    return reduction.arg_reduce(kind, x, axis, bool(keepdims), last=bool(select_last_index))


@converts("LogCumSumExp")
def log_cumsum_exp(x: Value, *, axis: int = 0) -> Value:
    return reduction.scan("logaddexp", x, sizes.axis_index(axis, rank(x)))


_CUMULATIVE = {"CumSum": "sum", "CumProd": "prod"}


@converts(*_CUMULATIVE)
def cumulative(x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0, node: Node) -> Value:
    kind, own = _CUMULATIVE[node.operator], shape(x)
    axis = sizes.scalar(axis, "the axis")
    if (named := sizes.static(axis)) is not None:
        along_axis = sizes.axis_index(named[0], rank(x))
    else:
        x, along_axis = shapes.reshape(x, run_time_axes.around_axis(own, axis)), 1
    x = emit(R.flip(x, along_axis)) if reverse else x
    y = reduction.scan(kind, x, along_axis)
    if exclusive:
        widths = [(1, -1), *[(0, 0)] * (rank(x) - 1 - along_axis)]
        y = padding.pad(y, widths, value=reduction.identity(kind, dtype(x)))
    return shapes.reshape(R.flip(y, along_axis) if reverse else y, own)
