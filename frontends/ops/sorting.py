"""Sorting, searching, and selections whose size depends on the data. NaN sorts above infinity."""

from typing import NamedTuple

from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.reduction import reduce, scan
from tessera_tvm.frontends.ops.scatter import scatter
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, rank, read_sizes, shape
from tessera_tvm.ir.loops import Loops, Variable, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr, highest, is_empty, is_float, lowest, numel


def _keys(x: Value) -> Value:
    """Returns int64 sort keys that are ordered as the elements of `x` are."""
    x = P.widen(x)
    if dtype(x) == "uint64":
        return emit(R.bitwise_xor(P.cast(x, "int64"), P.cast(lowest("int64"), "int64")))
    if not is_float(dtype(x)):
        return P.cast(x, "int64")
    integer = dtype(x).replace("float", "int")
    bits = emit(ops.bitcast(x, integer))
    ordered = P.where(P.lt(bits, 0), P.sub(lowest(integer), bits), bits)  # both zeros become 0
    return P.cast(P.where(P.ne(x, x), highest(integer), ordered), "int64")


def _merge_runs(
    loops: Loops, keys: tirx.Buffer, source: tirx.Buffer, target: tirx.Buffer, row: Dim, width: Dim
) -> None:
    """Writes the loops that merge each pair of adjacent sorted runs of `width` positions."""
    size = keys.shape[1]
    with loops.range((size + 2 * width - 1) // (2 * width), "pair") as pair:
        start = loops.let(pair * 2 * width, "start")
        middle = loops.let(tirx.min(start + width, size), "middle")
        stop = loops.let(tirx.min(start + 2 * width, size), "stop")
        heads = loops.local("heads", "int64", 2)
        loops.store(heads, as_expr(start), 0)
        loops.store(heads, as_expr(middle), 1)
        with loops.range(stop - start, "k") as k:
            left, right = (loops.let(load(heads, side), "head") for side in (0, 1))
            a, b = (loops.let(load(source, row, tirx.min(i, size - 1))) for i in (left, right))
            in_order = tirx.Or(right >= stop, load(keys, row, a) <= load(keys, row, b))
            with loops.when(tirx.And(left < middle, in_order)):
                loops.store(target, a, row, start + k)
                loops.store(heads, left + 1, 0)
            with loops.otherwise():
                loops.store(target, b, row, start + k)
                loops.store(heads, right + 1, 1)


def _merge_sort(loops: Loops, keys: tirx.Buffer, order: tirx.Buffer, spare: tirx.Buffer) -> None:
    rows, size = keys.shape
    with loops.range(rows, "row", parallel=True) as row:
        with loops.range(size) as i:
            loops.store(order, as_expr(i), row, i)
        width = Variable(loops, "width", 1)
        with loops.loop_while(width.get() < size):
            for source, target in ((order, spare), (spare, order)):
                _merge_runs(loops, keys, source, target, row, loops.let(width.get(), "run"))
                width.set(width.get() * 2)


def argsort(x: Value, axis: int, descending: bool = False) -> Value:
    """Returns the int64 positions that sort `x` along `axis`. The sort is stable."""
    x = emit(x)
    if rank(x) == 0 or is_empty(shape(x)):
        return shapes.full(shape(x), 0, "int64")
    keys = shapes.move_axis(R.bitwise_not(_keys(x)) if descending else _keys(x), axis, -1)
    table = (numel(shape(keys)[:-1]), shape(keys)[-1])
    rows, results = shapes.reshape(keys, table), [(table, "int64")] * 2
    order, _ = custom_kernel("argsort", [rows], results, _merge_sort, "argsort")
    return shapes.move_axis(shapes.reshape(order, shape(keys)), -1, axis)


def sort(x: Value, axis: int, descending: bool = False) -> tuple[Value, Value]:
    """Returns the sorted values, and their positions in `x`."""
    x = emit(x)
    order = argsort(x, axis, descending)
    return indexing.lookup_elements(x, order, axis) if rank(x) else x, order


def top_k(x: Value, k: Dim, axis: int, largest: bool = True) -> tuple[Value, Value]:
    """Returns the first `k` values and positions of `sort`. The axis must have that many."""
    x = emit(x)
    if rank(x) == 0:
        return sort(x, axis)
    order = shapes.narrow(argsort(x, axis, largest), axis, 0, k)
    return indexing.lookup_elements(x, order, axis), order


def search_sorted(table: Value, values: Value, right: bool = False) -> Value:
    """Finds insertion points in `table`, which is one sorted row or one per row of `values`."""
    table, values = _keys(table), _keys(values)
    rows, size = numel(shape(table)[:-1]), shape(table)[-1]
    if is_empty((rows, size, *shape(values))):
        return shapes.full(shape(values), 0, "int64")
    count = shape(values)[-1] if rank(table) > 1 else numel(shape(values))

    def write(
        loops: Loops, sorted_rows: tirx.Buffer, sought: tirx.Buffer, result: tirx.Buffer
    ) -> None:
        with loops.range(rows * count, "place", parallel=True) as place:
            row, i = as_expr(place) // count, as_expr(place) % count
            bounds = loops.local("bounds", "int64", 2)
            loops.store(bounds, as_expr(0), 0)
            loops.store(bounds, as_expr(size), 1)
            with loops.loop_while(load(bounds, 0) < load(bounds, 1)):
                middle = loops.let((load(bounds, 0) + load(bounds, 1)) // 2, "middle")
                entry, value = load(sorted_rows, row, middle), load(sought, row, i)
                with loops.when(entry <= value if right else entry < value):
                    loops.store(bounds, middle + 1, 0)
                with loops.otherwise():
                    loops.store(bounds, middle, 1)
            loops.store(result, load(bounds, 0), row, i)

    operands = [shapes.reshape(table, (rows, size)), shapes.reshape(values, (rows, count))]
    (result,) = custom_kernel("search_sorted", operands, [((rows, count), "int64")], write)
    return shapes.reshape(result, shape(values))


def true_positions(mask: Value) -> Value:
    """Returns the row-major offsets of the non-zero elements. Their count is a new symbol."""
    flags = P.cast(P.cast(shapes.flatten(mask), "bool"), "int64")
    (size,) = shape(flags)
    count = tirx.Var("count", "int64")
    read_sizes(reduce("sum", flags, [0], True), [count])
    if is_empty([size]):
        return shapes.full([count], 0, "int64")

    def write(loops: Loops, source: tirx.Buffer, result: tirx.Buffer) -> None:
        found = Variable(loops, "found", 0)
        with loops.range(size) as i, loops.when(load(source, i) > 0):
            loops.store(result, as_expr(i), found.get())
            found.set(found.get() + 1)

    return custom_kernel("true_positions", [flags], [((count,), "int64")], write, "positions")[0]


def nonzero(x: Value) -> list[Value]:
    """Returns the coordinates of the non-zero elements, as one tensor for each axis."""
    x = emit(x)
    positions, sizes = true_positions(x), [shapes.max_dim(size, 1) for size in shape(x)]
    quotients = (P.floor_div(positions, numel(sizes[axis + 1 :])) for axis in range(len(sizes)))
    return list(map(P.floor_mod, quotients, sizes))


class Unique(NamedTuple):
    values: Value
    first: Value  # where each value first occurs
    inverse: Value  # which value each element has
    counts: Value


def unique(x: Value, axis: int = 0, *, consecutive: bool = False) -> Unique:
    """Finds the sorted distinct slices along `axis`, or one slice for each run if `consecutive`."""
    x = emit(x)
    moved = shapes.move_axis(x, axis, 0)
    size, width = shape(moved)[0], numel(shape(moved)[1:])
    rows = shapes.reshape(moved, (size, width))
    steps = order = shapes.iota(size)
    for column in () if consecutive else reversed(range(width)):
        keys = indexing.lookup(shapes.select(rows, 1, column), order, 0)
        order = indexing.lookup(order, argsort(keys, 0), 0)
    rows = indexing.lookup(rows, order, 0)
    previous = indexing.lookup(rows, P.where(P.lt(steps, 1), 0, P.sub(steps, 1)), 0)
    starts = emit(R.logical_or(reduce("max", P.ne(rows, previous), [1]), P.lt(steps, 1)))
    first = indexing.lookup(order, true_positions(starts), 0)
    groups = P.sub(scan("sum", P.cast(starts, "int64"), 0), 1)
    ones = shapes.full([size], 1, "int64")
    counts = scatter(shapes.full(shape(first), 0, "int64"), groups, ones, 0, "sum")
    values = indexing.lookup(x, first, axis)
    return Unique(values, first, scatter(ones, order, groups, 0, None), counts)
