"""The `counting_sort` family, which groups a scatter's updates by destination on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Dim, as_expr, tensor_type
from tessera_tvm.schedules.common import Emitter, ix
from tessera_tvm.schedules.cpu.emitter import CpuKernel
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.plan import Plan, Space, powers_of_two

_MAX_PIECES = 64
_PIECE_KEYS = 512  # the fewest keys that are worth a task


def _result_types(call: ir.Call) -> ir.TupleType:
    (size,) = dims(call.args[1].values)
    return ir.TupleType([tensor_type([size + 1], "int64"), call.args[0].ty])


# `counting_sort(keys, shape_operand([size]))` sorts int64 keys, clamped below `size`, stably. It
# returns `(edges, order)`, where `order[edges[n]:edges[n + 1]]` are the positions of the key n.
counting_sort = Operator("counting_sort", _result_types)


@dataclass(frozen=True)
class CountingPlan(Plan):
    pieces: int  # the tasks, which first partition the keys by their high bits if more than 1

    PLAIN: ClassVar = {"pieces": 1}


def _choose(call: ir.Call, target: CpuTarget) -> CountingPlan:
    if target.cores < 4:
        return CountingPlan("too few threads to repay a partition", 1)
    pieces = min(2 * target.cores, _MAX_PIECES)
    return CountingPlan("threads partition the keys, and then each sorts some buckets", pieces)


def _advance(e: Emitter, counters: tirx.Buffer, at: Dim, step: Dim = 1) -> Dim:
    """Adds `step` to a counter, and returns the value that it had."""
    at = e.let(at, "counter")
    before = e.keep(e.get(counters, at), "before")
    e.put(counters, at, before + step)
    return before


def _sort_bucket(
    kernel: CpuKernel,
    keys: tuple[Dim, Dim],
    places: tuple[Dim, Dim],
    key: Callable[[Dim], Dim],
    position: Callable[[Dim], Dim],
) -> None:
    """Sorts the entries at a range of `places`, which are all those with a range of `keys`."""
    e, (edges, order), (low, high), (start, stop) = kernel.e, kernel.results, keys, places
    with e.range(high - low, "n") as n:
        e.put(edges, low + n + 1, as_expr(0))
    with e.range(stop - start, "k") as k:
        _advance(e, edges, key(start + k) + 1)
    total = e.register(as_expr(start), "total")
    with e.range(high - low, "n") as n:  # each key's end begins as its start
        count = e.keep(e.get(edges, low + n + 1), "count")
        e.put(edges, low + n + 1, total.get())
        total.set(total.get() + count)
    with e.range(stop - start, "k") as k:
        e.put(order, _advance(e, edges, key(start + k) + 1), as_expr(position(start + k)))


def _sort_in_parallel(
    kernel: CpuKernel,
    pieces: int,
    key: Callable[[Dim], Dim],
    keys: tirx.Buffer,
    positions: tirx.Buffer,
) -> None:
    """Partitions the entries into the workspaces `keys` and `positions`, and sorts each bucket."""
    e, size, (count,) = kernel.e, dims(kernel.call.args[1].values)[0], kernel.shapes[1]
    bits = e.register(as_expr(0), "bits")
    with e.loop_while((as_expr(pieces) << bits.get()) < size):
        bits.set(bits.get() + 1)
    shift = e.let(bits.get(), "shift")
    cursors = e.local("cursors", "int64", pieces * pieces)  # for each piece, one for each bucket
    starts = e.local("starts", "int64", pieces + 1)

    def partition(piece: Dim, move: bool) -> None:
        start, length = e.share(count, piece, pieces)
        with e.range(length, "k") as k:
            own = e.let(key(start + k), "key")
            place = _advance(e, cursors, piece * pieces + (own >> shift))
            if move:
                e.put(keys, place, own)
                e.put(positions, place, start + k)

    with e.range(pieces, "piece", parallel=True) as piece:
        with e.range(pieces, "bucket") as bucket:
            e.put(cursors, piece * pieces + bucket, as_expr(0))
        partition(piece, move=False)
    e.put(starts, 0, as_expr(0))
    with e.range(pieces, "bucket") as bucket:
        total = e.register(e.get(starts, bucket), "total")
        with e.range(pieces, "piece") as piece:
            found = e.keep(e.get(cursors, piece * pieces + bucket), "found")
            e.put(cursors, piece * pieces + bucket, total.get())
            total.set(total.get() + found)
        e.put(starts, bucket + 1, total.get())
    with e.range(pieces, "piece", parallel=True) as piece:
        partition(piece, move=True)
    with e.range(pieces, "bucket", parallel=True) as bucket:
        low, high = (e.let(ix.min(n << shift, size), "key") for n in (bucket, bucket + 1))
        start, stop = (e.let(e.get(starts, n), "place") for n in (bucket, bucket + 1))
        _sort_bucket(
            kernel,
            (low, high),
            (start, stop),
            lambda k: e.get(keys, k),
            lambda k: e.get(positions, k),
        )


def _emit(kernel: CpuKernel, plan: CountingPlan) -> None:
    e, size, (count,) = kernel.e, dims(kernel.call.args[1].values)[0], kernel.shapes[1]

    def key(k: Dim) -> Dim:
        return ix.clamp(kernel.read(kernel.call.args[0], [k]), size)

    e.put(kernel.results[0], 0, as_expr(0))
    enough = plan.pieces * _PIECE_KEYS
    with e.when(as_expr(size) > 0):
        if plan.pieces == 1 or (isinstance(count, int) and count < enough):
            _sort_bucket(kernel, (0, size), (0, count), key, lambda k: k)
            return
        with e.when(as_expr(count) < enough):
            _sort_bucket(kernel, (0, size), (0, count), key, lambda k: k)
        with (
            e.otherwise(),
            e.scratch("keys", "int64", count) as keys,
            e.scratch("positions", "int64", count) as positions,
        ):
            _sort_in_parallel(kernel, plan.pieces, key, keys, positions)


COUNTING_SORT = Family(
    "counting_sort",
    [counting_sort.name],
    cpu=Implementation(
        CountingPlan,
        _choose,
        _emit,
        lambda plan, call, target: Space(plan, {"pieces": powers_of_two(1, _MAX_PIECES)}),
    ),
    flops=lambda call, shape_of: 0,
)
