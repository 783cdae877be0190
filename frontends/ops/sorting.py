"""Sorting, searching, and selections whose size depends on the data. NaN sorts above infinity."""

import functools
from collections.abc import Collection
from typing import NamedTuple

from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import within
from tessera_tvm.frontends.ops.reduction import reduce, scan
from tessera_tvm.frontends.ops.scatter import scatter
from tessera_tvm.ir.builder import dtype, emit, rank, read_sizes, shape
from tessera_tvm.ir.control import Iteration, cond, loop
from tessera_tvm.ir.ops import shape_operand
from tessera_tvm.ir.types import Dim, Value, is_empty, is_integer, is_one, numel
from tessera_tvm.schedules.families.nonzero import PACK_MASK, SET_BITS
from tessera_tvm.schedules.families.search import SEARCH_SORTED
from tessera_tvm.schedules.families.sort.operators import NTH_ELEMENT, PARTIAL_SORT, sort_keys

_LONG_UNIQUE = 4096  # from this many integers on, a test for a narrow range is worth its branch
_FEW_CHOICES = 12  # up to this many, comparing with each is cheaper than a search


def _moved_back(pair: Value, axis: int) -> tuple[Value, Value]:
    """Returns a selection's values and positions, with their last axis moved to `axis`."""
    pair = emit(pair)
    return shapes.move_axis(pair[0], -1, axis), shapes.move_axis(pair[1], -1, axis)


def top_k(x: Value, k: Dim, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """Returns the first `k` values and positions of `sort`. The axis must have that many."""
    x = emit(x)
    if rank(x) == 0:
        return x, shapes.full((), 0, "int64")
    if is_empty(sizes := shapes.replaced(shape(x), axis % rank(x), k)) or is_empty(shape(x)):
        return shapes.full(sizes, 0, dtype(x)), shapes.full(sizes, 0, "int64")
    rows = shapes.move_axis(x, axis, -1)
    return _moved_back(PARTIAL_SORT(rows, shape_operand((k,)), descending=bool(largest)), axis)


def sort(x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    """Returns the sorted values, and their positions in `x`. The sort is stable."""
    x = emit(x)
    return top_k(x, shape(x)[axis] if rank(x) else 1, axis, descending)


def argsort(x: Value, axis: int, descending: bool = False) -> Value:
    """Returns the int64 positions that sort `x` along `axis`. The sort is stable."""
    return sort(x, axis, descending)[1]


def nth_element(x: Value, nth: Value, axis: int) -> tuple[Value, Value]:
    """Returns the values and positions that `sort` has at the checked ranks `nth`.

    The results have the shape of `x` with 1 at `axis`, to which `nth` must broadcast.
    """
    x = emit(x)
    sizes = shapes.replaced(shape(x), axis % rank(x), 1)
    nth = shapes.broadcast_to(indexing.checked(nth, shape(x)[axis], wrap=False), sizes)
    if is_empty(shape(x)):
        return P.cast(nth, dtype(x)), nth
    operands = (shapes.move_axis(operand, axis, -1) for operand in (x, nth))
    return _moved_back(NTH_ELEMENT(*operands, descending=False), axis)


def search_sorted(table: Value, values: Value, right: bool = False) -> Value:
    """Finds insertion points in `table`, which is one sorted row or one per row of `values`."""
    table, values = sort_keys(table), sort_keys(values)
    if dtype(table) != dtype(values):
        table, values = P.cast(table, "int64"), P.cast(values, "int64")
    rows, size = numel(shape(table)[:-1]), shape(table)[-1]
    if is_empty((rows, size, *shape(values))):
        return shapes.full(shape(values), 0, "int64")
    count = shape(values)[-1] if rank(table) > 1 else numel(shape(values))
    operands = shapes.reshape(table, (rows, size)), shapes.reshape(values, (rows, count))
    return shapes.reshape(SEARCH_SORTED(*operands, right=bool(right)), shape(values))


def true_coordinates(x: Value) -> Value:
    """Returns a row of coordinates for each non-zero element. Their count is a new symbol."""
    mask, count = P.cast(shapes.at_least_1d(x), "bool"), tirx.Var("count", "int64")
    sizes = (count, rank(mask))
    if is_empty(shape(mask)):
        read_sizes(shapes.full([1], 0, "int64"), [count])
        return shapes.full(sizes, 0, "int64")
    packed = emit(PACK_MASK(mask))
    words, counts = emit(packed[0]), emit(packed[1])
    ends = scan("sum", counts, 0)
    read_sizes(reduce("sum", counts, [0], True), [count])
    return emit(SET_BITS(words, ends, shape_operand(shape(mask)), shape_operand(sizes)))


def true_positions(mask: Value) -> Value:
    """Returns the row-major offsets of the non-zero elements. Their count is a new symbol."""
    return shapes.flatten(true_coordinates(shapes.flatten(mask)))


def nonzero(x: Value) -> list[Value]:
    """Returns the coordinates of the non-zero elements, as one tensor for each axis."""
    found = true_coordinates(x := emit(x))
    return [shapes.select(found, 1, axis) for axis in range(rank(x))]


def run_starts(x: Value, axis: int) -> Value:
    """Tells for each element whether it is the first along `axis`, or unlike the one before it."""
    x = emit(x)
    axis, size = axis % rank(x), shape(x)[axis]
    later = shapes.max_dim(size - 1, 0)
    unlike = P.ne(shapes.narrow(x, axis, size - later, later), shapes.narrow(x, axis, 0, later))
    first = shapes.full(shapes.replaced(shape(x), axis, 1), True, "bool")
    return shapes.narrow(shapes.concat([first, unlike], axis), axis, 0, size)


def is_in(x: Value, choices: Value) -> Value:
    """Tells for each element of `x` whether it equals one of `choices`, of the same dtype."""
    choices = shapes.flatten(choices)
    (count,) = shape(choices)
    if isinstance(count, int) and count <= _FEW_CHOICES:
        tests = (P.eq(x, shapes.select(choices, 0, n)) for n in range(count))
        return emit(functools.reduce(R.logical_or, tests, shapes.full(shape(x), False, "bool")))
    table, _ = sort(choices, 0)
    places = search_sorted(table, x)
    nearest = indexing.lookup(table, P.minimum(places, shapes.max_dim(count - 1, 0)), 0)
    return emit(R.logical_and(P.eq(x, nearest), P.lt(places, count)))


class Unique(NamedTuple):
    values: Value
    first: Value  # where each value first occurs
    inverse: Value  # which value each element has
    counts: Value


def unique(
    x: Value,
    axis: int = 0,
    *,
    consecutive: bool = False,
    wanted: Collection[str] = Unique._fields,
) -> Unique:
    """Finds the sorted distinct slices along `axis`, or one slice for each run if `consecutive`.

    The fields of the result that are not `wanted` may be left empty.
    """
    x = emit(x)
    size = shape(x)[axis]
    is_short = isinstance(size, int) and size < _LONG_UNIQUE
    if consecutive or rank(x) > 1 or is_short or not is_integer(dtype(x)) or dtype(x) == "uint64":
        return _unique_by_sorting(x, axis, consecutive)
    wide = P.cast(x, "int64")
    low = reduce("min", wide, None)
    spread = P.sub(reduce("max", wide, None), low)  # negative if it overflows
    names = ["values", *(name for name in Unique._fields[1:] if name in wanted)]

    def chosen(found: Unique) -> list[Value]:
        return [getattr(found, name) for name in names]

    results = cond(
        within(spread, 0, 2 * size),
        lambda: chosen(_unique_by_counting(x, low, spread)),
        lambda: chosen(_unique_by_sorting(x, 0, False)),
    )
    fields = dict.fromkeys(Unique._fields, shapes.full([0], 0, "int64"))
    for name, result in zip(names, results, strict=True):
        fields[name] = result if name == "inverse" else shapes.reshape(result, shape(results[0]))
    return Unique(**fields)


def _unique_by_counting(x: Value, low: Value, spread: Value) -> Unique:
    """Tallies a vector of integers, which lie from `low` to `low + spread`, in a histogram."""
    (size,), bins = shape(x), tirx.Var("bins", "int64")
    read_sizes(shapes.reshape(P.add(spread, 1), [1]), [bins])
    offsets = P.sub(P.cast(x, "int64"), low)
    ones = shapes.full([size], 1, "int64")
    counts = scatter(shapes.full([bins], 0, "int64"), offsets, ones, 0, "sum")
    first = scatter(shapes.full([bins], size, "int64"), offsets, shapes.iota(size), 0, "min")
    ranks = P.sub(scan("sum", P.cast(P.gt(counts, 0), "int64"), 0), 1)
    present = true_positions(counts)
    return Unique(
        P.cast(P.add(present, low), dtype(x)),
        indexing.lookup(first, present, 0),
        indexing.lookup(ranks, offsets, 0),
        indexing.lookup(counts, present, 0),
    )


def _unique_by_sorting(x: Value, axis: int, consecutive: bool) -> Unique:
    moved = shapes.move_axis(x, axis, 0)
    size, width = shape(moved)[0], numel(shape(moved)[1:])
    rows = shapes.reshape(moved, (size, width))
    order = shapes.iota(size)
    if is_one(width) and not consecutive:
        rows, order = sort(shapes.flatten(rows), 0)
        rows = shapes.unsqueeze(rows, 1)
    elif not consecutive:

        def sort_by_next(state: list[Value]) -> Iteration:
            column, order = P.sub(state[0], 1), state[1]
            keys = indexing.lookup(indexing.lookup(rows, column, 1), order, 0)
            return P.gt(column, 0), [column, indexing.lookup(order, argsort(keys, 0), 0)], []

        if not is_empty([width]):
            order = loop(P.gt(width, 0), [P.cast(width, "int64"), order], sort_by_next)[0][1]
        rows = indexing.lookup(rows, order, 0)
    if is_one(width):
        starts = run_starts(shapes.flatten(rows), 0)
    else:  # slices without elements are all equal
        differs = reduce("max", run_starts(rows, 0), [1])
        starts = emit(R.logical_or(differs, P.lt(shapes.iota(size), 1)))
    places = true_positions(starts)
    ends = shapes.concat([places, shapes.full([1], size, "int64")], 0)
    counts = P.sub(shapes.narrow(ends, 0, 1, shape(places)[0]), places)
    inverse = P.sub(scan("sum", P.cast(starts, "int64"), 0), 1)
    if not consecutive:
        places = indexing.lookup(order, places, 0)
        inverse = scatter(shapes.full([size], 0, "int64"), order, inverse, 0, None)
    return Unique(indexing.lookup(x, places, axis), places, inverse, counts)
