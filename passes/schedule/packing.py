"""Picks a register tile for each product, and lays its right operand out for that tile.

Packing is an ordinary operator: on a weight it folds away, on anything else it is a kernel.
"""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tuning_records import Key
from tessera_tvm.ir import evaluate, packed
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.graph import permutation
from tessera_tvm.ir.types import (
    Dim,
    Value,
    is_empty,
    is_float,
    is_one,
    is_static,
    numel,
    working_dtype,
)
from tessera_tvm.ir.windows import CONVOLUTIONS, Window, channels_last
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.passes.schedule.tuned import tuned_vectors
from tessera_tvm.schedules.cpu import dots
from tessera_tvm.schedules.cpu.tile import tile_vectors
from tessera_tvm.schedules.families import family_of
from tessera_tvm.schedules.tuning.keys import convolution_key, matmul_key

_FEWEST_COLUMNS = 4  # of a group; narrower convolutions run across channels instead


def _target() -> CpuTarget:
    target = context().target
    assert isinstance(target, CpuTarget)
    return target


def _group(call: Any) -> int:
    """How many terms a lane takes at once."""
    kinds = tuple(map(dtype, call.args))
    has_dot = kinds == ("uint8", "int8") or (kinds == ("bfloat16",) * 2 and _target().bfloat16_dot)
    is_whole = is_static(shape(call.args[1])) and getattr(call.attrs, "groups", 1) == 1
    return dots.GROUPS[kinds[1]] if has_dot and is_whole else 1


def _panels(call: Any, matrix: Value, rows: Dim, group: int, key: Key | None) -> Value:
    target, matrix = _target(), emit(matrix)
    *batch, depth, columns = shape(matrix)
    dot = dots.best_dot(target, dtype(matrix)) if group > 1 else ""
    vectors = (key and tuned_vectors(key)) or tile_vectors(target, dtype(call), rows, columns, dot)
    if group > 1:
        runs = R.reshape(matrix, (*batch, depth // group, group, columns))
        mixed = R.permute_dims(runs, (*range(len(batch) + 1), len(batch) + 2, len(batch) + 1))
        matrix = R.reshape(mixed, (*batch, depth // group, columns * group))
    return packed.pack(matrix, vectors * target.lanes(dtype(call)) * group)


def _in_whole_groups(x: Value, axis: int, group: int) -> Value:
    widths = [0] * 2 * rank(x)
    widths[2 * axis + 1] = -shape(x)[axis] % group if group > 1 else 0
    return emit(R.nn.pad(x, widths)) if any(widths) else x


def _widened(left: Value, group: int = 1) -> Value:
    """The left operand is broadcast many times, so 16-bit floats are converted beforehand."""
    wide = working_dtype(dtype(left))
    return left if wide == dtype(left) or group > 1 else R.astype(left, wide)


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
    group = _group(call)
    if thin or _empty(call) or not (is_float(dtype(call)) or group > 1):
        return None
    left, right = _in_whole_groups(left, -1, group), _in_whole_groups(right, -2, group)
    depth = shape(left)[-1] // group if group > 1 else shape(left)[-1]
    key = matmul_key((numel(batch), rows, columns, depth), dtype(right), _target())
    panels = _panels(call, right, rows, group, key)
    return packed.matmul(_widened(left, group), panels, shape(call), dtype(call), group=group)


@rule("tessera.int4_matmul")
def pack_int4_matmul(call: Any) -> Value:
    left, *weights = call.args
    codes, scales = (_panels(call, x, numel(shape(call)[:-1]), 1, None) for x in weights)
    return packed.matmul(left, codes, shape(call), dtype(call), scales)


@rule(*CONVOLUTIONS)
def pack_convolution(call: Any) -> Value:
    window, (image, filters), groups = Window.of(call), call.args, int(call.attrs.groups)
    if not window.channels_last or call.attrs.kernel_layout != f"{window.names}IO":
        return None
    if family_of(call, context().target) is None or _empty(call) or not is_static(shape(filters)):
        return None
    group, padded = _group(call), any(window.before + window.after)
    if not (is_float(dtype(call)) or group > 1):
        return None
    if padded:
        widths = [n for pair in zip(window.before, window.after, strict=True) for n in pair]
        image = emit(R.nn.pad(image, [0, 0, *widths, 0, 0]))
    columns = shape(filters)[-1] // groups
    if groups > 1 and columns < _FEWEST_COLUMNS:
        return channels_last(call, image, filters, padded=True) if padded else None
    if groups == 1 and all(n == 1 for n in window.size + window.strides):
        return R.matmul(image, R.reshape(filters, shape(filters)[-2:]), dtype(call))
    image, filters = _in_whole_groups(image, -1, group), _in_whole_groups(filters, -2, group)
    depth = numel(shape(filters)[:-1])
    matrices = R.permute_dims(R.reshape(filters, (depth, groups, columns)), (1, 0, 2))
    steps = {"window": window.size, "strides": window.strides, "dilation": window.dilation}
    key = convolution_key(shape(image), shape(call), groups, steps, dtype(filters), _target())
    panels = _panels(call, matrices, numel(shape(call)[:-1]), group, key)
    return packed.convolution(
        _widened(image, group), panels, shape(call), dtype(call), group=group, **steps
    )


@rule("permute_dims")
def permute_as_reshape(call: Any) -> Value:
    """Moving axes of one element moves no data."""
    sizes = shape(call.args[0])
    order = [axis for axis in permutation(call) if not is_one(sizes[axis])]
    return R.reshape(call.args[0], shape(call)) if order == sorted(order) else None
