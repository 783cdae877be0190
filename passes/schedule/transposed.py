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
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.transposed import CONV_TRANSPOSE, steps_of


def _transposed_steps(call: ir.Call) -> list[Shape] | None:
    """Returns a transposed convolution's `STEPS`. An axis without a stride is an ordinary one."""
    window, (strides, dilation, crops, _) = shape(call.args[1])[2:], steps_of(call)
    axes = list(zip(window, strides, dilation, crops, strict=True))
    if any(stride > 1 and spacing > 1 for _, stride, spacing, _ in axes):
        return None
    before = tuple(crop if s > 1 else (k - 1) * d - crop for k, s, d, crop in axes)
    return [window, (1,) * len(axes), dilation, before, strides]


@rule(CONV_TRANSPOSE.name)
def direct_transposed_convolution(call: ir.Call) -> Value | None:
    """Multiplies each phase of the result by its own taps, so that no zeros are inserted."""
    target, steps = direct_target(call), _transposed_steps(call)
    if context().opt_level < 2 or target is None or steps is None:
        return None
    spatial, groups = range(2, rank(call)), int(call.attrs["groups"])
    image = emit(R.permute_dims(call.args[0], (0, *spatial, 1)))
    result = tuple(shape(call)[axis] for axis in (0, *spatial, 1))
    geometry = Geometry(shape(image), result, steps, groups)
    if (method := best_method(geometry, dtype(call), target)) is None:
        return None
    by_axis = [[x.transposed_taps(n) for n in range(x.phases)] for x in geometry.axes[1:]]
    taps = [tap for phase in itertools.product(*by_axis) for tap in itertools.product(*phase)]
    order = constant(np.ravel_multi_index(np.transpose(taps), steps[0]).astype(np.int64))
    filters = R.permute_dims(call.args[1], (*spatial, 1, 0))
    filters = R.reshape(filters, (geometry.taps, geometry.inputs, result[-1]))
    y = convolve(method, image, R.take(filters, order, 0, mode="clip"), result, steps, groups)
    return R.permute_dims(y, (0, rank(call) - 1, *range(1, rank(call) - 1)))
