"""Runs a 1x1 convolution before the nearest upsampling that feeds it, on fewer pixels."""

from functools import reduce

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, emit, producer, rank, shape
from tessera_tvm.ir.graph import with_args
from tessera_tvm.ir.types import (
    WIDE_FLOATS,
    Dim,
    Value,
    is_one,
    is_static,
    matching_axes,
    numel,
    same_shape,
)
from tessera_tvm.ir.windows import CONVOLUTIONS, Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule


def _before_repeating(x: Value) -> tuple[Value, list[Dim]] | None:
    """Returns the image whose pixels `x` repeats, and how many times it does so on each axis."""
    merged = producer(x, "reshape")
    copies = None if merged is None else producer(merged.args[0], "broadcast_to")
    if copies is None or rank(copies.args[0]) != rank(copies):
        return None
    spread, sizes, repeats = shape(copies.args[0]), [], []
    for ours, theirs in matching_axes(shape(x), shape(copies)):
        own, repeated = spread[theirs], shape(copies)[theirs]
        if ours.stop - ours.start != 1 or not own or not all(map(is_one, own[1:])):
            return None
        sizes.append(own[0])
        repeats.append(
            numel(repeated[1:]) if same_shape(own[:1], repeated[:1]) else numel(repeated)
        )
    if not all(map(is_one, repeats[:2])):
        return None
    return shapes.reshape(copies.args[0], sizes), repeats


@rule(*CONVOLUTIONS)
def convolve_before_upsampling(call: ir.Call) -> Value | None:
    """Convolves the upsampled channels of an image apart, and upsamples their result instead."""
    window, (image, filters) = Window.of(call), call.args
    layouts = window.layout, call.attrs.kernel_layout, call.attrs.out_layout
    if layouts != tuple(prefix + window.names for prefix in ("NC", "OI", "NC")):
        return None
    if {*window.size, *window.strides, call.attrs.groups} != {1} or any(
        window.before + window.after
    ):
        return None
    if (
        dtype(image) not in WIDE_FLOATS
        or evaluate.literal(filters) is None
        or context().target.strict
    ):
        return None
    joined = producer(image, "concat")
    parts = [image]
    if joined is not None and (joined.attrs.axis or 0) % rank(image) == 1:
        parts = list(joined.args[0].fields) if rewriter().used_once(image) else parts
    lengths, sources = [shape(part)[1] for part in parts], list(map(_before_repeating, parts))
    if not any(sources) or not is_static(lengths):
        return None
    terms, kept = [], []
    for part, source, weights in zip(
        parts, sources, shapes.split(filters, 1, lengths), strict=True
    ):
        if source is None:
            kept.append((part, weights))
        else:
            small = emit(with_args(call, source[0], weights))
            terms.append(shapes.reshape(shapes.repeat_elements(small, source[1]), shape(call)))
    if kept:
        terms.insert(0, with_args(call, *(shapes.concat(x, 1) for x in zip(*kept, strict=True))))
    return reduce(R.add, terms)
