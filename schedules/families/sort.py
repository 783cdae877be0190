"""The `sort` and `scatter` families on a GPU: a stable merge sort, and a scatter built on it.

Both arrive as `custom_kernel`s, whose own loops run on a CPU. Every element gets a thread.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir import combiners
from tessera_tvm.ir.loops import MEANING, arrays_of, load
from tessera_tvm.ir.types import Dim, as_dim, as_expr, numel
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.gpu.emitter import THREADS, GpuEmitter
from tessera_tvm.schedules.gpu.threads import thread_knobs
from tessera_tvm.schedules.plan import Plan, Space, powers_of_two

SortKey = Callable[[Dim, Dim], ir.Expr]  # reads the key at a row and a position


@dataclass(frozen=True)
class SortPlan(Plan):
    threads: int
    run: int  # the length of the first sorted runs, which are ranked by counting

    PLAIN: ClassVar = {"run": 1}


def _choose(function: tirx.PrimFunc, target: GpuTarget) -> SortPlan:
    return SortPlan("short runs by counting, then merges by binary search", THREADS, 512)


def _space(default: SortPlan, function: tirx.PrimFunc, target: GpuTarget) -> Space[SortPlan]:
    return Space(
        default, {"threads": thread_knobs(target)["threads"], "run": powers_of_two(16, 4096)}
    )


def _first_where(e: GpuEmitter, start: Dim, stop: Dim, reached: Callable[[Dim], ir.Expr]) -> Dim:
    """Binary-searches for the first position at which `reached` holds, or returns `stop`."""
    low, high = e.register(as_expr(start), "low"), e.register(as_expr(stop), "high")
    with e.loop_while(low.get() < high.get()):
        middle = e.let((low.get() + high.get()) >> as_expr(1), "middle")
        with e.when(reached(middle)):
            high.set(middle)
        with e.otherwise():
            low.set(middle + 1)
    return low.get()


def _sort(
    e: GpuEmitter, plan: SortPlan, key: SortKey, order: tirx.Buffer, spare: tirx.Buffer
) -> None:
    """Fills `order`, of shape (rows, size), with the permutation that sorts each row."""
    rows, size = map(as_dim, order.shape)

    each = partial(e.for_each, ix.mul(rows, size), plan.threads)
    with each() as item:
        row, i = e.let(ix.div(item, size), "row"), e.let(ix.mod(item, size), "i")
        start, own = e.let(ix.div(i, plan.run) * plan.run, "start"), e.keep(key(row, i))
        place = e.register(as_expr(start), "place")
        with e.range(ix.min(size - start, plan.run), "n") as n:
            other = e.keep(key(row, start + n))
            first = tirx.Or(other < own, tirx.And(vec.equal(other, own), as_expr(start + n) < i))
            place.set(place.get() + vec.cast(first, "int64"))
        e.store(order, as_expr(i), row, place.get())
    if isinstance(size, int) and size <= plan.run:
        return

    def merge(source: tirx.Buffer, target: tirx.Buffer, width: Dim) -> None:
        with each() as item:
            row, i = e.let(ix.div(item, size), "row"), e.let(ix.mod(item, size), "i")
            run, position = e.let(ix.div(i, width), "run"), e.let(load(source, row, i), "position")
            is_left, own = vec.equal(ix.mod(run, 2), 0), e.keep(key(row, position))
            start = e.let(ix.min((run ^ as_expr(1)) * width, size), "start")

            def follows(place: Dim) -> ir.Expr:  # of equal keys, the left run's come first
                other = e.keep(key(row, load(source, row, place)))
                return tirx.Or(other > own, tirx.And(is_left, vec.equal(other, own)))

            before = _first_where(e, start, ix.min(start + width, size), follows) - start
            e.store(target, position, row, ix.div(run, 2) * 2 * width + ix.mod(i, width) + before)

    width = e.register(as_expr(plan.run), "width")
    with e.loop_while(width.get() < size):
        merge(order, spare, e.let(width.get(), "width"))
        merge(spare, order, e.let(width.get() * 2, "width"))
        width.set(width.get() * 4)


def _emit_sort(function: tirx.PrimFunc, plan: SortPlan, target: GpuTarget) -> tirx.PrimFunc:
    e, (keys, order, spare) = GpuEmitter(target), arrays_of(function)
    _sort(e, plan, lambda row, i: load(keys, row, i), order, spare)
    return function.with_body(e.body())


def _emit_scatter(function: tirx.PrimFunc, plan: SortPlan, target: GpuTarget) -> tirx.PrimFunc:
    """Has each result find its own updates and apply them in order, which needs no atomics."""
    e, (source, places, updates, result) = GpuEmitter(target), arrays_of(function)
    kind, count = str(function.attrs[MEANING]).partition(".")[2], as_dim(places.shape[0])
    shape = tuple(map(as_dim, result.shape))

    def place(_: Dim, k: Dim) -> ir.Expr:
        return ix.clamp(load(places, k), shape[1])

    order, spare = (e.scratch(name, "int64", (1, count)) for name in ("order", "spare"))
    _sort(e, plan, place, order, spare)
    with e.for_each(numel(shape), plan.threads) as item:
        o, i, j = (as_expr(e.let(c)) for c in ix.unravel(item, shape))
        value = e.register(load(source, o, i, j), "value")
        first = e.let(_first_where(e, 0, count, lambda n: place(0, load(order, 0, n)) >= i))
        stop = e.let(_first_where(e, first, count, lambda n: place(0, load(order, 0, n)) > i))
        first = e.let(ix.max(first, stop - 1)) if kind == "last" else first
        with e.range(stop - first, "n") as n:
            update = e.keep(load(updates, o, load(order, 0, first + n), j))
            value.set(update if kind == "last" else combiners.combine(kind, value.get(), update))
        e.store(result, value.get(), o, i, j)
    return function.with_body(e.body())


SORT = Family(
    "sort",
    meanings=["argsort"],
    gpu=Implementation(SortPlan, _choose, _emit_sort, _space),
    scratch_results=1,
)
SCATTER = Family(
    "scatter",
    meanings=[f"scatter.{kind}" for kind in ("last", "sum", "prod", "max", "min")],
    gpu=Implementation(SortPlan, _choose, _emit_scatter, _space),
)
