"""Hands a GPU's products to its tiled kernels, with weights laid out along the depth."""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.ir import evaluate, ops
from tessera_tvm.ir.builder import dtype, producer, rank, shape
from tessera_tvm.ir.graph import op_name, permutation
from tessera_tvm.ir.types import Value, is_empty, is_float, is_one, is_static, numel
from tessera_tvm.ir.windows import CONVOLUTIONS, Window, gemm_like
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.passes.schedule.packing import permute_as_reshape  # noqa: F401 (a rule here too)
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families.gemm.operators import GEMV, TILED_CONV, TILED_MATMUL
from tessera_tvm.schedules.gpu.emitter import max_lanes

_EXACT_TERMS = 512  # of 255 times 128 each, within the 24 bits of a float32
_FEWEST_COLUMNS = 8  # of a group; narrower convolutions run across channels instead


def _worth_tiling(call: Any) -> bool:
    return is_float(dtype(call)) and not any(is_empty(shape(x)) for x in call.args)


@rule("matmul", *CONVOLUTIONS)
def codes_as_floats(call: Any) -> Value:
    """A GPU has no 8-bit kernels here. float32 is exact, on a sum that is cut short enough."""
    if tuple(map(dtype, call.args)) != ("uint8", "int8") or not is_static(shape(call.args[1])):
        return None
    if op_name(call) == "matmul":
        axes, taps = (rank(call.args[0]) - 1, rank(call.args[1]) - 2), 1
    else:
        axes, taps = (
            (Window.of(call).channel_axis, call.attrs.kernel_layout.index("I")),
            numel(Window.of(call).size),
        )
    depth, most = shape(call.args[1])[axes[1]], _EXACT_TERMS // taps
    if not most or not depth or getattr(call.attrs, "groups", 1) > 1:
        return None
    total = None
    for start in range(0, depth, most):
        ends = [start], [min(start + most, depth)]
        a, b = (
            R.astype(R.strided_slice(x, [axis], *ends, assume_inbound=True), "float32")
            for x, axis in zip(call.args, axes, strict=True)
        )
        part = R.astype(gemm_like(call, a, b, "float32"), "int32")
        total = part if total is None else R.add(total, part)
    return total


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
    operands = left, right, ops.shape_operand(shape(call))
    if is_one(rows):
        return GEMV(*operands, dtype=dtype(call)) if transposed else None
    return TILED_MATMUL(*operands, dtype=dtype(call), transposed=transposed)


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
    missing = -channels % max_lanes(dtype(image)) if groups == 1 else 0
    if missing:  # such as an image's three colours; whole copies are far faster
        widths = [0] * (2 * rank(image) - 1) + [missing]
        image, filters = R.nn.pad(image, widths), R.nn.pad(filters, widths)
    filters = R.reshape(filters, (columns, numel(taps) * (channels + missing)))
    geometry = {name: getattr(window, name) for name in ("strides", "dilation", "before", "after")}
    operands = image, filters, ops.shape_operand(shape(call))
    return TILED_CONV(*operands, dtype=dtype(call), window=window.size, groups=groups, **geometry)
