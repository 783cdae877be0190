"""Copies operand tiles into shared memory, in a software pipeline ahead of the arithmetic."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tvm import tirx

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import Dim, Value, as_expr
from tessera_tvm.schedules.common import Coord, Index, casts, ix, vec
from tessera_tvm.schedules.gpu.emitter import (
    ACCESS_BYTES,
    Condition,
    GpuEmitter,
    GpuKernel,
    address,
    all_of,
    dividing_lanes,
    max_lanes,
)

Located = tuple[Index, Sequence[Condition]]  # an index, and the conditions that it is in bounds
Locate = Callable[[Dim, Dim, Coord], Located]  # maps (step, row, column) of a tile to the tensor


@dataclass(frozen=True)
class SharedTile:
    """A tile in shared memory. `outer` counts along M or N."""

    array: tirx.Buffer
    start: Dim
    stride: int
    k_major: bool = True  # whether it is contiguous along K

    def at(self, outer: Dim, k: Coord) -> Coord:
        row, column = (outer, k) if self.k_major else (k, outer)
        return ix.add(column, ix.add(self.start, ix.mul(row, self.stride)))

    def shifted(self, outer: Dim, k: Dim = 0) -> SharedTile:
        return replace(self, start=self.at(outer, k))


class TileLoader:
    """Loads a tensor's tiles of `shape` into a ring of `slots` buffers in shared memory.

    The tensor is contiguous for `run` elements along a tile's row, and reads as zero out of bounds.
    If the device allows, and the operand is stored and aligned, `fetch` starts an asynchronous
    copy. Otherwise it loads into registers, and `finish` stores those to shared memory.
    """

    def __init__(
        self,
        kernel: GpuKernel,
        tensor: Value,
        locate: Locate,
        shape: tuple[int, int],
        run: Dim,
        slots: int,
        padding: int,
    ) -> None:
        self.kernel, self.e, self.tensor, self.locate = kernel, kernel.e, tensor, locate
        self.dtype, (self.rows, self.length) = str(tensor.ty.dtype), shape
        self.lanes = dividing_lanes(dividing_lanes(max_lanes(self.dtype), run), self.length)
        self.stride = self.length + padding
        self.nbytes = self.lanes * numpy_dtype(self.dtype).itemsize
        stored = vec.storage_dtype(self.dtype)
        self.array = self.e.shared("tiles", stored, slots * self.rows * self.stride)
        self.turns = ix.ceil_div(self.rows * self.length // self.lanes, self.e.block_size)
        self.is_async = self._can_copy_directly()
        if not self.is_async:
            self.held = self.e.local("fetched", stored, self.turns * self.lanes)

    def _can_copy_directly(self) -> bool:
        e = self.e
        if not (e.target.async_copy and e.target.pipeline) or self.nbytes < 4:
            return False
        with e.dry_run(), self._chunks() as (_, row, column):
            at, _ = self.locate(tirx.Var("step", "int64"), row, column)
            found = self.kernel.locate(self.tensor, at)
        if found is None or ix.lane_count(found[1]) != self.lanes:
            return False
        return e.facts.is_aligned_run(ix.expr(found[1]))

    @contextmanager
    def _chunks(self) -> Iterator[tuple[Coord, Dim, Coord]]:
        """Loops over this thread's chunks, and yields their register slots, row and columns."""
        e, per_row = self.e, self.length // self.lanes
        with e.unrolled(self.turns, "turn") as turn:
            if e.block_size % per_row:
                number = e.let(turn * e.block_size + e.thread, "chunk")
                row, chunk = ix.div(number, per_row), ix.mod(number, per_row)
            else:  # the same, but in a form whose turn-invariant part the compiler can hoist
                row = self._spread(ix.div(e.thread, per_row)) + turn * (e.block_size // per_row)
                chunk = ix.mod(e.thread, per_row)
            row, column = e.let(row, "row"), e.let(ix.mul(chunk, self.lanes), "column")
            exact = self.rows * per_row % e.block_size == 0
            with e.when_all(None if exact else row < self.rows):
                lanes = self.lanes
                yield ix.lanes_at(turn * lanes, lanes), row, ix.lanes_at(column, lanes, True)

    def _spread(self, row: Dim) -> Dim:
        """Permutes each 8 rows, so that the short rows that are stored together share no bank."""
        per_row = self.length // self.lanes
        is_padded = self.nbytes == ACCESS_BYTES and self.stride == self.length + self.lanes
        if per_row not in (2, 4) or not is_padded:
            return row
        together = 8 // per_row  # shared memory takes 8 accesses of 16 bytes at once
        within = ix.mod(row, together) * per_row + ix.div(ix.mod(row, 8), together)
        return ix.div(row, 8) * 8 + within

    def tile(self, slot: Dim, k_major: bool = True) -> SharedTile:
        start = ix.mul(slot, self.rows * self.stride)
        return SharedTile(self.array, start, self.stride, k_major)

    def fetch(self, step: Dim, slot: Dim) -> None:
        e = self.e
        with self._chunks() as (register, row, column):
            at, conditions = self.locate(step, row, column)
            exists, found = all_of(*conditions), self.kernel.locate(self.tensor, at)
            if self.is_async and found is not None:
                offset = as_expr(ix.first(found[1]))
                offset = offset if exists is None else tirx.Select(exists, offset, as_expr(0))
                target = address(self.array, self.tile(slot).at(row, ix.first(column)))
                source = address(found[0], offset)
                flag = tirx.const(True) if exists is None else exists
                e.call(f"copy_async<{self.nbytes}>", target, source, flag)
                return
            if exists is not None:
                e.put(self.held, register, vec.number(0, vec.storage_dtype(self.dtype)))
            with e.when_all(exists):
                if found is None:
                    value = casts.to_storage(e, self.kernel.read(self.tensor, at), self.dtype)
                else:
                    value = e.get(*found)
                e.put(self.held, register, value)

    def finish(self, slot: Dim) -> None:
        if not self.is_async:
            with self._chunks() as (register, row, column):
                at = self.tile(slot).at(row, column)
                self.e.put(self.array, at, self.e.get(self.held, register))


@contextmanager
def pipeline(
    e: GpuEmitter, loaders: Sequence[TileLoader], steps: Dim, slots: int, waits: bool = False
) -> Iterator[tuple[Dim, Dim]]:
    """Emits a loop that yields each step and its tiles' slot, and fetches `slots - 1` steps ahead.

    `waits` says that asynchronous copies were started before the loop, which its first step needs.
    """
    is_async = waits or any(loader.is_async for loader in loaders)
    ahead = slots - 1

    def start(step: Dim, slot: Dim, finish: bool) -> None:
        with e.when(as_expr(step) < steps):
            for loader in loaders:
                loader.fetch(step, slot)
            for loader in loaders if finish else ():
                loader.finish(slot)
        if is_async:
            e.call("commit_copies")

    if ahead:
        with e.range(ahead, "early") as early:
            start(early, early, finish=True)
    with e.range(steps, "step") as step:
        if not ahead:
            e.barrier()
            start(step, 0, finish=True)
        if is_async:
            e.call(f"wait_copies<{max(ahead - 1, 0)}>")
        e.barrier()  # this step's tiles are complete, and no thread still reads the last step's
        if ahead:
            refilled = e.let(ix.mod(step + ahead, slots), "refilled")
            start(step + ahead, refilled, finish=False)
        yield step, e.let(ix.mod(step, slots), "slot")
        if ahead and not all(loader.is_async for loader in loaders):
            with e.when(as_expr(step + ahead) < steps):
                for loader in loaders:
                    loader.finish(refilled)
    if waits:  # if there were no steps, those copies would still be in flight
        e.call("commit_copies")
        e.call("wait_copies<0>")
