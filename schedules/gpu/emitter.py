"""The launches, shared memory and exchanges that every GPU kernel is written with.

A kernel is host code around launches. A launch is a loop over `blockIdx.x` around one over
`threadIdx.x`. What TIR cannot say is a call of a function that each platform's header defines.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.loops import buffer, load
from tessera_tvm.ir.types import Dim, Shape, as_dim, as_expr
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.emitter import Combine, Emitter
from tessera_tvm.schedules.common.index import Coord
from tessera_tvm.schedules.common.kernel import Kernel
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.gpu.facts import Facts

OFFSET = "tessera.offset"  # of a shared array, in bytes
ACCESS_BYTES = 16  # the widest load or store; every tensor starts at a multiple of it
THREADS = 256  # to a block, where nothing speaks for another number

Condition: TypeAlias = ir.Expr | None  # None stands for a condition that always holds


def max_lanes(dtype: str) -> int:
    """The elements of one access, at most."""
    return min(ACCESS_BYTES // numpy_dtype(dtype).itemsize, 8)


def dividing_lanes(lanes: int, length: Dim) -> int:
    """The most lanes, up to a power of two, that divide `length` whatever its symbols are."""
    return min(lanes, Facts().of(length).multiple)


def next_power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class GpuEmitter(Emitter):
    simt = True

    def __init__(self, target: GpuTarget) -> None:
        super().__init__()
        self.target, self.facts = target, Facts()
        self.block_size = 0
        self.thread: Any = None
        self._shared_end = 0

    def let(self, value: Any, name: str = "t") -> Any:
        var = super().let(value, name)
        if not isinstance(var, int) and var is not value:
            self.facts.bind(var, value)
        return var

    @contextmanager
    def _loop(self, extent: Dim, name: str, kind: Any, tag: str = "") -> Iterator[Any]:
        var = tirx.Var(name, "int64")
        self.facts.bind_loop(var, extent)
        axis = tirx.IterVar(None, tirx.Var(name, "int64"), tirx.IterVar.ThreadIndex, tag)
        ends = as_expr(0), as_expr(extent)
        with self.nested(lambda body: tirx.For(var, *ends, kind, body, axis if tag else None)):
            yield var

    def unrolled(self, extent: int, name: str = "u") -> Any:
        """A loop whose variable may index registers."""
        return self.range(1) if extent == 1 else self._loop(extent, name, tirx.ForKind.UNROLLED)

    @contextmanager
    def launch(self, blocks: Dim, threads: int) -> Iterator[Any]:
        """Yields the block's number; `self.thread` is the thread's."""
        kind = tirx.ForKind.THREAD_BINDING
        self.block_size, self._shared_end = threads, 0
        with (
            self._loop(blocks, "block", kind, "blockIdx.x") as block,
            self._loop(threads, "thread", kind, "threadIdx.x") as self.thread,
        ):
            yield block

    @contextmanager
    def for_each(self, count: Dim, threads: int = THREADS) -> Iterator[Any]:
        """A launch with a thread for each of `count` items."""
        with self.launch(ix.ceil_div(count, threads), threads) as block:
            item = self.let(block * threads + self.thread, "item")
            with self.when_all(in_bounds(item, count, threads)):
                yield item

    def when_all(self, *conditions: Any) -> Any:
        """As `when`, for conditions of which None stands for true."""
        condition = all_of(*conditions)
        return self.nested(lambda body: body) if condition is None else self.when(condition)

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Write statements only to learn something about them."""
        with self.nested(lambda body: body):
            yield
        self._scopes[-1].pop()

    def scratch(self, name: str, dtype: str, shape: Shape) -> Any:
        """Global memory that the launches after it share."""
        array = buffer(name, shape, dtype, "global")
        self.add(tirx.AllocBuffer(array))
        return array

    def shared(self, name: str, dtype: str, size: int) -> Any:
        array = buffer(name, (size,), dtype, "shared")
        self.add(self.allocate_shared(array, size * numpy_dtype(dtype).itemsize))
        return array

    def allocate_shared(self, array: Any, nbytes: int) -> Any:
        """The allocation of a shared array, after the others."""
        offset = self._shared_end
        self._shared_end += ix.ceil_div(nbytes, ACCESS_BYTES) * ACCESS_BYTES
        return tirx.AllocBuffer(array, {OFFSET: offset})

    def release_shared(self) -> None:
        """Let the next shared arrays take the place of all earlier ones."""
        self.barrier()
        self._shared_end = 0

    def call(self, function: str, *operands: Any) -> None:
        self.add(tirx.Evaluate(tirx.call_extern("void", function, *map(as_expr, operands))))

    def barrier(self) -> None:
        self.call("sync_block")

    def warp_barrier(self) -> None:
        self.call("sync_warp")

    def shuffle(self, value: Vector, lane: Dim) -> Vector:
        """`value` in another lane of the warp. All of its lanes must take part."""
        return self.keep(tirx.call_extern(str(value.ty), "shuffle", value, as_expr(lane)))

    def warp_reduce(self, value: Vector, count: int, combine: Combine) -> Vector:
        """Combine a scalar over each run of `count` lanes. All of them get the result."""
        lane = ix.mod(self.thread, self.target.warp)
        while count := count // 2:
            value = self.keep(combine(value, self.shuffle(value, lane ^ as_expr(count))))
        return value

    def block_reduce(self, value: Vector, count: int, combine: Combine) -> Vector:
        """As `warp_reduce`, for runs of up to a whole block."""
        warp = self.target.warp
        value = self.warp_reduce(self.keep(value), min(count, warp), combine)
        if count <= warp:
            return value
        first = ix.mul(ix.div(self.thread, count), count // warp)
        return self.shared_reduce(value, warp, first, 1, count // warp, combine)

    def shared_reduce(
        self, value: Vector, every: int, first: Dim, stride: int, count: int, combine: Combine
    ) -> Vector:
        """One thread in `every` publishes its scalar, and each combines `count` of those."""
        dtype = vec.element(value)
        held = dtype if numpy_dtype(dtype).itemsize >= 4 else "int32"
        board = self.shared("board", held, self.block_size // every)
        with self.when_all(vec.equal(self.thread % every, 0) if every > 1 else None):
            self.put(board, ix.div(self.thread, every), vec.cast(value, held))
        self.barrier()
        total = self.register(vec.cast(self.get(board, first), dtype))
        with self.range(count - 1, "other") as other:
            part = self.get(board, ix.add(first, ix.mul(other + 1, stride)))
            total.set(combine(total.get(), self.keep(vec.cast(part, dtype))))
        return total.get()


GpuKernel = Kernel[GpuEmitter]


def address(array: Any, at: Dim) -> Any:
    return tirx.address_of(load(array, at))


def in_bounds(coord: Coord, size: Dim, tile: int) -> Condition:
    """Returns `coord < size`, or None if tiles of this length cover `size` exactly.

    For a vector, it tests the first lane, so the number of lanes must divide `size`.
    """
    size = as_dim(size)
    return None if isinstance(size, int) and size % tile == 0 else as_expr(ix.first(coord)) < size


def all_of(*conditions: Any) -> Any:
    present = [condition for condition in conditions if condition is not None]
    return tirx.all(*present) if present else None
