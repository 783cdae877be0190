"""Hands convolutions to the direct kernels of a CPU, where those should beat a packed GEMM."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, producer, rank, shape
from tessera_tvm.ir.graph import dims, permutation
from tessera_tvm.ir.types import Shape, Value, is_empty, is_float, is_static, working_dtype
from tessera_tvm.ir.windows import CONVOLUTIONS, Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families.direct import dense, depthwise, operators, planar
from tessera_tvm.schedules.families.direct.geometry import STEPS, Geometry
from tessera_tvm.schedules.families.direct.plan import Options, fitting


class Method(NamedTuple):
    operator: ops.Operator
    options: Options
    # Lays out filters of (taps, input channel in group, output channel) for the kernel.
    pack: Callable[[Value, Geometry, CpuTarget], Value]


def _pack_dense(filters: Value, geometry: Geometry, target: CpuTarget) -> Value:
    matrices = R.permute_dims(
        R.reshape(filters, (-1, geometry.groups, geometry.outputs)), (1, 0, 2)
    )
    return movement.PACK(matrices, width=dense.panel_width(geometry, dtype(filters), target))


def _pack_depthwise(filters: Value, geometry: Geometry, target: CpuTarget) -> Value:
    return R.reshape(filters, (-1, shape(filters)[-1]))


def _pack_planar(filters: Value, geometry: Geometry, target: CpuTarget) -> Value:
    grouped = R.reshape(filters, (*shape(filters)[:2], geometry.groups, geometry.outputs))
    return R.astype(R.permute_dims(grouped, (2, 1, 0, 3)), working_dtype(dtype(filters)))


_DENSE = Method(operators.DENSE, dense.options, _pack_dense)
_DEPTHWISE = Method(operators.DEPTHWISE, depthwise.options, _pack_depthwise)
_PLANAR = Method(operators.PLANAR, planar.options, _pack_planar)


def direct_target(call: ir.Call) -> CpuTarget | None:
    """Returns the target, if a direct kernel can take a convolution's operands there."""
    target, (image, filters) = context().target, call.args
    if not isinstance(target, CpuTarget) or target.strict:  # the method depends on the vector width
        return None
    if not is_float(dtype(call)) or {dtype(image), dtype(filters)} != {dtype(call)}:
        return None
    empty = any(is_empty(shape(x)) for x in (image, filters, call))
    return target if is_static(shape(filters)) and not empty else None


def best_method(geometry: Geometry, kind: str, target: CpuTarget) -> Method | None:
    """Returns the kernel that fills its vectors best, among those that fit the stack."""
    lanes, outputs = target.lanes(kind), geometry.outputs
    filled = {_DENSE: outputs / (lanes * math.ceil(outputs / lanes))}
    if share := planar.efficiency(geometry, lanes):
        filled[_PLANAR] = share
    if geometry.groups > 1 and outputs < lanes:
        groups = depthwise.groups_in_vector(geometry, lanes)
        if groups * geometry.inputs <= 4 * lanes:  # else picking the inputs outweighs the products
            filled[_DEPTHWISE] = groups * outputs / lanes
    best_first = sorted(filled, key=lambda method: -filled[method])
    return next((x for x in best_first if fitting(x.options(geometry, kind, target))), None)


def _beats_packed_gemm(geometry: Geometry, kind: str, target: CpuTarget) -> bool:
    """Tells whether a convolution is bound by its image, which a GEMM would need stored padded."""
    itemsize = target.vector_bytes // target.lanes(kind)
    filters = geometry.taps * geometry.inputs * geometry.outputs * itemsize
    channels = geometry.groups * (geometry.inputs + geometry.outputs)
    images = math.prod(geometry.typical_positions) * channels * itemsize
    overlaps = any(axis.taps > axis.stride for axis in geometry.axes)
    return overlaps and filters <= target.l2_bytes // 2 <= images


def without_zero_padding(call: ir.Call) -> tuple[Value, list[int]]:
    """Returns a channels-last convolution's image without a pad of zeros, and all its padding."""
    image, before = call.args[0], Window.of(call).before
    moved = producer(image, "permute_dims")
    order = range(rank(image)) if moved is None else permutation(moved)
    pad = producer(image if moved is None else moved.args[0], "nn.pad")
    if pad is None or pad.attrs.pad_mode != "constant" or pad.attrs.pad_value != 0:
        return image, list(before)
    widths = [dims(pad.attrs.pad_width)[2 * axis + side] for axis in order for side in (0, 1)]
    if any((*widths[:2], *widths[-2:])) or min(widths) < 0 or is_empty(shape(pad.args[0])):
        return image, list(before)
    unpadded = emit(R.permute_dims(pad.args[0], list(order)))
    return unpadded, [a + b for a, b in zip(before, widths[2:-2:2], strict=True)]


def is_laid_out(call: ir.Call) -> bool:
    """Tells whether a convolution is channels-last, with its filters as HWIO."""
    window = Window.of(call)
    if not window.channels_last or call.attrs.kernel_layout != f"{window.names}IO":
        return False
    return family_of(call, context().target) is not None


def convolve(
    method: Method, image: Value, filters: Value, result: Shape, steps: Sequence[Shape], groups: int
) -> Value:
    target, geometry = context().target, Geometry(shape(image), result, steps, groups)
    assert isinstance(target, CpuTarget)
    operands = image, method.pack(emit(filters), geometry, target), ops.shape_operand(result)
    return method.operator(*operands, groups=groups, **dict(zip(STEPS, steps, strict=True)))


@rule(*CONVOLUTIONS)
def direct_convolution(call: ir.Call) -> Value | None:
    if not is_laid_out(call) or (target := direct_target(call)) is None:
        return None
    window, groups, (image, before) = (
        Window.of(call),
        int(call.attrs.groups),
        without_zero_padding(call),
    )
    steps = [window.size, window.strides, window.dilation, tuple(before), (1,) * len(before)]
    geometry = Geometry(shape(image), shape(call), steps, groups)
    method = best_method(geometry, dtype(call), target)
    if method is None or (groups == 1 and geometry.taps == 1):
        return None
    if method is _DENSE and not _beats_packed_gemm(geometry, dtype(call), target):
        return None
    filters = R.reshape(call.args[1], (geometry.taps, *shape(call.args[1])[-2:]))
    return convolve(method, image, filters, shape(call), steps, groups)
