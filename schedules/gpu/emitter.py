"""The launches, shared memory and cross-thread reductions with which GPU kernels are written.

A kernel is host code that contains launches. A launch is a loop over `blockIdx.x` around a loop
over `threadIdx.x`. What TIR cannot express becomes a call into `codegen/gpu/headers/`.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.loops import buffer, load
from tessera_tvm.ir.types import Dim, Shape, as_dim, as_expr
from tessera_tvm.schedules.common import Combine, Coord, Emitter, Kernel, Vector, ix, vec
from tessera_tvm.schedules.gpu.facts import Facts

OFFSET = "tessera.offset"  # annotates a shared array with its offset in bytes
ACCESS_BYTES = 16  # the widest load or store; every tensor starts at a multiple of it
THREADS = 256  # the default block size

Condition: TypeAlias = ir.Expr | None  # None stands for a condition that always holds


def max_lanes(dtype: str) -> int:
    """Returns how many elements one load or store can move."""
    return min(ACCESS_BYTES // numpy_dtype(dtype).itemsize, 8)


def dividing_lanes(lanes: int, length: Dim) -> int:
    """Returns the largest power of two, up to `lanes`, that always divides `length`."""
    return min(lanes, Facts().of(length).multiple)


def next_power_of_two(least: int) -> int:
    return 1 << max(least - 1, 0).bit_length()


class GpuEmitter(Emitter):
    simt = True

    def __init__(self, target: GpuTarget) -> None:
        super().__init__()
        self.target, self.facts = target, Facts()
        self.block_size = 0
        self.thread: ir.Var = None
        self._shared_end = 0

    def let(self, value: Dim, name: str = "t") -> Dim:
        var = super().let(value, name)
        if not isinstance(var, int) and var is not value:
            self.facts.bind(var, value)
        return var

    @contextmanager
    def _loop(self, extent: Dim, name: str, kind: tirx.ForKind, tag: str = "") -> Iterator[ir.Var]:
        var = tirx.Var(name, "int64")
        self.facts.bind_loop(var, extent)
        axis = tirx.IterVar(None, tirx.Var(name, "int64"), tirx.IterVar.ThreadIndex, tag)
        ends = as_expr(0), as_expr(extent)
        with self.nested(lambda body: tirx.For(var, *ends, kind, body, axis if tag else None)):
            yield var

    def unrolled(self, extent: int, name: str = "u") -> AbstractContextManager[Dim]:
        """Opens an unrolled loop, whose variable may index an array in registers."""
        return self.range(1) if extent == 1 else self._loop(extent, name, tirx.ForKind.UNROLLED)

    @contextmanager
    def launch(self, blocks: Dim, threads: int) -> Iterator[ir.Var]:
        """Opens a launch, and yields the block index. `self.thread` is the thread index."""
        kind = tirx.ForKind.THREAD_BINDING
        self.block_size, self._shared_end = threads, 0
        with (
            self._loop(blocks, "block", kind, "blockIdx.x") as block,
            self._loop(threads, "thread", kind, "threadIdx.x") as self.thread,
        ):
            yield block

    @contextmanager
    def for_each(self, count: Dim, threads: int = THREADS) -> Iterator[ir.Var]:
        """Opens a launch with one thread for each of `count` items, and yields the item."""
        with self.launch(ix.ceil_div(count, threads), threads) as block:
            item = self.let(block * threads + self.thread, "item")
            with self.when_all(in_bounds(item, count, threads)):
                yield item

    def when_all(self, *conditions: Condition) -> AbstractContextManager[None]:
        condition = all_of(*conditions)
        return self.nested(lambda body: body) if condition is None else self.when(condition)

    @contextmanager
    def dry_run(self) -> Iterator[None]:
        """Discards the statements that are emitted inside, but keeps the facts about them."""
        with self.nested(lambda body: body):
            yield
        self._scopes[-1].pop()

    def scratch(self, name: str, dtype: str, shape: Shape) -> tirx.Buffer:
        """Allocates global memory, which the launches that follow can share."""
        array = buffer(name, shape, dtype, "global")
        self.add(tirx.AllocBuffer(array))
        return array

    def shared(self, name: str, dtype: str, size: int) -> tirx.Buffer:
        array = buffer(name, (size,), dtype, "shared")
        self.add(self.allocate_shared(array, size * numpy_dtype(dtype).itemsize))
        return array

    def allocate_shared(self, array: tirx.Buffer, nbytes: int) -> tirx.Stmt:
        """Returns the allocation of a shared array, at an offset after the earlier ones."""
        offset = self._shared_end
        self._shared_end += ix.ceil_div(nbytes, ACCESS_BYTES) * ACCESS_BYTES
        return tirx.AllocBuffer(array, {OFFSET: offset})

    def release_shared(self) -> None:
        """Lets later shared arrays reuse the memory of all earlier ones."""
        self.barrier()
        self._shared_end = 0

    def call(self, function: str, *operands: Dim) -> None:
        self.add(tirx.Evaluate(tirx.call_extern("void", function, *map(as_expr, operands))))

    def barrier(self) -> None:
        self.call("sync_block")

    def warp_barrier(self) -> None:
        self.call("sync_warp")

    def shuffle(self, value: Vector, lane: Dim) -> Vector:
        """Reads `value` from another lane of the warp. All of the warp's lanes must take part."""
        return self.keep(tirx.call_extern(str(value.ty), "shuffle", value, as_expr(lane)))

    def warp_reduce(self, value: Vector, count: int, combine: Combine) -> Vector:
        """Reduces a scalar over each group of `count` lanes. Each of them gets the result."""
        lane = ix.mod(self.thread, self.target.warp)
        while count := count // 2:
            value = self.keep(combine(value, self.shuffle(value, lane ^ as_expr(count))))
        return value

    def block_reduce(self, value: Vector, count: int, combine: Combine) -> Vector:
        """Does the same as `warp_reduce`, for groups of up to a whole block."""
        warp = self.target.warp
        value = self.warp_reduce(self.keep(value), min(count, warp), combine)
        if count <= warp:
            return value
        first = ix.mul(ix.div(self.thread, count), count // warp)
        return self.shared_reduce(value, warp, first, 1, count // warp, combine)

    def shared_reduce(
        self, value: Vector, every: int, first: Dim, stride: int, count: int, combine: Combine
    ) -> Vector:
        """One thread in `every` stores its value, and each thread reduces `count` of those."""
        dtype = vec.element(value)
        held = dtype if numpy_dtype(dtype).itemsize >= 4 else "int32"
        partials = self.shared("partials", held, self.block_size // every)
        with self.when_all(vec.equal(self.thread % every, 0) if every > 1 else None):
            self.put(partials, ix.div(self.thread, every), vec.cast(value, held))
        self.barrier()
        total = self.register(vec.cast(self.get(partials, first), dtype))
        with self.range(count - 1, "other") as other:
            part = self.get(partials, ix.add(first, ix.mul(other + 1, stride)))
            total.set(combine(total.get(), self.keep(vec.cast(part, dtype))))
        return total.get()


GpuKernel = Kernel[GpuEmitter]


def address(array: tirx.Buffer, at: Dim) -> ir.Expr:
    return tirx.address_of(load(array, at))


def in_bounds(coord: Coord, size: Dim, tile: int) -> Condition:
    """Returns `coord < size`, or None if tiles of this length cover `size` exactly.

    For a vector, it tests the first lane, so the number of lanes must divide `size`.
    """
    size = as_dim(size)
    return None if isinstance(size, int) and size % tile == 0 else as_expr(ix.first(coord)) < size


def all_of(*conditions: Condition) -> Condition:
    present = [condition for condition in conditions if condition is not None]
    return tirx.all(*present) if present else None
