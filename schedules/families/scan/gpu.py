"""Prefix scans on a GPU. They arrive as TIR, from the reference of `tessera.cumulative`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from tvm import tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir import combiners
from tessera_tvm.ir.loops import MEANING, arrays_of, load
from tessera_tvm.ir.types import Dim, as_dim, as_expr, is_float, is_one
from tessera_tvm.schedules.common import Vector, ix, vec
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.gpu.emitter import THREADS, GpuEmitter, next_power_of_two
from tessera_tvm.schedules.plan import Plan, Space, powers_of_two, typical


@dataclass(frozen=True)
class ScanPlan(Plan):
    threads: int  # per scanned line; with 1, a block scans many lines

    PLAIN: ClassVar = {"threads": 1}


def _sizes(function: tirx.PrimFunc) -> tuple[Dim, ...]:
    """Returns the input's sizes before, along and after the scanned axis."""
    return tuple(map(as_dim, arrays_of(function)[0].shape))


def _choose(function: tirx.PrimFunc, target: GpuTarget) -> ScanPlan:
    _, length, inner = _sizes(function)
    if target.strict:
        return ScanPlan("strict numerics need the terms to be combined in order", 1)
    if typical(length) < target.warp or (not is_one(inner) and typical(inner) >= target.warp):
        return ScanPlan("lines are short, or neighbouring ones are contiguous", 1)
    threads = min(next_power_of_two(typical(length)), target.max_threads)
    return ScanPlan("a block scans each part of a line by shuffles, with a carry", threads)


def _scan_line(
    e: GpuEmitter,
    kind: str,
    dtype: str,
    length: Dim,
    term: Callable[[Dim], Vector],
    store: Callable[[Dim, Vector], None],
    threads: int,
) -> None:
    identity = vec.number(combiners.identity(kind, dtype), dtype)
    carry, warp = e.register(identity, "carry"), e.target.warp

    def combine(a: Vector, b: Vector) -> Vector:
        return e.keep(combiners.combine(kind, a, b))

    if threads == 1:
        with e.range(length) as i:
            carry.set(combine(carry.get(), e.keep(vec.cast(term(i), dtype))))
            store(i, carry.get())
        return
    lane, own = e.let(ix.mod(e.thread, warp), "lane"), e.let(ix.div(e.thread, warp), "warp")
    warp_totals = e.shared("totals", dtype, threads // warp)
    with e.range(ix.ceil_div(length, threads), "stretch") as stretch:
        i, value = e.let(stretch * threads + e.thread, "i"), e.register(identity, "value")
        with e.when(i < length):
            value.set(vec.cast(term(i), dtype))
        for distance in (1 << n for n in range(warp.bit_length() - 1)):
            earlier = e.shuffle(value.get(), ix.max(lane - distance, 0))
            value.set(vec.select(lane >= distance, combine(earlier, value.get()), value.get()))
        with e.when(vec.equal(lane, warp - 1)):
            e.put(warp_totals, own, value.get())
        e.barrier()
        with e.range(threads // warp, "other") as other:
            with e.when(vec.equal(own, as_expr(other))):
                value.set(combine(carry.get(), value.get()))
            carry.set(combine(carry.get(), e.keep(e.get(warp_totals, other))))
        with e.when(i < length):
            store(i, value.get())
        e.barrier()


def _emit(function: tirx.PrimFunc, plan: ScanPlan, target: GpuTarget) -> tirx.PrimFunc:
    e, (source, result) = GpuEmitter(target), arrays_of(function)
    outer, length, inner = _sizes(function)
    kind, stored = str(function.attrs[MEANING]).partition(".")[2], str(source.dtype)
    lines = ix.mul(outer, inner)
    with e.for_each(lines, THREADS) if plan.threads == 1 else e.launch(lines, plan.threads) as line:
        o, j = e.let(ix.div(line, inner), "o"), e.let(ix.mod(line, inner), "j")

        def term(i: Dim) -> Vector:
            return load(source, o, i, j)

        def store(i: Dim, total: Vector) -> None:
            e.store(result, vec.cast(total, stored), o, i, j)

        dtype = "float64" if is_float(stored) else stored
        _scan_line(e, kind, dtype, length, term, store, plan.threads)
    return function.with_body(e.body())


def _space(default: ScanPlan, function: tirx.PrimFunc, target: GpuTarget) -> Space[ScanPlan]:
    threads = [1, *powers_of_two(target.warp, target.max_threads)]
    return Space(default, {"threads": threads}, ordering=("threads",))


IMPLEMENTATION = Implementation(ScanPlan, _choose, _emit, _space)
