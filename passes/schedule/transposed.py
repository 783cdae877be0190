"""Hands transposed convolutions to the direct kernels of a CPU."""

import itertools

import numpy as np
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import constant, dtype, emit, rank, shape
from tessera_tvm.ir.types import Shape, Value
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.passes.schedule.direct import best_method, convolve, direct_target
from tessera_tvm.passes.schedule.winograd import in_one_kernel
from tessera_tvm.schedules.families.direct.geometry import Axis, Geometry
from tessera_tvm.schedules.families.transposed import CONV_TRANSPOSE, steps_of


def _transposed_steps(call: ir.Call) -> list[Shape] | None:
    """Returns a transposed convolution's `STEPS`. An axis without a stride is an ordinary one."""
    window, (strides, dilation, crops, _) = shape(call.args[1])[2:], steps_of(call)
    axes = list(zip(window, strides, dilation, crops, strict=True))
    if any(stride > 1 and spacing > 1 for _, stride, spacing, _ in axes):
        return None
    before = tuple(crop if s > 1 else (k - 1) * d - crop for k, s, d, crop in axes)
    return [window, (1,) * len(axes), dilation, before, strides]


def _by_phase(filters: Value, geometry: Geometry) -> Value:
    """Lays (taps, input, output) filters out as (phase, *window, input, output).

    All the phases get the same window, in which each has zeros for the inputs that it skips.
    """
    axes, places = geometry.axes[1:], []
    spans = [axis.span for axis in axes]
    for phase in itertools.product(*(range(axis.phases) for axis in axes)):
        place = np.full(spans, geometry.taps)
        taps = np.ix_(*map(Axis.transposed_taps, axes, phase))
        starts = [axis.window(n)[0] - axis.bounds[0] for axis, n in zip(axes, phase, strict=True)]
        own = np.ravel_multi_index(taps, [axis.taps for axis in axes])
        place[tuple(map(slice, starts, np.add(starts, own.shape)))] = own
        places.append(place)
    with_zeros = R.nn.pad(filters, [0, 1, 0, 0, 0, 0])
    return emit(R.take(with_zeros, constant(np.array(places, np.int64)), 0, mode="clip"))


def _sorted_by_phase(filters: Value, geometry: Geometry) -> Value:
    axes = geometry.axes[1:]
    by_axis = [[axis.transposed_taps(n) for n in range(axis.phases)] for axis in axes]
    taps = [tap for phase in itertools.product(*by_axis) for tap in itertools.product(*phase)]
    order = np.ravel_multi_index(tuple(np.transpose(taps)), [axis.taps for axis in axes])
    return R.take(filters, constant(order.astype(np.int64)), 0, mode="clip")


def _may_use_winograd(geometry: Geometry) -> bool:
    """Tells whether the phases together have a window of 3, as a kernel of twice the stride has."""
    last = geometry.axes[-1]
    dense = all(axis.taps >= axis.phases for axis in geometry.axes)
    return (
        geometry.groups == 1 and last.span == 3 and dense and "winograd" not in context().disabled
    )


def _suits_subpixel_gemm(geometry: Geometry, lanes: int) -> bool:
    """Tells whether only the phases, as channels of the reference's GEMM, would fill vectors."""
    whole = all(axis.taps % axis.phases == 0 and axis.dilation == 1 for axis in geometry.axes)
    return whole and geometry.groups == 1 and geometry.outputs < lanes <= geometry.phases // 4


@rule(CONV_TRANSPOSE.name)
def direct_transposed_convolution(call: ir.Call) -> Value | None:
    """Multiplies each phase of the result by its own taps, so that no zeros are inserted."""
    target, steps = direct_target(call), _transposed_steps(call)
    is_wanted = context().opt_level >= 2 and "direct_convolutions" not in context().disabled
    if not is_wanted or target is None or steps is None:
        return None
    spatial, groups = range(2, rank(call)), int(call.attrs["groups"])
    image = emit(R.permute_dims(call.args[0], (0, *spatial, 1)))
    result = tuple(shape(call)[axis] for axis in (0, *spatial, 1))
    geometry = Geometry(shape(image), result, steps, groups)
    method = best_method(geometry, dtype(call), target)
    if method is None or _suits_subpixel_gemm(geometry, target.lanes(dtype(call))):
        return None
    filters = R.permute_dims(call.args[1], (*spatial, 1, 0))
    filters, y = emit(R.reshape(filters, (geometry.taps, geometry.inputs, result[-1]))), None
    if _may_use_winograd(geometry):
        y = in_one_kernel(image, _by_phase(filters, geometry), result, steps, geometry.taps)
    if y is None:
        y = convolve(method, image, _sorted_by_phase(filters, geometry), result, steps, groups)
    return R.permute_dims(y, (0, rank(call) - 1, *range(1, rank(call) - 1)))
