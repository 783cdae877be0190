"""Rearranges data movement and pools, once layouts are settled, so that they touch less memory."""

import math

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import within
from tessera_tvm.frontends.ops.shapes import full, iota
from tessera_tvm.ir.builder import dtype, emit, producer, rank, shape
from tessera_tvm.ir.graph import dims, op_name, permutation, with_args
from tessera_tvm.ir.types import WIDE_FLOATS, Value, is_empty, matching_axes
from tessera_tvm.ir.windows import POOLS, Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families import resample

_PASS_TAPS = 4  # storing an intermediate tensor costs about as much as this many taps


@rule("nn.pad")
def pad_parts(call: ir.Call) -> Value | None:
    """Pads each part of a concatenation on its way in, which saves a copy of the whole."""
    joined = producer(call.args[0], "concat")
    if joined is None or not rewriter().used_once(call.args[0]):
        return None
    axis = (joined.attrs.axis or 0) % rank(call)
    if any(dims(call.attrs.pad_width)[2 * axis : 2 * axis + 2]):
        return None
    return R.concat([with_args(call, part) for part in joined.args[0].fields], axis)


@rule("permute_dims")
def permute_before_merging(call: ir.Call) -> Value | None:
    """Moves a transpose before a reshape that merges a view's axes, so no index is divided."""
    merged = producer(call.args[0], "reshape")
    if merged is None or producer(merged.args[0], "permute_dims", "broadcast_to") is None:
        return None
    source = merged.args[0]
    runs = matching_axes(shape(merged), shape(source))
    if is_empty(shape(source)) or [x.stop - x.start for x, _ in runs] != [1] * rank(merged):
        return None
    axes = [n for axis in permutation(call) for n in range(rank(source))[runs[axis][1]]]
    return R.reshape(R.permute_dims(source, axes), shape(call))


@rule(*POOLS)
def separate_pool(call: ir.Call) -> Value | None:
    """Pools one axis at a time where windows overlap enough for that to read fewer elements."""
    window, target, x = Window.of(call), context().target, call.args[0]
    if not isinstance(target, CpuTarget) or target.strict or dtype(call) not in WIDE_FLOATS:
        return None
    taps = [
        (size + _PASS_TAPS) * math.prod(window.strides[n + 1 :])
        for n, size in enumerate(window.size)
    ]
    if sum(taps) >= math.prod(window.size) + _PASS_TAPS or family_of(call, target) is None:
        return None
    is_max = "max" in op_name(call)
    for n, axis in enumerate(window.spatial_axes):
        starts = P.sub(P.mul(iota(shape(call)[axis], 1), window.strides[n]), window.before[n])
        pixels = P.add(starts, P.mul(iota(window.size[n]), window.dilation[n]))
        pixels = P.where(within(pixels, 0, shape(x)[axis]), pixels, -1)
        ones = [] if is_max else [full(shape(pixels), 1, dtype(x))]
        x = emit(resample.OPERATOR(x, pixels, *ones, axis=axis, skips=True))
    return x if is_max else P.div(x, math.prod(window.size))
