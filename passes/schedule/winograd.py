"""Computes a convolution on a CPU by Winograd's method, where that should be faster."""

import math
import operator

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Value, is_static, numel, simplify
from tessera_tvm.ir.windows import CONVOLUTIONS, Window
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.passes.schedule.direct import direct_target, is_laid_out, without_zero_padding
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.families.direct.geometry import STEPS, Geometry
from tessera_tvm.schedules.families.direct.plan import fitting
from tessera_tvm.schedules.families.winograd import operators, tiling

_BYTES_PER_CYCLE = 4  # the memory bandwidth of one core
_MIN_SPEEDUP = 1.2
_MIN_CHANNELS = 16
_MIN_FUSED_TILES = 96  # counted in each band; fewer would leave the tasks of many threads too thin


def _best_tile(geometry: Geometry, target: CpuTarget) -> int | None:
    """Picks a tile size, or None. Larger ones multiply less, but need more weights and padding."""
    batch, height, width = geometry.typical_positions
    channels, columns, lanes = geometry.inputs, geometry.outputs, target.lanes()

    def gemm_cycles(positions: int, rows: int) -> float:
        # With a short K, storing the accumulators takes a noticeable part of the time.
        arithmetic = rows * (channels + 16 * (positions > 9)) / (2 * lanes)
        return positions * columns * max(arithmetic, channels * 4 / _BYTES_PER_CYCLE)

    def cycles(tile: int) -> float:
        positions, tiles = (tile + 2) ** 2, batch * -(-height // tile) * -(-width // tile)
        return gemm_cycles(positions, tiles) + positions * tiles * (channels + columns) * (
            3 / lanes + 0.3
        )

    best = min(operators.TILES, key=cycles)
    return best if cycles(best) * _MIN_SPEEDUP < gemm_cycles(9, batch * height * width) else None


def _suits_one_kernel(geometry: Geometry, taps: int, target: CpuTarget) -> bool:
    """Tells whether the fused kernel beats the others. The number of threads has no say in that."""
    tiles, lanes = tiling.Tiling(geometry), target.lanes()
    if min(geometry.inputs, geometry.outputs) < _MIN_CHANNELS:
        return False
    if not fitting(tiling.options(geometry, "float32", target)):
        return False
    positions, residues = geometry.typical_positions, math.prod(x.residues for x in geometry.axes)
    count = residues * numel(tiles.result_grid(positions))
    if tiles.axes == 2 and (
        count * tiles.bands < _MIN_FUSED_TILES or tiles.filter_bytes > 20 * target.l2_bytes
    ):
        return False
    transforms = (2 + tiles.axes) * (geometry.inputs + geometry.outputs) / lanes
    gemms = count * (tiles.steps * geometry.outputs / (2 * lanes) + transforms) * tiles.positions
    filters = taps * geometry.inputs * geometry.outputs
    direct = max(residues * math.prod(positions) / (2 * lanes), 4 / _BYTES_PER_CYCLE) * filters
    return (gemms + tiles.filter_bytes / _BYTES_PER_CYCLE) * _MIN_SPEEDUP < direct


@rule(*CONVOLUTIONS)
def fused_winograd_convolution(call: ir.Call) -> Value | None:
    filters, target = evaluate.literal(call.args[1]), direct_target(call)
    if not (is_laid_out(call) and filters and target) or dtype(call) != "float32":
        return None
    window, (image, before) = Window.of(call), without_zero_padding(call)
    if {*window.strides, int(call.attrs.groups)} != {1} or window.size[-1] < 3:
        return None
    padded = (*window.size[:-1], tiling.padded_taps(window.size[-1]))
    steps = [padded, window.strides, window.dilation, tuple(before), (1,) * len(before)]
    geometry = Geometry(shape(image), shape(call), steps, 1)
    if not _suits_one_kernel(geometry, math.prod(window.size), target):
        return None
    tiles = tiling.Tiling(geometry)
    weights = operators.transformed(filters, tiling.TILE, tiles.axes, tiles.piece)
    matrices = rewriter().weight(weights, call.args[1].name)
    panels = movement.PACK(matrices, width=tiles.panel_width(target))
    operands = image, panels, ops.shape_operand(shape(call)), call.args[1]
    return operators.FUSED(*operands, groups=1, **dict(zip(STEPS, steps, strict=True)))


@rule("nn.conv2d")
def winograd_convolution(call: ir.Call) -> Value | None:
    window, filters, target = Window.of(call), evaluate.literal(call.args[1]), direct_target(call)
    if not (is_laid_out(call) and filters and target) or dtype(call) != "float32":
        return None
    if window.size != (3, 3) or {*window.strides, *window.dilation, int(call.attrs.groups)} != {1}:
        return None
    image, sizes = call.args[0], shape(call)
    # The kernels clamp their reads to the image, so it must have a pixel if the result has one.
    if not is_static(shape(image)[1:]) and max(map(operator.add, window.before, window.after)) > 2:
        return None
    if (tile := _best_tile(Geometry(shape(image), sizes, [window.size], 1), target)) is None:
        return None
    counts = sizes[0], *(simplify((size + tile - 1) // tile) for size in sizes[1:3])
    stacked = (tile + 2) ** 2, counts[0] * (counts[1] * counts[2]), filters.shape[2]
    attrs = {"tile": tile, "before": window.before}
    tiles = operators.INPUT(image, *map(ops.shape_operand, (stacked, counts)), **attrs)
    weights = rewriter().weight(operators.transformed(filters, tile), call.args[1].name)
    return operators.OUTPUT(R.matmul(tiles, weights), ops.shape_operand(sizes), *call.args, **attrs)
