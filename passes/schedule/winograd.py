"""Computes a 3x3 convolution by Winograd's method, where that is the faster way."""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.types import Value, is_empty, is_static
from tessera_tvm.ir.windows import Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.families.winograd import operators

_BYTES_A_CYCLE = 4  # that a core gets from memory
_LEAST_GAIN = 1.2


def _best_tile(call: Any, target: CpuTarget) -> int | None:
    """Larger tiles multiply less, but have more weights to fetch and more waste at the edges."""
    batch, height, width, _ = shape(call)
    _, _, channels, columns = shape(call.args[1])
    batch, lanes = batch if isinstance(batch, int) else 1, target.lanes()

    def product(places: int, rows: int) -> float:
        # A short sum spends part of its time storing its results.
        arithmetic = rows * (channels + 16 * (places > 9)) / (2 * lanes)
        return places * columns * max(arithmetic, channels * 4 / _BYTES_A_CYCLE)

    def cycles(tile: int) -> float:
        places, tiles = (tile + 2) ** 2, batch * -(-height // tile) * -(-width // tile)
        return product(places, tiles) + places * tiles * (channels + columns) * (3 / lanes + 0.3)

    best = min(operators.TILES, key=cycles)
    return best if cycles(best) * _LEAST_GAIN < product(9, batch * height * width) else None


@rule("nn.conv2d")
def winograd_convolution(call: Any) -> Value:
    window, filters, target = Window.of(call), evaluate.literal(call.args[1]), context().target
    plain = (
        window.size == (3, 3)
        and set(window.strides + window.dilation) == {1}
        and call.attrs.groups == 1
    )
    laid_out = window.channels_last and (call.attrs.kernel_layout, call.attrs.out_layout) == (
        "HWIO",
        "NHWC",
    )
    if not (plain and laid_out and filters and isinstance(target, CpuTarget)):
        return None
    sizes = shape(call)
    if (
        filters.dtype != "float32"
        or dtype(call) != "float32"
        or not is_static(sizes[1:])
        or is_empty(shape(call.args[0]))
    ):
        return None
    if is_empty(sizes) or (tile := _best_tile(call, target)) is None:
        return None
    counts = [-(-size // tile) for size in sizes[1:3]]
    stacked = ((tile + 2) ** 2, sizes[0] * (counts[0] * counts[1]), filters.shape[2])
    image, tiling = call.args[0], {"tile": tile, "before": window.before}
    tiles = operators.INPUT(image, ops.shape_operand(stacked), counts=counts, **tiling)
    weights = rewriter().weight(operators.transformed(filters, tile), call.args[1].name)
    return operators.OUTPUT(
        R.matmul(tiles, weights), ops.shape_operand(sizes), *call.args, **tiling
    )
