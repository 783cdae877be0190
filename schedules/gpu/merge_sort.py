"""A stable merge sort on a GPU, in which every element gets a thread."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.loops import load
from tessera_tvm.ir.types import Dim, as_dim, as_expr
from tessera_tvm.schedules.common import ix, vec
from tessera_tvm.schedules.gpu.emitter import THREADS, GpuEmitter
from tessera_tvm.schedules.gpu.threads import thread_knobs
from tessera_tvm.schedules.plan import Plan, Space, powers_of_two

SortKey = Callable[[Dim, Dim], ir.Expr]  # reads the key at a row and a position


@dataclass(frozen=True)
class SortPlan(Plan):
    threads: int
    run: int  # the length of the first sorted runs, which are ranked by counting

    PLAIN: ClassVar = {"run": 1}


def choose(function: tirx.PrimFunc, target: GpuTarget) -> SortPlan:
    return SortPlan("short runs by counting, then merges by binary search", THREADS, 512)


def space(default: SortPlan, function: tirx.PrimFunc, target: GpuTarget) -> Space[SortPlan]:
    return Space(
        default, {"threads": thread_knobs(target)["threads"], "run": powers_of_two(16, 4096)}
    )


def first_where(e: GpuEmitter, start: Dim, stop: Dim, reached: Callable[[Dim], ir.Expr]) -> Dim:
    """Binary-searches for the first position at which `reached` holds, or returns `stop`."""
    low, high = e.register(as_expr(start), "low"), e.register(as_expr(stop), "high")
    with e.loop_while(low.get() < high.get()):
        middle = e.let((low.get() + high.get()) >> as_expr(1), "middle")
        with e.when(reached(middle)):
            high.set(middle)
        with e.otherwise():
            low.set(middle + 1)
    return low.get()


def merge_sort(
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

            before = first_where(e, start, ix.min(start + width, size), follows) - start
            e.store(target, position, row, ix.div(run, 2) * 2 * width + ix.mod(i, width) + before)

    width = e.register(as_expr(plan.run), "width")
    with e.loop_while(width.get() < size):
        merge(order, spare, e.let(width.get(), "width"))
        merge(spare, order, e.let(width.get() * 2, "width"))
        width.set(width.get() * 4)
