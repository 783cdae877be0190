"""Moves the operands and the results of flash attention between memory and a task's stack."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import Dim, Value, type_shape
from tessera_tvm.schedules.common import Coord, Index, Vector, ix, vec
from tessera_tvm.schedules.cpu import microkernels
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, CpuKernel
from tessera_tvm.schedules.families.attention import semantics
from tessera_tvm.schedules.families.attention.cpu_plans import AttentionPlan


class Task(NamedTuple):
    """The queries from `first` to before `end`, of one head."""

    item: Dim
    head: Dim
    first: Dim
    end: Dim


class Staging:
    def __init__(self, kernel: CpuKernel, plan: AttentionPlan) -> None:
        self.kernel, self.e, self.plan, self.attrs = kernel, kernel.e, plan, kernel.call.attrs
        self._bind_operands()
        self.features, self.key_size = kernel.shape[-1], type_shape(self.query.ty)[-1]
        self.width = plan.vectors * plan.lanes
        self.columns = [ix.Lanes(v * plan.lanes, plan.lanes) for v in range(plan.vectors)]
        micro = microkernels.BY_NAME[plan.dot]
        self.multiply_add, self.group = micro.import_into(self.e, plan.lanes), micro.k
        self.steps = self.key_size // self.group
        # An odd number of cache lines, so that a column of values spreads over all the cache sets.
        line = LINE_BYTES // (8 if kernel.dtype == "float64" else 4)
        self.value_stride = (ix.ceil_div(self.features, line) | 1) * line
        self.height = ix.ceil_div(plan.keys, plan.key_rows) * plan.key_rows  # of a block
        self.operand_dtype = "int32" if self.group > 1 else kernel.dtype

    def _bind_operands(self) -> None:
        self.query, self.key, self.value, *masks = self.kernel.call.args
        self.mask = masks[0] if masks else None
        self.keys = type_shape(self.key.ty)[1]

    def _place(self, query: Dim) -> tuple[Dim, ...]:
        """Returns the coordinates of one of the task's queries, and of its result."""
        return self.item, query, self.head

    def _query_steps(self, features: list[Vector]) -> list[Vector]:
        return [x * self.constant(self.attrs["scale"]) for x in features]

    def constant(self, value: float) -> Vector:
        return vec.splat(vec.number(value, self.kernel.dtype), self.plan.lanes)

    def start(self, task: Task) -> None:
        """Allocates a task's arrays, and loads its queries."""
        e, dtype, span = self.e, self.kernel.dtype, self.plan.panels * self.width
        self.item, self.head, self.first, self.end = task
        # `scaled` and `output` are (panel, feature, query); the statistics (panel, query).
        self.scaled = e.local("queries", self.operand_dtype, span * self.steps)
        self.output = e.local("output", dtype, span * self.features)
        self.peaks = e.local("peaks", dtype, span)
        self.denominators = e.local("denominators", dtype, span)
        self.key_block = e.local("keys", self.operand_dtype, self.height * self.steps)
        self.value_block = e.local("values", self.operand_dtype, self.height * self.value_stride)
        self.largest = e.register(vec.splat(vec.number(0, "int32"), self.plan.lanes), "largest")
        self._for_vectors(self.end - self.first, self._load_queries, whole_panels=True)

    def finish(self) -> None:
        self._for_vectors(self.end - self.first, self._store_results, whole_panels=False)

    def prefetcher(self, start: Dim, visible: Dim, following: Task) -> Callable[[Dim, Dim], None]:
        """Returns a function that prefetches the share of one panel and one tile of keys.

        Together they fetch the block at `start`, or past the last block, the next task's operands.
        """
        e, plan, is_last = self.e, self.plan, ix.expr(start) >= visible
        choices = (following.item, self.item), (following.head, self.head), (0, start)
        item, head, start = (e.let(vec.select(is_last, *map(ix.expr, x))) for x in choices)
        keys = e.let(ix.ceil_div(plan.key_rows, ix.ceil_div(self.end - self.first, self.width)))
        height = ix.max(ix.min(visible, self.height), 1)
        queries = e.let(ix.ceil_div(self.width * plan.key_rows, height))

        def prefetch(panel: Dim, tile: Dim) -> None:
            with e.when(ix.expr(panel * keys) < plan.key_rows), e.rolled([keys], "key") as (n,):
                key = start + tile * plan.key_rows + panel * keys + n
                for tensor in (self.key, self.value):
                    own = semantics.kv_head(self.kernel.call, tensor, head)
                    self._prefetch_row(tensor, (item, key, own))
            with e.when(is_last), e.rolled([queries], "query") as (n,):
                query = following.first + panel * self.width + tile * queries + n
                self._prefetch_row(self.query, (item, query, head))

        return prefetch

    def _prefetch_row(self, tensor: Value, place: tuple[Dim, Dim, Dim]) -> None:
        """Prefetches the features at a place, unless they are computed from something else."""
        sizes = type_shape(tensor.ty)
        line = LINE_BYTES // numpy_dtype(str(tensor.ty.dtype)).itemsize
        for feature in range(0, sizes[3], line):
            if found := self.kernel.locate(tensor, Index(sizes, (*place, feature))):
                self.e.prefetch(*found)

    def _read(self, tensor: Value, place: tuple[Coord, ...]) -> Vector:
        """Reads a query, key or value. With a mask, it tracks the `largest` magnitude so far."""
        features = self.kernel.read(tensor, place)
        if self.mask is not None:
            whole = vec.pad_lanes(vec.cast(features, "float32"), self.plan.lanes)
            self.largest.set(vec.larger(self.e.keep(vec.magnitude(whole)), self.largest.get()))
        return features

    def _for_vectors(self, count: Dim, body: Callable[..., None], whole_panels: bool) -> None:
        """Runs `body(panel, column, first_query)` for each vector of the task's queries."""
        e, lanes, vectors = self.e, self.plan.lanes, self.plan.vectors
        total = ix.mul(ix.ceil_div(count, self.width), vectors)
        with e.range(total if whole_panels else ix.ceil_div(count, lanes), "vector") as n:
            start = e.let(ix.add(self.first, ix.mul(n, lanes)), "query")
            column = ix.Lanes(e.let(ix.mul(ix.mod(n, vectors), lanes)), lanes)
            body(e.let(ix.div(n, vectors), "panel"), column, start)

    def _slot(self, panel: Dim, height: int, row: Dim, column: Coord) -> Coord:
        """Returns an offset in an array that is laid out as (panel, `height` rows, query)."""
        return ix.add(column, ix.mul(ix.add(ix.mul(panel, height), row), self.width))

    def _load_queries(self, panel: Dim, column: Coord, start: Dim) -> None:
        e, lanes = self.e, self.plan.lanes
        rows = [e.let(ix.min(ix.add(start, n), self.end - 1), "row") for n in range(lanes)]
        places = list(map(self._place, rows))

        def transpose(at: Coord) -> None:
            count, first = ix.lane_count(at), ix.first(at)
            block = [self._read(self.query, (*place, at)) for place in places]
            widened = [vec.pad_lanes(vec.splat(x, count), lanes) for x in block]
            for n, vector in enumerate(self._query_steps(e.transpose(widened)[:count])):
                step = ix.add(ix.div(first, self.group), n)
                e.put(self.scaled, self._slot(panel, self.steps, step, column), vector)

        e.for_lanes(self.key_size, lanes, transpose, rolled=True)
        e.put(self.peaks, self._slot(panel, 1, 0, column), self.constant(-math.inf))
        e.put(self.denominators, self._slot(panel, 1, 0, column), self.constant(0))
        with e.range(self.features, "feature") as feature:
            e.put(self.output, self._slot(panel, self.features, feature, column), self.constant(0))

    def _load_block(self, start: Dim, count: Dim) -> None:
        """Copies keys and values to the stack, and repeats the last to fill a register tile."""
        e, rows = self.e, self.plan.key_rows

        def copy(
            tensor: Value, place: tuple[Dim, ...], block: tirx.Buffer, row: Dim, at: Coord
        ) -> None:
            e.put(block, ix.add(at, row), self._read(tensor, (*place, at)))

        blocks = (
            (self.key, self.key_block, self.steps),
            (self.value, self.value_block, self.value_stride),
        )
        for tensor, block, stride in blocks:
            length = type_shape(tensor.ty)[3]
            head = e.let(semantics.kv_head(self.kernel.call, tensor, self.head), "head")
            with e.rolled([ix.mul(ix.ceil_div(count, rows), rows)], "key") as (n,):
                place = (self.item, e.let(ix.add(start, ix.min(n, count - 1)), "key"), head)
                copy_row = partial(copy, tensor, place, block, ix.mul(n, stride))
                e.for_lanes(length, self.plan.lanes, copy_row)

    def _store_results(self, panel: Dim, column: Coord, start: Dim) -> None:
        e, lanes = self.e, self.plan.lanes
        total = e.keep(e.get(self.denominators, self._slot(panel, 1, 0, column)))
        scale = e.keep(semantics.normalizer(self.kernel.call, total))
        staging = e.local("staging", self.kernel.dtype, lanes * lanes)

        def result(feature: Dim) -> Vector:
            at = self._slot(panel, self.features, feature, column)
            return e.keep(e.get(self.output, at) * scale)

        def transpose(at: Coord) -> None:
            count, first = ix.lane_count(at), ix.first(at)
            block = [result(ix.add(first, min(n, count - 1))) for n in range(lanes)]
            for n, vector in enumerate(e.transpose(block)):
                e.put(staging, ix.Lanes(n * lanes, lanes), vector)
            with e.rolled([ix.min(self.end - start, lanes)], "row") as (row,):
                place = Index(self.kernel.shape, (*self._place(ix.add(start, row)), at))
                self.kernel.write(place, e.get(staging, ix.lanes_at(ix.mul(row, lanes), count)))

        e.for_lanes(self.features, lanes, transpose)
