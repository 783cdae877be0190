"""How the fused Winograd kernel cuts a convolution into tiles, and what that costs.

A 3x3 window is transformed along both axes, and any other along the last. The taps of the other
axes join the GEMM's K. So do the pieces of a long window, which lie one tile apart. The
phases of a transposed convolution share their transformed inputs.
"""

import math
from collections.abc import Sequence

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import Dim, numel
from tessera_tvm.schedules.common import ix
from tessera_tvm.schedules.cpu.register_tile import tile_rows, tile_vectors
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.direct.patch import copy_cycles, pixels
from tessera_tvm.schedules.families.direct.plan import Work

TILE = 4
_LONGEST_PIECE = 5
_TYPICAL_ROWS = 48  # of a block's GEMMs
_BAND_CHANNELS = 64
_BYTES_PER_CYCLE = 12  # at which filters arrive from beyond L2
_CHECK_CYCLES = 80


def padded_taps(taps: int) -> int:
    """Rounds a long window up to whole pieces."""
    return taps if taps <= _LONGEST_PIECE else ix.ceil_div(taps, TILE) * TILE


class Tiling:
    """The tiles of a geometry whose last axis has `padded_taps`.

    A grid of tiles has the geometry's axes, and then one for the tiles that the last axis's
    dilation interleaves. The output channels form *bands*, which are checked for accuracy apart.
    """

    def __init__(self, geometry: Geometry) -> None:
        self.geometry = geometry
        *outer, last = geometry.axes
        self.axes = 2 if outer[-1].span == last.span == 3 else 1
        self.piece = last.span if last.span <= _LONGEST_PIECE else TILE
        self.side = TILE + self.piece - 1  # of a tile of inputs
        self.positions = self.side**self.axes
        self.height, self.dilation = TILE ** (self.axes - 1), last.dilation
        self.units = [*[1] * (len(outer) - 1), self.height, TILE * self.dilation]
        # The tiles of inputs that one tile of results sums over, on each axis of the grid.
        self.taps = [*(axis.span for axis in outer), last.span // self.piece, 1]
        self.taps[-3] = 1 if self.axes == 2 else self.taps[-3]
        self.steps = math.prod(self.taps) * geometry.inputs
        self.bands = max(geometry.outputs // _BAND_CHANNELS, 1)

    def result_grid(self, positions: Sequence[Dim]) -> list[Dim]:
        return [*map(ix.ceil_div, positions, self.units), self.dilation]

    def input_grid(self, positions: Sequence[Dim]) -> list[Dim]:
        pairs = zip(self.result_grid(positions), self.taps, strict=True)
        return [ix.add(count, taps - 1) for count, taps in pairs]

    def gemm_rows(self, positions: Sequence[Dim]) -> Dim:
        """Counts the input tiles from the first that starts a window to the last."""
        last = [count - 1 for count in self.result_grid(positions)]
        return ix.add(ix.ravel(last, self.input_grid(positions)), 1)

    def corner(self, tile: Sequence[Dim]) -> list[Dim]:
        """Returns the position of a tile's first pixel in its block."""
        *outer, last = map(ix.mul, tile, self.units)
        return [*outer, ix.add(last, tile[-1])]

    def panel_width(self, target: CpuTarget) -> int:
        return (
            tile_vectors(target, "float32", _TYPICAL_ROWS, self.geometry.outputs) * target.lanes()
        )

    def band_width(self, panel_width: int) -> int:
        """Returns the most channels in a band, which consists of whole panels."""
        panels = ix.ceil_div(self.geometry.outputs, panel_width)
        return ix.ceil_div(panels, self.bands) * panel_width

    @property
    def filter_bytes(self) -> int:
        return 4 * self.positions * self.steps * self.geometry.outputs * self.geometry.phases


def options(geometry: Geometry, dtype: str, target: CpuTarget) -> list[Work]:
    """Returns the choices of work. Their `channels` count the bands of a task."""
    tiling, lanes = Tiling(geometry), target.lanes()
    width = tiling.panel_width(target)
    band, height = tiling.band_width(width), tile_rows(target, width // lanes, _TYPICAL_ROWS)
    vectors = ix.ceil_div(geometry.inputs, lanes)
    streamed = tiling.filter_bytes > target.l2_bytes // 2
    transform = tiling.positions * (1 + tiling.axes)  # the cycles for one vector of a tile

    def work(count: int) -> Work:
        slices = ix.ceil_div(tiling.bands, count)
        columns = ix.ceil_div(geometry.outputs, width) * width * geometry.phases / slices

        def cycles(positions: Sequence[int]) -> float:
            rows = tiling.gemm_rows(positions)
            rows = max(rows, ix.ceil_div(rows, height) * (height - 1))
            gemms = tiling.positions * rows * (tiling.steps + 4) * columns / (2 * lanes)
            filters = streamed * tiling.filter_bytes / slices / _BYTES_PER_CYCLE
            before = numel(tiling.input_grid(positions)) * vectors * transform
            after = transform * columns / lanes + _CHECK_CYCLES * count * geometry.phases
            after *= numel(tiling.result_grid(positions))
            return copy_cycles(geometry, positions, 2 * vectors) + before + gemms + filters + after

        def nbytes(positions: Sequence[int]) -> int:
            tiles = numel(tiling.input_grid(positions)) * geometry.inputs
            transformed = tiling.positions * (tiles + tiling.gemm_rows(positions) * band)
            return 4 * (pixels(geometry, positions) * geometry.inputs + transformed)

        # Filters that come from beyond L2 are worth more tiles in a block.
        budget = min(max(tiling.filter_bytes, target.l2_bytes // 3), 2 * target.l2_bytes)
        return Work(
            height,
            count,
            slices,
            tiling.units,
            cycles,
            nbytes,
            budget,
            8 * target.l2_bytes,
            prefetch=True,
        )

    return [
        work(n) for n in sorted({ix.ceil_div(tiling.bands, n + 1) for n in range(tiling.bands)})
    ]
