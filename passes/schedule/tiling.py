"""Hands a GPU's products to its tiled kernels, with weights laid out along the depth."""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.ir import evaluate, tiled
from tessera_tvm.ir.builder import dtype, producer, rank, shape
from tessera_tvm.ir.graph import permutation
from tessera_tvm.ir.types import Value, is_empty, is_float, is_one, is_static, numel
from tessera_tvm.ir.windows import CONVOLUTIONS, Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.passes.schedule.packing import permute_as_reshape  # noqa: F401 (a rule here too)
from tessera_tvm.schedules.families import family_of
from tessera_tvm.schedules.gpu.emitter import widest

_FEWEST_COLUMNS = 8  # of a group; narrower convolutions run across channels instead


def _worth_tiling(call: Any) -> bool:
    return is_float(dtype(call)) and not any(is_empty(shape(x)) for x in call.args)


@rule("matmul")
def tile_matmul(call: Any) -> Value:
    left, right = call.args
    *batch, rows, columns = shape(call)
    if is_one(columns) or not _worth_tiling(call):
        return None
    if is_one(numel(shape(right)[:-2])):
        rows = numel((*batch, rows))
    # Swapping the last axes is free on a weight, and undoes a transpose of anything else.
    moved, last = producer(right, "permute_dims"), rank(right) - 1
    transposed = evaluate.literal(right) is not None or (
        moved is not None and permutation(moved)[-2] == last
    )
    if transposed:
        right = R.permute_dims(right, (*range(last - 1), last, last - 1))
    if is_one(rows):
        return tiled.gemv(left, right, shape(call), dtype(call)) if transposed else None
    return tiled.matmul(left, right, shape(call), dtype(call), transposed=transposed)


@rule(*CONVOLUTIONS)
def tile_convolution(call: Any) -> Value:
    window, (image, filters), groups = Window.of(call), call.args, int(call.attrs.groups)
    if not window.channels_last or call.attrs.kernel_layout != f"{window.names}IO":
        return None
    known = family_of(call, context().target) is not None and is_static(shape(filters))
    if not known or not _worth_tiling(call):
        return None
    *taps, channels, columns = shape(filters)
    if groups > 1 and columns // groups < _FEWEST_COLUMNS:
        return None
    if groups == 1 and set(window.size + window.strides) == {1} and not any(call.attrs.padding):
        return R.matmul(image, R.reshape(filters, (channels, columns)), dtype(call))
    filters = R.permute_dims(filters, (len(taps) + 1, *range(len(taps) + 1)))
    missing = -channels % widest(dtype(image)) if groups == 1 else 0
    if missing:  # such as an image's three colours; whole copies are far faster
        widths = [0] * (2 * rank(image) - 1) + [missing]
        image, filters = R.nn.pad(image, widths), R.nn.pad(filters, widths)
    filters = R.reshape(filters, (columns, numel(taps) * (channels + missing)))
    return tiled.convolution(image, filters, shape(call), dtype(call), window, groups)
