"""The tile of accumulators in a warp's registers, which matmul, convolution and attention share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import Dim, working_dtype
from tessera_tvm.schedules.common import Coord, Vector, ix, vec
from tessera_tvm.schedules.gpu.atoms import Atom, Fragment, TensorCore, no_such_shape
from tessera_tvm.schedules.gpu.emitter import GpuEmitter, dividing_lanes
from tessera_tvm.schedules.gpu.staging import SharedTile

_PADDING = 4  # elements after each row of the epilogue's shared array
_OTHER_REGISTERS = 96  # a thread's registers for operands and addresses


def epilogue_bytes(atom: Atom, columns: int, warps: int) -> int:
    """Returns the shared memory that `WarpTile.epilogue` needs."""
    itemsize = numpy_dtype(working_dtype(atom.dtype)).itemsize
    return warps * atom.m * (columns + _PADDING) * itemsize


def blocks_per_sm(target: GpuTarget, shared_bytes: int, threads: int, accumulators: int) -> int:
    """Estimates how many blocks, each with so many accumulators, can be resident on an SM."""
    registers = 2048 * target.warp // (accumulators + _OTHER_REGISTERS * threads)
    return max(min(target.shared_bytes // shared_bytes, registers, 4), 1)


class WarpTile:
    """`rows` by `columns` accumulators that start at zero. Each `accumulate` covers `k`."""

    def __init__(self, e: GpuEmitter, atom: Atom, rows: int, columns: int, k: int) -> None:
        if rows % atom.m or columns % atom.n or k % atom.k or not rows * columns * k:
            raise no_such_shape(e.target, atom.dtype, f"{rows}x{columns}x{k}")
        self.e, self.atom, self.k = e, atom, k
        self.down, self.across = rows // atom.m, columns // atom.n
        self.lane = e.let(ix.mod(e.thread, e.target.warp), "lane")
        self.dtype, count = working_dtype(atom.dtype), rows * columns // e.target.warp
        self.acc = e.local("acc", self.dtype, count)
        with e.unrolled(count) as n:
            e.put(self.acc, n, vec.number(0, self.dtype))

    def start(self, i: Dim, j: Dim) -> Dim:
        """Returns the offset of the accumulators of the atom in row `i` and column `j`."""
        return (i * self.across + j) * len(self.atom.cells)

    def accumulate(self, left: SharedTile | WarpTile, right: SharedTile) -> None:
        """Adds `left @ right`. A `WarpTile` can be the left operand if the atom `chains`."""
        e, atom, words = self.e, self.atom, self.atom.words
        # Unrolling plain arithmetic further would only overflow the instruction cache.
        loop = e.unrolled if atom.word_dtype == "uint32" else e.range
        with loop(self.k // atom.k, "k") as k:
            lefts = e.local("left", atom.word_dtype, self.down * words)
            with e.unrolled(self.down, "i") as i:
                if isinstance(left, WarpTile):
                    assert isinstance(atom, TensorCore)
                    atom.chain(e, Fragment(lefts, i * words), Fragment(left.acc, left.start(i, k)))
                else:
                    source = left.shifted(i * atom.m, k * atom.k)
                    atom.load(e, Fragment(lefts, i * words), source, self.lane, left=True)
            with e.unrolled(self.across, "j") as j:
                rights = Fragment(e.local("right", atom.word_dtype, words), 0)
                atom.load(e, rights, right.shifted(j * atom.n, k * atom.k), self.lane, left=False)
                with e.unrolled(self.down, "i") as i:
                    acc = Fragment(self.acc, self.start(i, j))
                    atom.multiply(e, acc, Fragment(lefts, i * words), rights)

    @contextmanager
    def strip(self, i: Dim) -> Iterator[list[tuple[Dim, Dim, Dim]]]:
        """Loops over the atoms of row `i`, and yields each cell's (slot, row in atom, column)."""
        top, first = self.atom.origin(self.lane)
        with self.e.unrolled(self.across, "j") as j:
            yield [
                (self.start(i, j) + n, top + row, first + j * self.atom.n + column)
                for n, (row, column) in enumerate(self.atom.cells)
            ]

    def epilogue(self, run: Dim, write: Callable[[Dim, Coord, Vector], None]) -> None:
        """Passes the accumulators to `write(row, columns, values)`, in vectors that divide `run`.

        They go through shared memory one row of atoms at a time, which coalesces the stores and
        emits the fused operators only once. That overwrites all earlier shared arrays.
        """
        e, atom, warp = self.e, self.atom, self.e.target.warp
        columns = self.across * atom.n
        stride, lanes = columns + _PADDING, dividing_lanes(4 if self.dtype == "float32" else 2, run)
        e.release_shared()
        staging = e.shared("results", self.dtype, e.block_size // warp * atom.m * stride)
        own = SharedTile(staging, e.let(ix.div(e.thread, warp) * (atom.m * stride), "own"), stride)
        with e.range(self.down, "strip") as strip:
            with e.unrolled(self.down, "i") as i:
                current = None if isinstance(i, int) else vec.equal(i, strip)
                with e.when_all(current), self.strip(i) as cells:
                    for slot, row, column in cells:
                        e.put(staging, own.at(row, column), e.get(self.acc, slot))
            e.warp_barrier()
            chunks = atom.m * columns // lanes
            with e.range(ix.ceil_div(chunks, warp), "turn") as turn:
                chunk = e.let(turn * warp + self.lane, "chunk")
                row = e.let(ix.div(chunk, columns // lanes), "row")
                column = e.let(ix.mod(chunk, columns // lanes) * lanes, "column")
                at = ix.lanes_at(column, lanes, aligned=True)
                with e.when_all(chunk < chunks if chunks % warp else None):
                    write(strip * atom.m + row, at, e.keep(e.get(staging, own.at(row, at))))
            if self.down > 1:
                e.warp_barrier()
