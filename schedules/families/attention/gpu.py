"""Flash attention on a GPU. A block of queries takes the keys a tile at a time.

Each warp owns whole queries, so the online softmax needs only shuffles among the lanes of a row.
If there are too few queries to fill the GPU, as in decoding, blocks also split the keys, and a
second launch merges their softmaxes in a fixed order.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from tvm import ir

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.types import Dim, Value, is_static, numel, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, casts, ix, vec
from tessera_tvm.schedules.families.attention import operator, semantics
from tessera_tvm.schedules.family import Implementation, Tiling
from tessera_tvm.schedules.gpu import atoms
from tessera_tvm.schedules.gpu.emitter import GpuKernel, dividing_lanes, in_bounds, max_lanes
from tessera_tvm.schedules.gpu.splits import (
    combining_cycles,
    own_length,
    split_counts,
    split_length,
)
from tessera_tvm.schedules.gpu.staging import Located, SharedTile, TileLoader, pipeline
from tessera_tvm.schedules.gpu.warp import WarpTile, blocks_per_sm, epilogue_bytes
from tessera_tvm.schedules.plan import Plan, Space, typical

_QUERIES = (8, 16, 32)  # the numbers of queries that a warp may take
_SPLIT_UNIT = 64  # a split is a multiple of every tile of keys
_CONTEXT = 2048  # the keys that a symbolic length stands for, where there are few queries


@dataclass(frozen=True)
class AttentionPlan(Plan):
    queries: int  # per warp
    warps: int
    keys: int  # per step
    stages: int  # this and the following are as in a GEMM's plan
    padding: int
    mma: str
    splits: int = 1  # blocks that share a query's keys

    PLAIN: ClassVar = {"stages": 1, "splits": 1}
    ABSENT: ClassVar = {"splits": 1}


def _padded_features(call: ir.Call) -> tuple[int, int]:
    """Returns the head sizes of the keys and the values, rounded up to whole atoms."""
    key_size, features = (type_shape(x.ty)[-1] for x in call.args[1:3])
    return ix.ceil_div(key_size, 16) * 16, ix.ceil_div(features, 16) * 16


def _shared_bytes(call: ir.Call, atom: atoms.Atom, plan: AttentionPlan) -> int:
    (key_size, features), padding = _padded_features(call), plan.padding
    weights = 0 if atom.chains else plan.keys + padding
    elements = plan.warps * plan.queries * (key_size + padding + weights)
    elements += plan.stages * plan.keys * (key_size + features + 2 * padding)
    return max(
        elements * numpy_dtype(atom.dtype).itemsize, epilogue_bytes(atom, features, plan.warps)
    )


def _splits(call: ir.Call, target: GpuTarget) -> list[int]:
    """Returns the split counts worth trying. A symbolic result could need any amount of scratch."""
    (batch, queries, heads, _), keys = type_shape(call.ty), type_shape(call.args[1].ty)[1]
    blocks = numel((batch, heads, ix.ceil_div(queries, 64)))
    if target.strict or call.attrs["causal"] or not isinstance(blocks, int):
        return [1]
    length = keys if isinstance(keys, int) else _CONTEXT
    most = min(length // _SPLIT_UNIT, 4 * target.sms // max(blocks, 1))
    return split_counts(most)


def _candidates(call: ir.Call, target: GpuTarget) -> Iterator[AttentionPlan]:
    """Yields every plan that fits the registers and the shared memory."""
    sizes = [type_shape(x.ty)[-1] for x in call.args[1:3]]
    if not is_static(sizes) or not all(sizes):
        return
    dtype, (key_size, features) = str(call.ty.dtype), _padded_features(call)
    mma, padding = atoms.best_shape(target, dtype), max_lanes(dtype)
    itemsize = numpy_dtype(dtype).itemsize
    atom, words = atoms.atom_for(target, dtype, mma), max(itemsize // 4, 1)
    lanes = min(dividing_lanes(padding, size) for size in sizes)
    splits = _splits(call, target)
    for queries, warps, keys, stages in itertools.product(
        _QUERIES, (1, 2, 4, 8), (16, 32, 64), (2, 1) if target.pipeline else (1,)
    ):
        scores = queries * keys // target.warp * words
        accumulators = queries * features // target.warp * words
        copies = keys * (key_size + features) / lanes / (warps * target.warp)
        # An operand that is computed as it is read waits in registers, and so does a mask.
        registers = scores * (2.5 if call.args[3:] else 1.5) + accumulators
        registers += copies * (2 + lanes * itemsize / 4)
        plan = AttentionPlan("", queries, warps, keys, stages, padding, mma)
        fits = registers <= 200 and _shared_bytes(call, atom, plan) <= target.shared_bytes
        if fits and queries % atom.m == 0:
            yield from (dataclasses.replace(plan, splits=n) for n in splits)


def _cycles(call: ir.Call, target: GpuTarget, plan: AttentionPlan) -> float:
    """Estimates one SM's time from typical rates. It is good only for ranking plans."""
    batch, queries, heads, _ = type_shape(call.ty)
    span, width = plan.queries * plan.warps, sum(_padded_features(call))
    itemsize = numpy_dtype(str(call.ty.dtype)).itemsize
    sequences = math.prod(n for n in (batch, heads) if isinstance(n, int))
    tiles = sequences * ix.ceil_div(typical(queries), span)
    blocks = ix.ceil_div(tiles * plan.splits, target.sms)
    rate = 128 if plan.mma == atoms.FMA else 3072 / itemsize
    atom, threads = atoms.atom_for(target, str(call.ty.dtype), plan.mma), plan.warps * target.warp
    accumulators = span * (plan.keys + _padded_features(call)[1])
    together = min(
        blocks, blocks_per_sm(target, _shared_bytes(call, atom, plan), threads, accumulators)
    )
    arithmetic = span * (plan.keys * (width / rate + 0.1) + 2) * max(6 / plan.warps / together, 1)
    memory = plan.keys * width * itemsize * (plan.warps / 128 + 1 / 40)
    step = arithmetic + memory + (400 if plan.stages > 1 else 1200) / together
    keys = type_shape(call.args[1].ty)[1]
    keys = _CONTEXT if not isinstance(keys, int) and typical(queries) <= 16 else typical(keys)
    results = sequences * typical(queries) * _padded_features(call)[1]
    rescaling = 100 * plan.splits if plan.splits > 1 else 0
    steps = ix.ceil_div(split_length(keys, plan.splits, _SPLIT_UNIT), plan.keys)
    return blocks * step * steps + (combining_cycles(target, plan.splits, results) + rescaling)


def _choose(call: ir.Call, target: GpuTarget) -> AttentionPlan:
    best = min(_candidates(call, target), key=partial(_cycles, call, target))
    reason = f"the fewest estimated cycles on {target.sms} SMs, among those that fit"
    return dataclasses.replace(best, reason=reason)


def accepts(call: ir.Call, target: GpuTarget) -> bool:
    return any(_candidates(call, target))


def _space(default: AttentionPlan, call: ir.Call, target: GpuTarget) -> Space[AttentionPlan]:
    cycles = partial(_cycles, call, target)
    return Space.listing(default, _candidates(call, target), cycles, ordering=("keys", "splits"))


def _fit_tile(tile: Sequence[int], space: Space[AttentionPlan], call: ir.Call) -> Fields | None:
    """Finds a plan for the tile (queries, keys, unused). Keys count only if sums may reorder."""
    keys = {"keys": tile[1]} if "keys" in space.knobs else {}
    splits = (keys | {"queries": n, "warps": tile[0] // n} for n in _QUERIES if tile[0] % n == 0)
    return space.best(splits, "stages")


class _Emitter:
    def __init__(self, kernel: GpuKernel, plan: AttentionPlan) -> None:
        self.kernel, self.e, self.plan, self.attrs = kernel, kernel.e, plan, kernel.call.attrs
        self.query, self.key, self.value, *masks = kernel.call.args
        self.mask = masks[0] if masks else None
        _, self.queries, self.heads, self.features = kernel.shape
        self.keys, self.span = type_shape(self.key.ty)[1], plan.queries * plan.warps
        self.atom = atoms.atom_for(self.e.target, str(kernel.call.ty.dtype), plan.mma)
        self.lines = sorted({row for row, _ in self.atom.cells})  # the rows that a lane holds
        self.split: Dim = 0
        self.partial_shape = (plan.splits, *kernel.shape)

    def number(self, value: float) -> Vector:
        return vec.number(value, self.kernel.dtype)

    def emit(self) -> None:
        e, plan, (key_size, width) = self.e, self.plan, _padded_features(self.kernel.call)
        grid = (self.kernel.shape[0], self.heads, ix.ceil_div(self.queries, self.span))
        length, is_split = split_length(self.keys, plan.splits, _SPLIT_UNIT), plan.splits > 1
        if is_split:
            dtype, rows = self.kernel.dtype, numel(self.partial_shape[:-1])
            self.partials = e.scratch("partials", dtype, (ix.mul(rows, self.features),))
            self.statistics = e.scratch("statistics", dtype, (ix.mul(rows, 2),))
        with e.launch(ix.mul(numel(grid), plan.splits), plan.warps * e.target.warp) as block:
            if is_split:
                self.split, block = e.let(ix.mod(block, plan.splits)), ix.div(block, plan.splits)
            begin = e.let(ix.mul(self.split, length), "begin")
            self.item, self.head, number = (e.let(c) for c in ix.unravel(block, grid))
            # Under a causal mask the last queries take longest, so they start first.
            first = e.let(ix.max(grid[2] - 1 - number, 0) * self.span, "first_query")
            self.own = e.let(ix.div(e.thread, e.target.warp) * plan.queries, "own")
            self.top = e.let(first + self.own, "top")
            queries = self._loader(self.query, first, (self.span, key_size), 1)
            keys = self._loader(self.key, begin, (plan.keys, key_size), plan.stages)
            values = self._loader(self.value, begin, (plan.keys, width), plan.stages)
            queries.fetch(0, 0)
            queries.finish(0)

            self.output = WarpTile(e, self.atom, plan.queries, width, plan.keys)
            count = self.output.down * len(self.lines)
            self.peaks = e.local("peaks", self.kernel.dtype, count)
            self.denominators = e.local("denominators", self.kernel.dtype, count)
            with e.unrolled(count) as n:
                e.put(self.peaks, n, self.number(-math.inf))
                e.put(self.denominators, n, self.number(0))
            visible = ix.min(self.keys, first + self.span) if self.attrs["causal"] else self.keys
            if is_split:
                visible = own_length(visible, begin, length)
            steps = e.let(ix.ceil_div(visible, plan.keys), "steps")
            with pipeline(e, (keys, values), steps, plan.stages, queries.is_async) as (step, slot):
                scores = WarpTile(e, self.atom, plan.queries, plan.keys, key_size)
                scores.accumulate(queries.tile(0).shifted(self.own), keys.tile(slot))
                self._softmax(scores, e.let(ix.add(begin, step * plan.keys), "first_key"))
                weights = scores if self.atom.chains else self._shared_weights(scores)
                self.output.accumulate(weights, values.tile(slot, k_major=False))
            self._finish_rows()
            self.output.epilogue(self.features, self._write)
        if is_split:
            self._merge()

    def _loader(self, tensor: Value, start: Dim, tile: tuple[int, int], slots: int) -> TileLoader:
        shape = _, positions, _, length = type_shape(tensor.ty)
        head = self.e.let(semantics.kv_head(self.kernel.call, tensor, self.head), "head")

        def locate(step: Dim, row: Dim, column: Coord) -> Located:
            position = self.e.let(start + step * tile[0] + row, "position")
            within = in_bounds(position, positions, tile[0]), in_bounds(column, length, tile[1])
            return Index(shape, (self.item, position, head, column)), within

        return TileLoader(self.kernel, tensor, locate, tile, length, slots, self.plan.padding)

    @contextmanager
    def _line(self, tile: WarpTile, i: Dim, line: int) -> Iterator[list[tuple[Dim, Dim, Dim]]]:
        """Does what `WarpTile.strip` does, but yields only the cells of one of the lane's rows."""
        with tile.strip(i) as cells:
            pairs = zip(cells, self.atom.cells, strict=True)
            yield [cell for cell, (row, _) in pairs if row == line]

    def _masked(self, score: Vector, query: Dim, key: Dim) -> Vector:
        score = self.e.keep(score * self.number(self.attrs["scale"]))
        exists = in_bounds(key, self.keys, self.plan.keys)
        if self.mask is not None:
            place = ix.min(query, self.queries - 1), ix.min(key, self.keys - 1)
            mask = semantics.read_mask(self.kernel, self.item, self.head, *place)
            score = semantics.masked(self.kernel.call, score, mask)
        if self.attrs["causal"]:
            score = vec.select(key <= query, score, -math.inf)
        return score if exists is None else vec.select(exists, score, -math.inf)

    def _softmax(self, scores: WarpTile, first_key: Dim) -> None:
        """Turns a tile's scores into weights, and rescales the output of earlier tiles."""
        e, atom = self.e, self.atom
        with e.unrolled(scores.down, "i") as i:
            for n, line in enumerate(self.lines):
                at = i * len(self.lines) + n
                before = e.keep(e.get(self.peaks, at))
                peak = e.register(before, "peak")
                with self._line(scores, i, line) as cells:
                    for slot, row, column in cells:
                        query, key = e.let(self.top + i * atom.m + row), e.let(first_key + column)
                        e.put(scores.acc, slot, self._masked(e.get(scores.acc, slot), query, key))
                        peak.set(vec.larger(e.get(scores.acc, slot), peak.get()))
                highest = e.warp_reduce(peak.get(), atom.row_lanes, vec.larger)
                e.put(self.peaks, at, highest)
                shift = e.keep(semantics.safe_shift(highest), "shift")
                decay = semantics.shifted_exp(e, before, shift)
                total = e.register(e.get(self.denominators, at) * decay, "total")
                with self._line(scores, i, line) as cells:
                    for slot, _, _ in cells:
                        weight = semantics.shifted_exp(e, e.get(scores.acc, slot), shift)
                        e.put(scores.acc, slot, semantics.factor(self.kernel.call, weight))
                        total.set(total.get() + weight)
                e.put(self.denominators, at, total.get())
                decay = e.keep(semantics.factor(self.kernel.call, decay))
                with self._line(self.output, i, line) as cells:
                    for slot, _, _ in cells:
                        e.put(self.output.acc, slot, e.get(self.output.acc, slot) * decay)

    def _shared_weights(self, scores: WarpTile) -> SharedTile:
        """Moves the weights to shared memory, for an atom that cannot chain them in registers."""
        e, dtype, stride = self.e, self.atom.dtype, self.plan.keys + self.plan.padding
        array = e.shared("weights", vec.storage_dtype(dtype), self.span * stride)
        tile = SharedTile(array, 0, stride).shifted(self.own)
        with e.unrolled(scores.down, "i") as i, scores.strip(i) as cells:
            for slot, row, column in cells:
                weight = casts.to_storage(e, e.get(scores.acc, slot), dtype)
                e.put(array, tile.at(i * self.atom.m + row, column), weight)
        e.warp_barrier()
        return tile

    def _finish_rows(self) -> None:
        """Normalizes the output or, for a split, stores each row's peak and denominator."""
        e, results = self.e, self.output.acc
        with e.unrolled(self.output.down, "i") as i:
            for n, line in enumerate(self.lines):
                at = i * len(self.lines) + n
                part = e.keep(e.get(self.denominators, at))
                total = e.warp_reduce(part, self.atom.row_lanes, vec.add)
                if self.plan.splits > 1:
                    row, column = self.atom.origin(self.output.lane)
                    query = e.let(self.top + i * self.atom.m + row + line, "query")
                    with e.when_all(vec.equal(column, 0), query < self.queries):
                        place = self._statistics_at(self.split, self.item, query, self.head)
                        e.put(self.statistics, place, e.get(self.peaks, at))
                        e.put(self.statistics, place + 1, total)
                    continue
                scale = e.keep(semantics.normalizer(self.kernel.call, total))
                with self._line(self.output, i, line) as cells:
                    for slot, _, _ in cells:
                        e.put(results, slot, e.get(results, slot) * scale)

    def _write(self, row: Dim, column: Coord, values: Vector) -> None:
        query = self.e.let(self.top + row, "query")
        within = in_bounds(query, self.queries, self.span), in_bounds(column, self.features, 16)
        with self.e.when_all(*within):
            at = self.item, query, self.head, column
            if self.plan.splits == 1:
                self.kernel.write(Index(self.kernel.shape, at), values)
            else:
                self.e.put(self.partials, Index(self.partial_shape, (self.split, *at)).flat, values)

    def _statistics_at(self, *coords: Dim) -> Dim:
        return self.e.let(ix.mul(ix.ravel(coords, self.partial_shape[:-1]), 2), "place")

    def _merge(self) -> None:
        """Emits the launch that rescales the splits' outputs to one peak, and adds them."""
        e, call, splits = self.e, self.kernel.call, self.plan.splits
        with e.for_each(numel(self.kernel.shape)) as number:
            at = [e.let(x) for x in ix.unravel(number, self.kernel.shape)]
            peak = e.register(self.number(-math.inf), "peak")
            with e.unrolled(splits, "split") as split:
                own = e.get(self.statistics, self._statistics_at(split, *at[:-1]))
                peak.set(vec.larger(e.keep(own), peak.get()))
            shift = e.keep(semantics.safe_shift(peak.get()), "shift")
            total, output = (e.register(self.number(0), name) for name in ("total", "output"))
            with e.unrolled(splits, "split") as split:
                place = self._statistics_at(split, *at[:-1])
                decay = semantics.shifted_exp(e, e.get(self.statistics, place), shift)
                total.set(total.get() + e.get(self.statistics, place + 1) * decay)
                part = e.get(self.partials, Index(self.partial_shape, (split, *at)).flat)
                output.set(output.get() + part * semantics.factor(call, decay))
            scale = semantics.normalizer(call, total.get())
            self.kernel.write(Index(self.kernel.shape, at), output.get() * scale)


IMPLEMENTATION = Implementation(
    AttentionPlan,
    _choose,
    lambda kernel, plan: _Emitter(kernel, plan).emit(),
    _space,
    key=operator.tuning_key,
    tiling=Tiling(_fit_tile, lambda x, call: operator.elements_read(call, x.queries * x.warps)),
)
