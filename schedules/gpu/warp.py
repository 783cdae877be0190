"""The tile of sums that a warp keeps in registers. Matmul, convolution and attention share it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.types import Dim, working_dtype
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord
from tessera_tvm.schedules.common.vector import Vector
from tessera_tvm.schedules.gpu.atoms import Atom, no_such_shape
from tessera_tvm.schedules.gpu.emitter import GpuEmitter, dividing_lanes
from tessera_tvm.schedules.gpu.staging import SharedTile

_PADDING = 4
_OTHER_REGISTERS = 96  # of a thread, for operands and addresses


def epilogue_bytes(atom: Atom, columns: int, warps: int) -> int:
    """The shared memory that `WarpTile.epilogue` needs."""
    itemsize = numpy_dtype(working_dtype(atom.dtype)).itemsize
    return warps * atom.m * (columns + _PADDING) * itemsize


def blocks_per_sm(target: GpuTarget, shared_bytes: int, threads: int, sums: int) -> int:
    """How many blocks, each with so many sums, a processor can hold."""
    registers = 2048 * target.warp // (sums + _OTHER_REGISTERS * threads)
    return max(min(target.shared_bytes // shared_bytes, registers, 4), 1)


def moved(tile: SharedTile, outer: Dim, k: Dim = 0) -> SharedTile:
    return dataclasses.replace(tile, start=tile.at(outer, k))


class WarpTile:
    """`rows` by `columns` sums, from zero."""

    def __init__(self, e: GpuEmitter, atom: Atom, rows: int, columns: int, depth: int) -> None:
        if rows % atom.m or columns % atom.n or depth % atom.k or not rows * columns * depth:
            raise no_such_shape(e.target, atom.dtype, f"{rows}x{columns}x{depth}")
        self.e, self.atom, self.depth = e, atom, depth
        self.down, self.across = rows // atom.m, columns // atom.n
        self.lane = e.let(ix.mod(e.thread, e.target.warp), "lane")
        self.dtype, count = working_dtype(atom.dtype), rows * columns // e.target.warp
        self.sums = e.local("sums", self.dtype, count)
        with e.unrolled(count) as n:
            e.put(self.sums, n, vec.number(0, self.dtype))

    def start(self, i: Dim, j: Dim) -> Dim:
        """Where the sums of the atom in row `i` and column `j` begin."""
        return (i * self.across + j) * len(self.atom.cells)

    def accumulate(self, left: SharedTile | WarpTile, right: SharedTile) -> None:
        """Add a product. A `WarpTile` as the left operand needs an atom that `chains`."""
        e, atom, words = self.e, self.atom, self.atom.words
        # Unrolling plain arithmetic further would only overflow the instruction cache.
        loop = e.unrolled if atom.word_dtype == "uint32" else e.range
        with loop(self.depth // atom.k, "k") as k:
            lefts = e.local("left", atom.word_dtype, self.down * words)
            with e.unrolled(self.down, "i") as i:
                if isinstance(left, WarpTile):
                    atom.chain(e, lefts, i * words, left.sums, left.start(i, k))  # type: ignore[attr-defined]
                else:
                    source = moved(left, i * atom.m, k * atom.k)
                    atom.load(e, lefts, i * words, source, self.lane, left=True)
            with e.unrolled(self.across, "j") as j:
                rights = e.local("right", atom.word_dtype, words)
                atom.load(e, rights, 0, moved(right, j * atom.n, k * atom.k), self.lane, left=False)
                with e.unrolled(self.down, "i") as i:
                    atom.multiply(e, (self.sums, self.start(i, j)), (lefts, i * words), (rights, 0))

    @contextmanager
    def strip(self, i: Dim) -> Iterator[list[tuple[Dim, Dim, Dim]]]:
        """Loop over the atoms of row `i`: each cell's slot, its row in the atom, and its column."""
        top, first = self.atom.origin(self.lane)
        with self.e.unrolled(self.across, "j") as j:
            yield [
                (self.start(i, j) + n, top + row, first + j * self.atom.n + column)
                for n, (row, column) in enumerate(self.atom.cells)
            ]

    def epilogue(self, run: Dim, write: Callable[[Dim, Coord, Vector], None]) -> None:
        """Hand the sums to `write(row, columns, values)`, as vectors that divide `run`.

        They pass through shared memory, whose other arrays end here, a row of atoms at a time. So
        stores are coalesced, and the code of the fused consumers exists once.
        """
        e, atom, warp = self.e, self.atom, self.e.target.warp
        columns = self.across * atom.n
        stride, lanes = columns + _PADDING, dividing_lanes(4 if self.dtype == "float32" else 2, run)
        e.release_shared()
        board = e.shared("results", self.dtype, e.block_size // warp * atom.m * stride)
        own = SharedTile(board, e.let(ix.div(e.thread, warp) * (atom.m * stride), "own"), stride)
        with e.range(self.down, "strip") as strip:
            with (
                e.unrolled(self.down, "i") as i,
                e.when_all(_same(i, strip)),
                self.strip(i) as cells,
            ):
                for slot, row, column in cells:
                    e.put(board, own.at(row, column), e.get(self.sums, slot))
            e.warp_barrier()
            chunks = atom.m * columns // lanes
            with e.range(ix.ceil_div(chunks, warp), "turn") as turn:
                chunk = e.let(turn * warp + self.lane, "chunk")
                row = e.let(ix.div(chunk, columns // lanes), "row")
                column = e.let(ix.mod(chunk, columns // lanes) * lanes, "column")
                at = ix.lanes_at(column, lanes, aligned=True)
                with e.when_all(chunk < chunks if chunks % warp else None):
                    write(strip * atom.m + row, at, e.keep(e.get(board, own.at(row, at))))
            if self.down > 1:
                e.warp_barrier()


def _same(a: Dim, b: Dim) -> Any:
    return None if isinstance(a, int) else vec.equal(a, b)
