"""Collectives along any axis of a tensor. Shards of unequal length are padded for the transfer."""

from collections.abc import Sequence

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.padding import pad
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.collectives import Group, collective
from tessera_tvm.ir.types import Dim, Shape, Value, is_empty, numel, same_dim, simplify


def padded(x: Value, axis: int, length: Dim) -> Value:
    """Returns `x` with zeros appended along `axis`, up to `length`."""
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * rank(x)
    widths[axis] = 0, simplify(length - shape(x)[axis])
    if is_empty(shape(x)):
        return shapes.full(shapes.replaced(shape(x), axis, length), 0, dtype(x))
    return x if same_dim(shape(x)[axis], length) else emit(pad(x, widths))


def _split_into_shards(x: Value, axis: int, count: int, length: Dim) -> Value:
    """Cuts `axis` into `count` shards of `length`, which lie one after another in memory."""
    parts = shapes.reshape(x, shapes.replaced(shape(x), axis, count, length))
    return parts if same_dim(numel(shape(x)[:axis]), 1) else shapes.move_axis(parts, axis, 0)


def _join_shards(parts: Value, axis: int, each: Shape) -> Value:
    """Concatenates a stack of shards, each of shape `each`, along `axis`."""
    sizes = shapes.replaced(each, axis, simplify(shape(parts)[0] * each[axis]))
    is_in_order = same_dim(numel(each[:axis]), 1)
    return shapes.reshape(parts if is_in_order else shapes.move_axis(parts, 0, axis), sizes)


def all_reduce(x: Value, group: Group, op: str = "sum") -> Value:
    """Reduces `x` over the ranks of `group`. `op` is "sum", "prod", "max" or "min"."""
    return collective("all_reduce", x, shape(x), dtype(x), group, shape(x), op=op)


def all_gather(x: Value, group: Group, axis: int, lengths: Sequence[Dim] = ()) -> Value:
    """Concatenates every rank's `x` along `axis`.

    `lengths` gives each rank's size along the axis, if those differ. As with `torch.chunk`, they
    are equal up to one shorter shard, after which they are 0.
    """
    x = padded(x, axis, lengths[0]) if lengths else x
    parts = collective("all_gather", x, (len(group.ranks), *shape(x)), dtype(x), group, shape(x))
    whole = _join_shards(parts, axis, shape(x))
    return shapes.narrow(whole, axis, 0, simplify(sum(lengths))) if lengths else whole


def reduce_scatter(
    x: Value, group: Group, axis: int, lengths: Sequence[Dim], op: str = "sum"
) -> Value:
    """Reduces `x` over the ranks and returns this rank's shard. See `all_gather` for `lengths`."""
    count, longest = len(group.ranks), lengths[0]
    parts = _split_into_shards(padded(x, axis, simplify(count * longest)), axis, count, longest)
    sizes = shapes.replaced(shape(x), axis, longest)
    own = collective("reduce_scatter", parts, sizes, dtype(x), group, shape(x), op=op)
    return shapes.narrow(own, axis, 0, lengths[group.position])


def all_to_all(
    x: Value,
    group: Group,
    split: int,
    lengths: Sequence[Dim],
    join: int,
    arriving: Sequence[Dim],
    agreed: Shape,
) -> Value:
    """Sends each rank one part of `x`, and concatenates the parts that arrive.

    `x` is cut along the axis `split` into `lengths`. The received parts have the sizes `arriving`
    along the axis `join`. `agreed` is a shape that the desync check compares between ranks.
    """
    count, own = len(group.ranks), shapes.replaced(shape(x), split, lengths[group.position])
    sent = [shapes.replaced(shape(x), split, length) for length in lengths]
    received = [shapes.replaced(own, join, length) for length in arriving]
    counts = [numel(sizes) for sizes in (*sent, *received)]
    if all(same_dim(length, lengths[0]) for length in lengths):
        parts = _split_into_shards(x, split, count, lengths[0])
    elif split == 0:
        parts = x
    else:
        parts = shapes.concat(list(map(shapes.flatten, shapes.split(x, split, lengths))), 0)
    total = simplify(sum(counts[count:]))
    flat = collective("all_to_all", parts, (total,), dtype(x), group, agreed, counts)
    if all(same_dim(length, arriving[0]) for length in arriving):
        return _join_shards(shapes.reshape(flat, (count, *received[0])), join, received[0])
    if join == 0:
        return shapes.reshape(flat, shapes.replaced(own, 0, simplify(sum(arriving))))
    pieces = zip(shapes.split(flat, 0, counts[count:]), received, strict=True)
    return shapes.concat([shapes.reshape(*piece) for piece in pieces], join)


def broadcast(x: Value | None, group: Group, root: int, sizes: Shape, of: str) -> Value:
    """Returns the `x` of the rank at position `root` in the group. No other rank's `x` is read."""
    if group.position != root:
        return collective("broadcast", None, sizes, of, group, sizes, root=root)
    collective("broadcast", x, (0,), of, group, sizes, root=root)
    return x
