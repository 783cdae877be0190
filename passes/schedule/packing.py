"""Chooses a register tile for each GEMM on a CPU, and packs its right operand for that tile.

Packing is an ordinary operator. On a weight it is constant-folded, and otherwise it is a kernel.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tuning_records import Key
from tessera_tvm.ir import evaluate, ops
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
from tessera_tvm.passes.schedule.dot_products import microkernel_for
from tessera_tvm.passes.schedule.edited import edited_vectors
from tessera_tvm.passes.schedule.tuned import tuned_vectors
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.cpu.microkernels import MicroKernel
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families.gemm.cpu_plans import panel_vectors
from tessera_tvm.schedules.families.gemm.operators import PACKED_CONV, PACKED_MATMUL
from tessera_tvm.schedules.families.gemm.problem import convolution_key, matmul_key

_MIN_GROUP_N = 4  # a convolution with fewer output channels per group goes to `window`


def _target() -> CpuTarget:
    target = context().target
    assert isinstance(target, CpuTarget)
    return target


def _panels(call: ir.Call, matrix: Value, m: Dim, micro: MicroKernel, key: Key | None) -> Value:
    """Packs a (K, N) matrix for the register tile that suits the GEMM."""
    target, matrix = _target(), emit(matrix)
    *batch, _, n = shape(matrix)
    vectors = key and (edited_vectors(key, call.span) or tuned_vectors(key))
    vectors = vectors or panel_vectors(target, dtype(call), numel(batch), m, n, micro)
    return packed(matrix, vectors * target.lanes(dtype(call)), micro.k)


def packed(matrix: Value, width: int, group: int) -> Value:
    """Packs a (K, N) matrix, after interleaving the rows that one micro-kernel step takes."""
    *batch, k, n = shape(matrix)
    if group > 1:
        runs = R.reshape(matrix, (*batch, k // group, group, n))
        mixed = R.permute_dims(runs, (*range(len(batch) + 1), len(batch) + 2, len(batch) + 1))
        matrix = R.reshape(mixed, (*batch, k // group, n * group))
    return movement.PACK(matrix, width=width * group)


def in_whole_groups(x: Value, axis: int, group: int) -> Value:
    """Pads K with zeros to a multiple of the micro-kernel's step."""
    widths = [0] * 2 * rank(x)
    widths[2 * axis + 1] = -shape(x)[axis] % group if group > 1 else 0
    return emit(R.nn.pad(x, widths)) if any(widths) else x


def _widened(left: Value, group: int = 1) -> Value:
    """Converts a 16-bit left operand once beforehand, since each element is loaded many times."""
    wide = working_dtype(dtype(left))
    return left if wide == dtype(left) or group > 1 else R.astype(left, wide)


def _empty(call: ir.Call) -> bool:
    return any(is_empty(shape(x)) for x in call.args)


@rule("matmul")
def pack_matmul(call: ir.Call) -> Value | None:
    left, right = call.args
    *batch, m, n = shape(call)
    if is_one(numel(shape(right)[:-2])):
        batch, m = [], numel((*batch, m))
    # Packing at run time reads the operand once more, which a single row cannot repay.
    thin = is_one(n) or (is_one(m) and evaluate.literal(right) is None)
    group = (micro := microkernel_for(call)).k
    if thin or _empty(call) or not (is_float(dtype(call)) or group > 1):
        return None
    left, right = in_whole_groups(left, -1, group), in_whole_groups(right, -2, group)
    k = shape(left)[-1] // group if group > 1 else shape(left)[-1]
    key = matmul_key(numel(batch), m, n, k, dtype(right), _target())
    panels = _panels(call, right, m, micro, key)
    operands = _widened(left, group), panels, ops.shape_operand(shape(call))
    return PACKED_MATMUL(*operands, dtype=dtype(call), group=group, dot=micro.name)


@rule(*CONVOLUTIONS)
def pack_convolution(call: ir.Call) -> Value | None:
    window, (image, filters), groups = Window.of(call), call.args, int(call.attrs.groups)
    if not window.channels_last or call.attrs.kernel_layout != f"{window.names}IO":
        return None
    if family_of(call, context().target) is None or _empty(call) or not is_static(shape(filters)):
        return None
    group, padded = (micro := microkernel_for(call)).k, any(window.before + window.after)
    if not (is_float(dtype(call)) or group > 1):
        return None
    if padded:
        widths = [x for pair in zip(window.before, window.after, strict=True) for x in pair]
        image = emit(R.nn.pad(image, [0, 0, *widths, 0, 0]))
    n = shape(filters)[-1] // groups
    if groups > 1 and n < _MIN_GROUP_N:
        return channels_last(call, image, filters, padded=True) if padded else None
    if groups == 1 and set(window.size + window.strides) == {1}:
        return R.matmul(image, R.reshape(filters, shape(filters)[-2:]), dtype(call))
    image, filters = in_whole_groups(image, -1, group), in_whole_groups(filters, -2, group)
    k = numel(shape(filters)[:-1])
    matrices = R.permute_dims(R.reshape(filters, (k, groups, n)), (1, 0, 2))
    steps = {"window": window.size, "strides": window.strides, "dilation": window.dilation}
    key = convolution_key(
        shape(image), shape(call), groups, [*steps.values()], dtype(filters), _target()
    )
    panels = _panels(call, matrices, numel(shape(call)[:-1]), micro, key)
    operands = _widened(image, group), panels, ops.shape_operand(shape(call))
    return PACKED_CONV(*operands, dtype=dtype(call), group=group, dot=micro.name, **steps)


@rule("permute_dims")
def permute_as_reshape(call: ir.Call) -> Value | None:
    """Moving axes of one element moves no data."""
    sizes = shape(call.args[0])
    order = [axis for axis in permutation(call) if not is_one(sizes[axis])]
    if order != sorted(order) or is_empty(sizes):  # to Relax's reshape, 0 means "copy this size"
        return None
    return R.reshape(call.args[0], shape(call))
