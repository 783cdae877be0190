"""Scatters on a GPU, which sort the updates by their destinations."""

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir import combiners
from tessera_tvm.ir.loops import MEANING, arrays_of, load
from tessera_tvm.ir.types import Dim, as_dim, as_expr, numel
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.gpu.emitter import GpuEmitter
from tessera_tvm.schedules.gpu.merge_sort import SortPlan, choose, first_where, merge_sort, space


def _emit(function: tirx.PrimFunc, plan: SortPlan, target: GpuTarget) -> tirx.PrimFunc:
    """Has each result find its own updates and apply them in order, which needs no atomics."""
    e, (source, places, updates, result) = GpuEmitter(target), arrays_of(function)
    kind, count = str(function.attrs[MEANING]).partition(".")[2], as_dim(places.shape[0])
    shape = tuple(map(as_dim, result.shape))

    def place(_: Dim, k: Dim) -> ir.Expr:
        return ix.clamp(load(places, k), shape[1])

    order, spare = (e.scratch(name, "int64", (1, count)) for name in ("order", "spare"))
    merge_sort(e, plan, place, order, spare)
    with e.for_each(numel(shape), plan.threads) as item:
        o, i, j = (as_expr(e.let(c)) for c in ix.unravel(item, shape))
        value = e.register(load(source, o, i, j), "value")
        first = e.let(first_where(e, 0, count, lambda n: place(0, load(order, 0, n)) >= i))
        stop = e.let(first_where(e, first, count, lambda n: place(0, load(order, 0, n)) > i))
        first = e.let(ix.max(first, stop - 1)) if kind == "last" else first
        with e.range(stop - first, "n") as n:
            update = e.keep(load(updates, o, load(order, 0, first + n), j))
            value.set(update if kind == "last" else combiners.combine(kind, value.get(), update))
        e.store(result, value.get(), o, i, j)
    return function.with_body(e.body())


IMPLEMENTATION = Implementation(SortPlan, choose, _emit, space)
