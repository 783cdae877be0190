"""MMA atoms: the smallest GEMM that a warp computes at once, and which lane holds which element.

The layouts are those of the PTX ISA for `mma` and `ldmatrix`, and of the CDNA ISA for `v_mfma`.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from tvm import tirx

from tessera_tvm.base.errors import CompileError
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.types import Dim, working_dtype
from tessera_tvm.schedules.common import casts, ix
from tessera_tvm.schedules.gpu.emitter import GpuEmitter, address, max_lanes
from tessera_tvm.schedules.gpu.staging import SharedTile

FMA = "fma"  # a plan's `mma` if it uses no matrix instruction

_SUFFIXES = {"float16": "f16", "bfloat16": "bf16", "float32": "tf32"}


class Fragment(NamedTuple):
    """A lane's part of an atom's operand or accumulators, as a position in a register array."""

    array: tirx.Buffer
    start: Dim

    def at(self, offset: int) -> Fragment:
        return Fragment(self.array, self.start + offset)


class Atom(ABC):
    """An `m` by `n` by `k` matrix multiply-accumulate.

    A lane holds the accumulators at its `origin` plus each offset in `cells`, and `row_lanes`
    neighbouring lanes share a row. A lane's operand fragment is `words` registers of `word_dtype`.
    """

    cells: ClassVar[tuple[tuple[int, int], ...]]
    row_lanes: ClassVar[int]
    m = n = 16
    word_dtype = "uint32"
    words: int
    chains = False  # whether accumulators can become a left fragment without leaving registers

    def __init__(self, dtype: str, warp: int) -> None:
        self.dtype, self.k = dtype, 2 * max_lanes(dtype)

    @abstractmethod
    def origin(self, lane: Dim) -> tuple[Dim, Dim]: ...

    @abstractmethod
    def load(self, e: GpuEmitter, into: Fragment, tile: SharedTile, lane: Dim, left: bool) -> None:
        """Loads the fragment at the start of `tile` from shared memory."""

    @abstractmethod
    def multiply(self, e: GpuEmitter, acc: Fragment, left: Fragment, right: Fragment) -> None:
        """Adds `left @ right` to `acc`."""

    def _gather(self, e: GpuEmitter, into: Fragment, tile: SharedTile, n: Dim, k: Dim) -> None:
        """Loads one word of an operand that is not contiguous along K."""
        source = address(tile.array, tile.at(n, k))
        e.call("gather_word", address(*into), source, tile.stride)


class TensorCore(Atom):
    """Two of NVIDIA's `mma` instructions side by side, which one `ldmatrix` feeds."""

    cells = tuple((row, half + n) for half in (0, 8) for row in (0, 8) for n in (0, 1))
    row_lanes = words = 4

    def __init__(self, dtype: str, warp: int) -> None:
        super().__init__(dtype, warp)
        self.chains = dtype != "float32"

    def origin(self, lane: Dim) -> tuple[Dim, Dim]:
        return ix.div(lane, 4), ix.mod(lane, 4) * 2

    def load(self, e: GpuEmitter, into: Fragment, tile: SharedTile, lane: Dim, left: bool) -> None:
        half, row, upper = self.k // 2, ix.mod(lane, 16), ix.div(lane, 16)
        if left:
            function, source = "load_matrices", tile.at(row, upper * half)
        elif tile.k_major:
            function = "load_matrices"
            source = tile.at(ix.mod(lane, 8) + upper * 8, ix.div(row, 8) * half)
        else:
            function, source = "load_matrices_transposed", tile.at(upper * 8, row)
        if tile.k_major or self.dtype != "float32":
            e.call(function, address(*into), address(tile.array, source))
        else:  # `ldmatrix` transposes only 16-bit elements
            for word in range(4):
                n, k = ix.div(lane, 4) + word // 2 * 8, ix.mod(lane, 4) + word % 2 * 4
                self._gather(e, into.at(word), tile, n, k)
        if self.dtype == "float32":
            e.call("round_to_tf32<4>", address(*into))

    def multiply(self, e: GpuEmitter, acc: Fragment, left: Fragment, right: Fragment) -> None:
        for half in (0, 1):
            operands = acc.at(4 * half), left, right.at(2 * half)
            name = f"mma_m16n8k{self.k}_{_SUFFIXES[self.dtype]}"
            e.call(name, *(address(*operand) for operand in operands))

    def chain(self, e: GpuEmitter, into: Fragment, acc: Fragment) -> None:
        """Rounds an atom's accumulators into a left fragment, which has the same layout."""
        for word in range(4):
            pair = (e.get(*acc.at(2 * word + n)) for n in (0, 1))
            e.call(f"pack_{_SUFFIXES[self.dtype]}", address(*into.at(word)), *pair)


class MatrixCore(Atom):
    """AMD's `v_mfma` instruction."""

    cells = tuple((row, 0) for row in range(4))
    row_lanes, words = 16, 2

    def origin(self, lane: Dim) -> tuple[Dim, Dim]:
        return ix.div(lane, 16) * 4, ix.mod(lane, 16)

    def load(self, e: GpuEmitter, into: Fragment, tile: SharedTile, lane: Dim, left: bool) -> None:
        outer, k = ix.mod(lane, 16), ix.div(lane, 16) * (self.k // 4)
        if tile.k_major:
            e.call("load_words", address(*into), address(tile.array, tile.at(outer, k)))
        else:
            for word in range(2):
                self._gather(e, into.at(word), tile, outer, k + word * (self.k // 8))
        if self.dtype == "float32":
            e.call("round_to_tf32<2>", address(*into))

    def multiply(self, e: GpuEmitter, acc: Fragment, left: Fragment, right: Fragment) -> None:
        name = f"mma_m16n16k{self.k}_{_SUFFIXES[self.dtype]}"
        e.call(name, *(address(*operand) for operand in (acc, left, right)))


class Fma(Atom):
    """Plain multiply-adds. A lane has one accumulator, and reads a short run of each operand."""

    cells = ((0, 0),)
    row_lanes = n = 8

    def __init__(self, dtype: str, warp: int) -> None:
        self.dtype, self.word_dtype = dtype, working_dtype(dtype)
        self.m = warp // 8
        self.k = self.words = min(max_lanes(dtype), 4)

    def origin(self, lane: Dim) -> tuple[Dim, Dim]:
        return ix.div(lane, 8), ix.mod(lane, 8)

    def load(self, e: GpuEmitter, into: Fragment, tile: SharedTile, lane: Dim, left: bool) -> None:
        run = e.get(tile.array, tile.at(self.origin(lane)[not left], ix.Lanes(0, self.k)))
        e.put(into.array, ix.Lanes(into.start, self.k), casts.from_storage(run, self.dtype))

    def multiply(self, e: GpuEmitter, acc: Fragment, left: Fragment, right: Fragment) -> None:
        total = e.get(*acc)
        for k in range(self.k):
            total = e.get(*left.at(k)) * e.get(*right.at(k)) + total
        e.put(*acc, total)


def best_shape(target: GpuTarget, dtype: str) -> str:
    mma = target.mma(dtype)
    return FMA if mma is None else mma.shape


def atom_for(target: GpuTarget, dtype: str, shape: str) -> Atom:
    """Returns the atom that a plan's `mma` field names."""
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
            "change the tile sizes or the dtype; accumulators are always float32",
            f'its instructions: {offered} (float32 needs precision="tf32")',
        ],
    )
