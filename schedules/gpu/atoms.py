"""The smallest product that a warp computes at once, and which lane holds what.

The layouts are those of the PTX ISA for `mma` and `ldmatrix`, and of the CDNA ISA for `v_mfma`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from tessera_tvm.base.errors import CompileError
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.types import Dim, working_dtype
from tessera_tvm.schedules.common import casts
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.gpu.emitter import GpuEmitter, address, max_lanes
from tessera_tvm.schedules.gpu.staging import SharedTile

FMA = "fma"  # in a plan, in place of a matrix instruction's shape

_SUFFIXES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}


class Atom(ABC):
    """`m` by `n` sums over a depth of `k`.

    A lane holds the sums at `origin` plus each of `cells`, and `row_lanes` neighbouring lanes
    share a row. Its part of an operand is `words` registers of `word_dtype`.
    """

    cells: ClassVar[tuple[tuple[int, int], ...]]
    row_lanes: ClassVar[int]
    m = n = 16
    word_dtype = "uint32"
    words: int
    chains = False  # whether sums can become a left operand within the registers

    def __init__(self, dtype: str, warp: int) -> None:
        self.dtype, self.k = dtype, 2 * max_lanes(dtype)

    @abstractmethod
    def origin(self, lane: Dim) -> tuple[Dim, Dim]: ...

    @abstractmethod
    def load(
        self, e: GpuEmitter, into: Any, at: Dim, tile: SharedTile, lane: Dim, left: bool
    ) -> None:
        """Read the operand at the start of `tile` to `into[at:]`."""

    @abstractmethod
    def multiply(self, e: GpuEmitter, *arrays: tuple[Any, Dim]) -> None:
        """Add to sums the product of a left and a right operand, each as an array and a start."""

    def _gather(self, e: GpuEmitter, into: Any, at: Dim, tile: SharedTile, n: Dim, k: Dim) -> None:
        """One word of an operand whose depth runs down the rows."""
        source = address(tile.array, tile.at(n, k))
        e.call("gather_word", address(into, at), source, tile.stride)


class TensorCore(Atom):
    """Two of NVIDIA's instructions side by side, which one `ldmatrix` feeds."""

    cells = tuple((row, half + n) for half in (0, 8) for row in (0, 8) for n in (0, 1))
    row_lanes = words = 4

    def __init__(self, dtype: str, warp: int) -> None:
        super().__init__(dtype, warp)
        self.chains = dtype != "float32"

    def origin(self, lane: Dim) -> tuple[Dim, Dim]:
        return ix.div(lane, 4), ix.mod(lane, 4) * 2

    def load(
        self, e: GpuEmitter, into: Any, at: Dim, tile: SharedTile, lane: Dim, left: bool
    ) -> None:
        half, row, upper = self.k // 2, ix.mod(lane, 16), ix.div(lane, 16)
        if left:
            function, source = "load_matrices", tile.at(row, upper * half)
        elif tile.k_major:
            function = "load_matrices"
            source = tile.at(ix.mod(lane, 8) + upper * 8, ix.div(row, 8) * half)
        else:
            function, source = "load_matrices_transposed", tile.at(upper * 8, row)
        if tile.k_major or self.dtype != "float32":
            e.call(function, address(into, at), address(tile.array, source))
        else:  # `ldmatrix` transposes only 16-bit elements
            for word in range(4):
                n, k = ix.div(lane, 4) + word // 2 * 8, ix.mod(lane, 4) + word % 2 * 4
                self._gather(e, into, at + word, tile, n, k)
        if self.dtype == "float32":
            e.call("round_to_tf32<4>", address(into, at))

    def multiply(self, e: GpuEmitter, *arrays: tuple[Any, Dim]) -> None:
        (sums, at), left, (right, start) = arrays
        for half in (0, 1):
            operands = (sums, at + 4 * half), left, (right, start + 2 * half)
            name = f"mma_m16n8k{self.k}_{_SUFFIXES[self.dtype]}"
            e.call(name, *(address(*operand) for operand in operands))

    def chain(self, e: GpuEmitter, into: Any, at: Dim, sums: Any, start: Dim) -> None:
        """Round an atom's sums into a left operand, whose layout is theirs."""
        for word in range(4):
            pair = (e.get(sums, start + 2 * word + n) for n in (0, 1))
            e.call(f"pack_{_SUFFIXES[self.dtype]}", address(into, at + word), *pair)


class MatrixCore(Atom):
    cells = tuple((row, 0) for row in range(4))
    row_lanes, words = 16, 2

    def origin(self, lane: Dim) -> tuple[Dim, Dim]:
        return ix.div(lane, 16) * 4, ix.mod(lane, 16)

    def load(
        self, e: GpuEmitter, into: Any, at: Dim, tile: SharedTile, lane: Dim, left: bool
    ) -> None:
        outer, k = ix.mod(lane, 16), ix.div(lane, 16) * (self.k // 4)
        if tile.k_major:
            e.call("load_words", address(into, at), address(tile.array, tile.at(outer, k)))
            return
        for word in range(2):
            self._gather(e, into, at + word, tile, outer, k + word * (self.k // 8))

    def multiply(self, e: GpuEmitter, *arrays: tuple[Any, Dim]) -> None:
        name = f"mma_m16n16k{self.k}_{_SUFFIXES[self.dtype]}"
        e.call(name, *(address(*operand) for operand in arrays))


class Fma(Atom):
    """No matrix instruction: a lane holds one sum, and reads a short run of each operand."""

    cells = ((0, 0),)
    row_lanes = n = 8

    def __init__(self, dtype: str, warp: int) -> None:
        self.dtype, self.word_dtype = dtype, working_dtype(dtype)
        self.m = warp // 8
        self.k = self.words = min(max_lanes(dtype), 4)

    def origin(self, lane: Dim) -> tuple[Dim, Dim]:
        return ix.div(lane, 8), ix.mod(lane, 8)

    def load(
        self, e: GpuEmitter, into: Any, at: Dim, tile: SharedTile, lane: Dim, left: bool
    ) -> None:
        run = e.get(tile.array, tile.at(self.origin(lane)[not left], ix.Lanes(0, self.k)))
        e.put(into, ix.Lanes(at, self.k), casts.from_storage(run, self.dtype))

    def multiply(self, e: GpuEmitter, *arrays: tuple[Any, Dim]) -> None:
        (sums, at), (left, a), (right, b) = arrays
        total = e.get(sums, at)
        for k in range(self.k):
            total = e.get(left, a + k) * e.get(right, b + k) + total
        e.put(sums, at, total)


def best_shape(target: GpuTarget, dtype: str) -> str:
    mma = target.mma(dtype)
    return FMA if mma is None else mma.shape


def atom_for(target: GpuTarget, dtype: str, shape: str) -> Atom:
    """The atom of a plan's `mma`."""
    if shape == FMA:
        return Fma(dtype, target.warp)
    if shape != best_shape(target, dtype):
        raise no_such_shape(target, dtype, shape)
    return (TensorCore if target.vendor == "cuda" else MatrixCore)(dtype, target.warp)


def no_such_shape(target: GpuTarget, dtype: str, shape: str) -> CompileError:
    offered = ", ".join(f"{mma.shape} for {mma.dtype}" for mma in target.mmas) or "none"
    return CompileError(
        f"{target.arch} has no matrix instruction for dtype={dtype} tile={shape}",
        code="E_TILE_LOWERING",
        hints=[
            "change the tile sizes or the dtype; sums are always kept in float32",
            f'its instructions: {offered} (float32 needs precision="tf32")',
        ],
    )
