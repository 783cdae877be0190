"""Computes a 3x3 convolution on a CPU by Winograd's method, where that should be faster."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Value, is_empty, is_static
from tessera_tvm.ir.windows import Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.families.winograd import operators

_BYTES_PER_CYCLE = 4  # the memory bandwidth of one core
_MIN_SPEEDUP = 1.2


def _best_tile(call: ir.Call, target: CpuTarget) -> int | None:
    """Picks a tile size, or None. Larger ones multiply less, but need more weights and padding."""
    batch, height, width, _ = shape(call)
    _, _, channels, columns = shape(call.args[1])
    batch, lanes = batch if isinstance(batch, int) else 1, target.lanes()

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


@rule("nn.conv2d")
def winograd_convolution(call: ir.Call) -> Value | None:
    window, filters, target = Window.of(call), evaluate.literal(call.args[1]), context().target
    attrs, sizes = call.attrs, shape(call)
    plain = window.size == (3, 3) and {*window.strides, *window.dilation, int(attrs.groups)} == {1}
    laid_out = (window.layout, attrs.kernel_layout, attrs.out_layout) == ("NHWC", "HWIO", "NHWC")
    if not (plain and laid_out and filters and isinstance(target, CpuTarget)):
        return None
    if {filters.dtype, dtype(call)} != {"float32"} or not is_static(sizes[1:]):
        return None
    if is_empty((*sizes, *shape(call.args[0]))) or (tile := _best_tile(call, target)) is None:
        return None
    counts = [-(-size // tile) for size in sizes[1:3]]
    stacked = ((tile + 2) ** 2, sizes[0] * (counts[0] * counts[1]), filters.shape[2])
    image, tiling = call.args[0], {"tile": tile, "before": window.before}
    tiles = operators.INPUT(image, ops.shape_operand(stacked), counts=counts, **tiling)
    weights = rewriter().weight(operators.transformed(filters, tile), call.args[1].name)
    return operators.OUTPUT(
        R.matmul(tiles, weights), ops.shape_operand(sizes), *call.args, **tiling
    )
