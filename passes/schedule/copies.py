"""Rearranges data movement and pools, once layouts are settled, so that they touch less memory."""

import itertools
import math

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.ir.builder import dtype, emit, producer, rank, shape
from tessera_tvm.ir.graph import dims, op_name, permutation, with_args
from tessera_tvm.ir.types import WIDE_FLOATS, Value, is_empty, matching_axes
from tessera_tvm.ir.windows import POOLS, Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.dispatch import family_of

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
    window, is_max = Window.of(call), "max" in op_name(call)
    axes = [n for n, size in enumerate(window.size) if size > 1]
    exact = is_max or (dtype(call) in WIDE_FLOATS and not context().target.strict)
    if len(axes) < 2 or not exact or family_of(call, context().target) is None:
        return None
    apart = sum((window.size[n] + _PASS_TAPS) * math.prod(window.strides[n + 1 :]) for n in axes)
    if apart >= math.prod(window.size) + _PASS_TAPS:
        return None
    x, pool, count = (
        call.args[0],
        getattr(R.nn, op_name(call).removeprefix("nn.")),
        len(window.size),
    )
    for axis in range(count):

        def only(values: tuple[int, ...], other: int, axis: int = axis) -> list[int]:
            return [value if n == axis else other for n, value in enumerate(values)]

        size, strides = only(window.size, 1), only(window.strides, 1)
        padding = only(window.before, 0) + only(window.after, 0)
        if any(padding) or any(n > 1 for n in itertools.chain(size, strides)):
            geometry = size, strides, padding, window.dilation
            x = emit(pool(x, *geometry, count_include_pad=True, layout=window.layout))
    return x
