"""Sorting, searching, order statistics, and results whose size depends on the data."""

from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, scatter, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import reduce, scan
from tessera_tvm.frontends.torch.internals import OpOverloadPacket
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import rank, shape
from tessera_tvm.ir.types import Dim, Value, is_empty, numel
from tessera_tvm.schedules.families.sort.operators import sort_keys


@converts(aten.sort.default, aten.sort.stable)
def sort(x: Value, *, dim: int, descending: bool, stable: bool = True) -> tuple[Value, Value]:
    return sorting.sort(x, dim, descending)


@converts(aten.argsort.default, aten.argsort.stable)
def argsort(x: Value, *, dim: int, descending: bool, stable: bool = True) -> Value:
    return sorting.argsort(x, dim, descending)


@converts(aten.topk)
def topk(
    x: Value, k: Dim, dim: int, largest: bool, _sorted: bool, *, call: Call
) -> tuple[Value, Value]:
    if rank(x):
        call.sizes.require(k <= shape(x)[dim], f"there are at least {k} elements to choose from")
    return sorting.top_k(x, k, dim, largest)


def _order_statistic(x: Value, nth: Value, dim: int, call: Call) -> list[Value]:
    """Returns the `nth` smallest value along `dim`, counted from 0, and its position."""
    picked = sorting.nth_element(shapes.at_least_1d(x), nth, dim)
    return [shapes.reshape(part, call.shape) for part in picked]


@converts(aten.kthvalue.default)
def kthvalue(x: Value, k: Dim, dim: int, _keepdim: bool, *, call: Call) -> list[Value]:
    return _order_statistic(x, P.cast(k - 1, "int64"), dim, call)


def _median(operator: OpOverloadPacket, skip_nan: bool) -> None:
    @converts(operator.dim)
    def along(x: Value, dim: int, _keepdim: bool, *, call: Call) -> list[Value]:
        count = reduce("sum", P.cast(P.eq(x, x), "int64"), [dim], True)
        middle = P.div(P.maximum(P.sub(count, 1), 0), 2)
        if not skip_nan:  # then the median is the first NaN, which sorts after the numbers
            middle = P.where(P.lt(count, (shape(x) or (1,))[dim]), count, middle)
        return _order_statistic(x, middle, dim, call)

    @converts(operator.default)
    def overall(x: Value, *, call: Call) -> Value:
        if is_empty(shape(x)):
            return P.cast(float("nan"), call.dtype)
        return along(shapes.flatten(x), 0, False, call=call)[0]


_median(aten.median, skip_nan=False)
_median(aten.nanmedian, skip_nan=True)


@converts(aten.mode.default)
def mode(x: Value, dim: int, _keepdim: bool, *, call: Call) -> list[Value]:
    rows = shapes.move_axis(shapes.at_least_1d(x), dim, -1)
    ordered = sorting.sort(rows, -1)
    steps = shapes.iota(shape(rows)[-1])
    starts = scan("max", P.where(sorting.run_starts(sort_keys(ordered[0]), -1), steps, 0), -1)
    _, last = sorting.top_k(P.sub(steps, starts), 1, -1)  # of the first of the longest runs
    return [shapes.reshape(indexing.lookup_elements(x, last, -1), call.shape) for x in ordered]


@converts(aten.isin)
def isin(
    x: P.Operand, choices: P.Operand, *, assume_unique: bool, invert: bool, call: Call
) -> Value:
    found = sorting.is_in(P.cast(x, call.promoted), P.cast(choices, call.promoted))
    return R.logical_not(found) if invert else found


@converts(aten.searchsorted)
def searchsorted(
    table: Value,
    values: P.Operand,
    *,
    out_int32: bool,
    right: bool,
    side: str | None = None,
    sorter: Value | None = None,
    call: Call,
) -> Value:
    if sorter is not None:
        table = indexing.gather_elements(table, sorter, -1, wrap=False)
    table, values = P.cast(table, call.promoted), P.cast(values, call.promoted)
    return P.cast(sorting.search_sorted(table, values, right or side == "right"), call.dtype)


@converts(aten.bucketize)
def bucketize(
    values: P.Operand, table: Value, *, out_int32: bool, right: bool, call: Call
) -> Value:
    return searchsorted(table, values, out_int32=out_int32, right=right, call=call)


@converts(aten.nonzero)
def nonzero(x: Value) -> Value:
    return shapes.narrow(sorting.true_coordinates(x), 1, 0, rank(x))


@converts(aten.nonzero_static)
def nonzero_static(x: Value, *, size: Dim, fill_value: int) -> Value:
    found = nonzero(x)
    filler = shapes.full((size, rank(x)), fill_value, "int64")
    return shapes.narrow(shapes.concat([found, filler], 0), 0, 0, size)


def _unique(x: Value, dim: int | None, consecutive: bool, call: Call) -> list[Value]:
    source = shapes.flatten(x) if dim is None else x
    # PyTorch returns an empty tensor for each result that was not requested.
    extras = dict(zip(("inverse", "counts"), call.result[1:], strict=False))
    wanted = [name for name, example in extras.items() if not is_empty(example.shape)]
    found = sorting.unique(source, dim or 0, consecutive=consecutive, wanted=wanted)
    if dim is None and "inverse" in wanted:
        found = found._replace(inverse=shapes.reshape(found.inverse, shape(x)))
    kept = (
        getattr(found, name) if name in wanted else shapes.full(example.shape, 0, "int64")
        for name, example in extras.items()
    )
    return [found.values, *kept]


@converts(aten._unique, aten._unique2, aten.unique_dim)
def unique(x: Value, *_wanted: bool, dim: int | None = None, call: Call) -> list[Value]:
    return _unique(x, dim, False, call)


@converts(aten.unique_consecutive)
def unique_consecutive(x: Value, *_wanted: bool, dim: int | None, call: Call) -> list[Value]:
    return _unique(x, dim, True, call)


@converts(aten.repeat_interleave.Tensor)
def repeat_interleave(repeats: Value, *, output_size: Dim | None, call: Call) -> Value:
    repeats = indexing.checked(shapes.flatten(repeats), 1 << 62, wrap=False)
    total = call.sizes.unify(call.sizes.read(reduce("sum", repeats, None)), call.result.shape[0])
    # Each result is the number of runs that have ended at or before it.
    zeros, ones = shapes.full([total + 1], 0, "int64"), shapes.full(shape(repeats), 1, "int64")
    ended = scatter.scatter(zeros, scan("sum", repeats, 0), ones, 0, "sum")
    return P.cast(scan("sum", shapes.narrow(ended, 0, 0, total), 0), call.dtype)


@converts(aten.bincount)
def bincount(x: Value, weights: Value | None, at_least: Dim, *, call: Call) -> Value:
    x = P.cast(x, "int64")
    # As an unsigned number a negative element is the largest, so one pass also finds that.
    largest = indexing.checked(reduce("max", P.cast(x, "uint64"), None), 1 << 62, wrap=False)
    needed = P.add(largest, shapes.min_dim(numel(shape(x)), 1))
    length = call.sizes.read(P.maximum(needed, at_least))
    weights = shapes.full(shape(x), 1, call.dtype) if weights is None else weights
    zeros = shapes.full([length], 0, call.dtype)
    return scatter.scatter(zeros, x, weights, 0, "sum")
