"""Computes a convolution on a CPU by Winograd's method, where that should be faster."""

import math
import operator
from collections.abc import Sequence

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.types import Shape, Value, is_static, numel, simplify
from tessera_tvm.ir.windows import CONVOLUTIONS, Window
from tessera_tvm.passes.context import context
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

    if columns < _MIN_CHANNELS:
        return None
    best = min(operators.TILES, key=cycles)
    return best if cycles(best) * _MIN_SPEEDUP < gemm_cycles(9, batch * height * width) else None


def _suits_one_kernel(geometry: Geometry, filters: Value, taps: int, target: CpuTarget) -> bool:
    """Tells whether the fused kernel beats the others. The number of threads has no say in that."""
    tiles, lanes = tiling.Tiling(geometry), target.lanes()
    if min(geometry.inputs, geometry.outputs) < _MIN_CHANNELS:
        return False
    positions, residues = geometry.typical_positions, math.prod(x.residues for x in geometry.axes)
    count = residues * numel(tiles.result_grid(positions))
    too_few = count * tiles.bands < _MIN_FUSED_TILES
    if tiles.axes == 2 and (too_few or tiles.filter_bytes > 20 * target.l2_bytes):
        return False
    outputs = geometry.outputs * geometry.phases
    transforms = (2 + tiles.axes) * (geometry.inputs + outputs) / lanes
    cycles = count * (tiles.steps * outputs / (2 * lanes) + transforms) * tiles.positions
    passes = 1 if evaluate.weight(filters) else 5  # over filters that are transformed at run time
    cycles += passes * tiles.filter_bytes / _BYTES_PER_CYCLE
    per_weight = max(residues * math.prod(positions) / (2 * lanes), 4 / _BYTES_PER_CYCLE)
    is_faster = cycles * _MIN_SPEEDUP < per_weight * taps * geometry.inputs * geometry.outputs
    return is_faster and bool(fitting(tiling.options(geometry, "float32", target)))


def in_one_kernel(
    image: Value, filters: Value, result: Shape, steps: Sequence[Shape], taps: int
) -> Value | None:
    """Calls `operators.FUSED` if that pays. `taps` is what a direct convolution multiplies by."""
    target, geometry = context().target, Geometry(shape(image), result, steps, 1)
    assert isinstance(target, CpuTarget)
    if dtype(image) != "float32" or not _suits_one_kernel(geometry, filters, taps, target):
        return None
    if evaluate.literal(filters) is None and (known := evaluate.weight(filters)):
        filters = rewriter().weight(known, "filters")  # padding makes them too large to be folded
    tiles = tiling.Tiling(geometry)
    matrices = operators.transformed(filters, tiling.TILE, tiles.axes, tiles.piece)
    by_phase = R.reshape(matrices, (tiles.positions, geometry.phases, -1, geometry.outputs))
    panels = movement.PACK(by_phase, width=tiles.panel_width(target))
    attrs = dict(zip(STEPS, steps, strict=True))
    return operators.FUSED(image, panels, ops.shape_operand(result), filters, groups=1, **attrs)


@rule(*CONVOLUTIONS)
def fused_winograd_convolution(call: ir.Call) -> Value | None:
    if not is_laid_out(call) or direct_target(call) is None:
        return None
    window = Window.of(call)
    if {*window.strides, int(call.attrs.groups)} != {1} or window.size[-1] < 3:
        return None
    image, before = without_zero_padding(call)
    padded = (*window.size[:-1], tiling.padded_taps(window.size[-1]))
    steps = [padded, window.strides, window.dilation, tuple(before), (1,) * len(before)]
    filters = emit(R.reshape(call.args[1], (1, *shape(call.args[1]))))
    return in_one_kernel(image, filters, shape(call), steps, math.prod(window.size))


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
    weights = operators.transformed(call.args[1], tile)
    return operators.OUTPUT(R.matmul(tiles, weights), ops.shape_operand(sizes), *call.args, **attrs)
