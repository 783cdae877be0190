"""Operators that reshape, reorder, repeat, join or split a tensor's elements."""

import itertools

from tessera_tvm.frontends.onnx import run_time_axes, sizes
from tessera_tvm.frontends.onnx.registry import Node, choice, converts
from tessera_tvm.frontends.onnx.shape_arithmetic import exact_quotient, simplified
from tessera_tvm.frontends.onnx.values import OnnxValue
from tessera_tvm.frontends.ops import indexing, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import producer, rank, shape, size_tensor
from tessera_tvm.ir.graph import permutation
from tessera_tvm.ir.types import Dim, Shape, Value, is_empty, is_one, is_static, numel


@converts("Identity", narrow_types="handled")
def identity(x: OnnxValue) -> OnnxValue:
    return x


@converts("Reshape", narrow_types="moved")
def reshape(x: Value, target: Value, *, allowzero: int = 0) -> Value:
    own, wanted = shape(x), sizes.known(target)
    if wanted is None:
        wanted = _resolve_target_at_run_time(own, target, bool(allowzero))
    else:
        wanted = _resolve_target(own, wanted, bool(allowzero))
    sizes.require_equal(numel(own), numel(wanted), "the element counts before and after a reshape")
    return shapes.reshape(x, wanted)


def _resolve_target(own: Shape, wanted: list[Dim], allow_zero: bool) -> list[Dim]:
    """Fills in a Reshape target's 0s, which copy a size, and its -1, which takes the rest."""
    positions = {n: [i for i, m in enumerate(wanted) if is_static([m]) and m == n] for n in (0, -1)}
    copied = [] if allow_zero else positions[0]
    if len(positions[-1]) > 1 or any(i >= len(own) for i in copied):
        raise sizes.mismatch(f"a tensor of shape {own} cannot be reshaped to {wanted}")
    result = [own[i] if i in copied else size for i, size in enumerate(wanted)]
    others = sizes.read([size for i, size in enumerate(result) if i not in positions[-1]])
    for i in positions[-1]:
        result[i] = exact_quotient(list(own), others)
        if result[i] is None:
            result[i] = simplified(numel(own) // sizes.at_least(1, numel(others)))
    return result


def _resolve_target_at_run_time(own: Shape, target: Value, allow_zero: bool) -> list[Dim]:
    count = sizes.count(target)
    if not allow_zero:
        target = P.where(P.eq(target, 0), size_tensor([*own, *[-2] * count][:count]), target)
    free = P.eq(target, -1)
    sizes.require(P.le(reduction.reduce("sum", P.cast(free, "int64"), None), 1), "two sizes are -1")
    others = reduction.reduce("prod", P.where(free, 1, target), None)
    return sizes.read(P.where(free, P.floor_div(numel(own), P.maximum(others, 1)), target))


@converts("Flatten", narrow_types="moved")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == rank(x) else sizes.axis_index(axis, rank(x))
    return shapes.reshape(x, (numel(shape(x)[:axis]), numel(shape(x)[axis:])))


@converts("Squeeze", narrow_types="moved")
def squeeze(x: Value, given: Value | None = None, *, axes: list[int] | None = None) -> Value:
    own, message = shape(x), "the size of a squeezed axis and 1"
    named = axes or [] if given is None else sizes.static(given)
    if named is None:
        mask = run_time_axes.axis_mask(given, rank(x))
        ones = P.eq(P.where(P.gt(mask, 0), size_tensor(own), 1), 1)
        sizes.require(ones, "a squeezed axis does not have size 1")
        return shapes.reshape(x, run_time_axes.without_axes(own, mask, sizes.count(given)))
    if not named:
        for size in (size for size in own if not isinstance(size, int)):
            problem = f"Squeeze without axes was compiled to keep the size {size}, which is now 1"
            sizes.require(P.ne(P.cast(size, "int64"), 1), problem)
        return shapes.reshape(x, [size for size in own if not is_one(size)])
    removed = {sizes.axis_index(axis, rank(x)) for axis in named}
    for axis in removed:
        sizes.require_equal(own[axis], 1, message)
    return shapes.reshape(x, [size for axis, size in enumerate(own) if axis not in removed])


@converts("Unsqueeze", narrow_types="moved")
def unsqueeze(x: Value, given: Value | None = None, *, axes: list[int] | None = None) -> Value:
    named = axes or [] if given is None else sizes.static(given)
    if named is None:
        total = rank(x) + sizes.count(given)
        kept = P.sub(1, run_time_axes.axis_mask(given, total))
        sizes.require(P.eq(reduction.reduce("sum", kept, None), rank(x)), "an axis is named twice")
        positions = P.mul(reduction.scan("sum", kept, 0), kept)
        target = indexing.lookup(size_tensor([1, *shape(x)]), positions, 0)
        return shapes.reshape(x, sizes.read(target))
    result = list(shape(x))
    for axis in sorted(sizes.axis_indices(named, rank(x) + len(named))):
        result.insert(axis, 1)
    return shapes.reshape(x, result)


@converts("Transpose", narrow_types="moved")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    order = list(range(rank(x)))[::-1] if perm is None else sizes.axis_indices(perm, rank(x))
    if len(order) != rank(x):
        raise sizes.mismatch(f"{perm} is not an order of {rank(x)} axes")
    inner = producer(x, "permute_dims")
    if inner is not None and [permutation(inner)[axis] for axis in order] == sorted(order):
        return inner.args[0]  # as exporters do to NonZero, whose indices then need no check
    return shapes.permute(x, order)


@converts("Expand", narrow_types="moved")
def expand(x: Value, target: Value) -> Value:
    common = sizes.common_shape(shape(x), sizes.read(target))
    return shapes.broadcast_to(sizes.stretch(x, common), common)


@converts("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return shapes.tile(x, sizes.read(sizes.conform(repeats, [rank(x)], "the repeats"), "a repeat"))


@converts("Concat", narrow_types="moved")
def concat(first: Value, *rest: Value, axis: int) -> Value:
    axis = sizes.axis_index(axis, rank(first))
    # ONNX Runtime ignores the other sizes of a part that is empty along the axis.
    parts = [x for x in (first, *rest) if not is_empty(shape(x)[axis : axis + 1])] or [first]
    own = shape(parts[0])
    parts = [
        sizes.conform(x, shapes.replaced(own, axis, *shape(x)[axis : axis + 1]), "a joined tensor")
        for x in parts
    ]
    return shapes.concat(parts, axis)


@converts("Split", narrow_types="moved")
def split(
    x: Value,
    given: Value | None = None,
    *,
    axis: int = 0,
    split: list[int] | None = None,
    num_outputs: int | None = None,
    node: Node,
) -> tuple[Value, ...]:
    axis = sizes.axis_index(axis, rank(x))
    size, count = shape(x)[axis], len(node.outputs)
    lengths = sizes.read(split or [] if given is None else given, "the length of a part")
    if not lengths and num_outputs:
        most = simplified((size + num_outputs - 1) // num_outputs)
        ends = [sizes.at_most(size, most * i) for i in range(num_outputs)] + [size]
        lengths = [simplified(b - a) for a, b in itertools.pairwise(ends)]
    lengths = lengths or [simplified(size // count)] * count
    if len(lengths) != count:
        raise sizes.mismatch(f"Split has {count} outputs for {len(lengths)} parts")
    sizes.require_equal(sum(lengths), size, "the parts' total length and the size of the axis")
    return tuple(shapes.split(x, axis, lengths))


@converts("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, h, w = shape(x)
    b, channels = blocksize, sizes.quotient(c, blocksize**2, "the number of channels")
    if choice("mode", mode, "DCR", "CRD") == "DCR":
        x = shapes.permute(shapes.reshape(x, (n, b, b, channels, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        x = shapes.permute(shapes.reshape(x, (n, channels, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return shapes.reshape(x, (n, channels, h * b, w * b))


@converts("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    n, c, *image = shape(x)
    b, (h, w) = blocksize, (sizes.quotient(size, blocksize, "an image's size") for size in image)
    depth_last = choice("mode", mode, "DCR", "CRD") == "DCR"
    order = (0, 3, 5, 1, 2, 4) if depth_last else (0, 1, 3, 5, 2, 4)
    x = shapes.permute(shapes.reshape(x, (n, c, h, b, w, b)), order)
    return shapes.reshape(x, (n, c * b * b, h, w))
