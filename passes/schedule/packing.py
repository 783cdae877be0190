"""Picks a register tile for each product, and lays its right operand out for that tile.

Packing is an ordinary operator: on a weight it folds away, on anything else it is a kernel.
"""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.ir import evaluate, packed
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.graph import permutation
from tessera_tvm.ir.types import Dim, Value, is_empty, is_float, is_one, is_static, numel
from tessera_tvm.ir.windows import CONVOLUTIONS, Window, channels_last
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.passes.schedule.tuned import tuned_vectors
from tessera_tvm.runtime.tuning.records import Key
from tessera_tvm.schedules.common.vector import register_dtype
from tessera_tvm.schedules.cpu.tile import tile_vectors
from tessera_tvm.schedules.families import family_of
from tessera_tvm.schedules.tuning.keys import convolution_key, matmul_key
from tessera_tvm.target import CpuTarget

_FEWEST_COLUMNS = 4  # of a group; narrower convolutions run across channels instead


def _width(call: Any, rows: Dim, columns: Dim, key: Key) -> int:
    target = context().target
    assert isinstance(target, CpuTarget)
    vectors = tuned_vectors(key) or tile_vectors(target, dtype(call), rows, columns)
    return vectors * target.lanes(dtype(call))


def _widened(left: Value) -> Value:
    """The left operand is broadcast many times, so 16-bit floats are converted beforehand."""
    wide = register_dtype(dtype(left))
    return left if wide == dtype(left) else R.astype(left, wide)


def _empty(call: Any) -> bool:
    return any(is_empty(shape(x)) for x in call.args)


@rule("matmul")
def pack_matmul(call: Any) -> Value:
    left, right = call.args
    *batch, rows, columns = shape(call)
    if is_one(numel(shape(right)[:-2])):
        batch, rows = [], numel((*batch, rows))
    # Packing at run time reads the operand once more, which a single row cannot repay.
    thin = is_one(columns) or (is_one(rows) and evaluate.literal(right) is None)
    if thin or _empty(call) or not is_float(dtype(call)):
        return None
    key = matmul_key((numel(batch), rows, columns, shape(left)[-1]), dtype(right), context().target)
    panels = packed.pack(right, _width(call, rows, columns, key))
    return packed.matmul(_widened(left), panels, shape(call), dtype(call))


@rule(*CONVOLUTIONS)
def pack_convolution(call: Any) -> Value:
    window, (image, filters), groups = Window.of(call), call.args, int(call.attrs.groups)
    if not window.channels_last or call.attrs.kernel_layout != f"{window.names}IO":
        return None
    if family_of(call, context().target) is None or _empty(call) or not is_static(shape(filters)):
        return None
    padded = any(window.before + window.after)
    if padded:
        widths = [n for pair in zip(window.before, window.after, strict=True) for n in pair]
        image = emit(R.nn.pad(image, [0, 0, *widths, 0, 0]))
    depth, columns = numel(shape(filters)[:-1]), shape(filters)[-1] // groups
    if groups > 1 and columns < _FEWEST_COLUMNS:
        return channels_last(call, image, filters, padded=True) if padded else None
    if groups == 1 and all(n == 1 for n in window.size + window.strides):
        return R.matmul(image, R.reshape(filters, (depth, columns)), dtype(call))
    matrices = R.permute_dims(R.reshape(filters, (depth, groups, columns)), (1, 0, 2))
    steps = {"window": window.size, "strides": window.strides, "dilation": window.dilation}
    key = convolution_key(
        shape(image), shape(call), groups, steps, dtype(filters), context().target
    )
    panels = packed.pack(matrices, _width(call, numel(shape(call)[:-1]), columns, key))
    return packed.convolution(_widened(image), panels, shape(call), dtype(call), **steps)


@rule("permute_dims")
def permute_as_reshape(call: Any) -> Value:
    """Moving axes of one element moves no data."""
    sizes = shape(call.args[0])
    order = [axis for axis in permutation(call) if not is_one(sizes[axis])]
    return R.reshape(call.args[0], shape(call)) if order == sorted(order) else None
