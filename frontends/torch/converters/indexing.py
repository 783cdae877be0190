"""Gathers and scatters. PyTorch indexes a 0-d tensor as if it had one axis."""

from collections.abc import Sequence

from tessera_tvm.frontends.ops import indexing, reduction, scatter, shapes, sorting
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import along
from tessera_tvm.frontends.ops.shapes import at_least_1d
from tessera_tvm.frontends.torch.converters.views import storage_positions
from tessera_tvm.frontends.torch.operators import aten, prims
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import dtype, rank, shape
from tessera_tvm.ir.types import Dim, Value, is_empty, is_one, numel, same_shape

_REDUCTIONS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}


def _is_mask(index: Value | None) -> bool:
    return index is not None and dtype(index) in ("bool", "uint8")


@converts(aten.embedding)
def embedding(weight: Value, indices: Value, *_for_gradients: object) -> Value:
    return indexing.take(weight, indices, 0, wrap=False)


@converts(aten.index_select.default)
def index_select(x: Value, dim: int, index: Value, *, call: Call) -> Value:
    return shapes.reshape(indexing.take(at_least_1d(x), index, dim, wrap=False), call.shape)


@converts(aten.gather.default)
def gather(x: Value, dim: int, index: Value, *, sparse_grad: bool, call: Call) -> Value:
    picked = indexing.gather_elements(at_least_1d(x), at_least_1d(index), dim, wrap=False)
    return shapes.reshape(picked, call.shape)


@converts(aten.take)
def take(x: Value, index: Value) -> Value:
    return indexing.take(shapes.flatten(x), index, 0)


def _require_broadcast(x: Value, sizes: Sequence[Dim], call: Call) -> None:
    for own, size in zip(shape(x)[::-1], sizes[::-1], strict=False):
        if not is_one(own):
            call.sizes.require_equal(own, size)


def _broadcastable(indices: Sequence[Value | None], call: Call) -> list[Value | None]:
    """Replaces masks by integer indices, and checks that data-dependent sizes broadcast."""
    plain = [i for x in indices for i in (sorting.nonzero(x) if _is_mask(x) else [x])]
    tensors = [index for index in plain if index is not None]
    common = shapes.broadcast_shapes(*map(shape, tensors))
    for index in tensors:
        _require_broadcast(index, common, call)
    return plain


@converts(aten.index.Tensor, aten._unsafe_index)
def index(x: Value, indices: Sequence[Value | None], *, call: Call) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and _is_mask(mask := given[0][1]):  # its axes act as one, with no checks
        first, sizes = given[0][0], shape(x)
        covered = sizes[first : first + rank(mask)]
        for own, size in zip(shape(mask), covered, strict=True):
            call.sizes.require_equal(own, size)
        merged = shapes.reshape(x, (*sizes[:first], numel(covered), *sizes[first + rank(mask) :]))
        return indexing.lookup(merged, sorting.true_positions(mask), first)
    return indexing.index(x, _broadcastable(indices, call))


@converts(aten.masked_select)
def masked_select(x: Value, mask: Value) -> Value:
    x, mask = shapes.broadcast(x, mask)
    return indexing.lookup(shapes.flatten(x), sorting.true_positions(mask), 0)


@converts(aten.index_put, aten._unsafe_index_put)
def index_put(
    x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool, *, call: Call
) -> Value:
    values, mask = P.cast(values, call.dtype), indices[-1]
    if _is_mask(mask) and all(i is None for i in indices[:-1]) and is_one(numel(shape(values))):
        trailing = [1] * (rank(x) - rank(mask) - len(indices) + 1)
        mask = shapes.align(shapes.reshape(mask, (*shape(mask), *trailing)), shape(x))
        value = shapes.reshape(values, ())
        return P.where(P.cast(mask, "bool"), P.add(x, value) if accumulate else value, x)
    selection = indexing.Selection(shape(x), _broadcastable(indices, call))
    values = shapes.reshape(values, shape(values)[max(rank(values) - len(selection.shape), 0) :])
    _require_broadcast(values, selection.shape, call)
    return scatter.put(x, selection, values, "sum" if accumulate else None)


@converts(aten.masked_scatter)
def masked_scatter(x: Value, mask: Value, source: Value, *, call: Call) -> Value:
    """Moves whole rows if the mask is broadcast along last axes that `source` has too."""
    mask = indexing.unbroadcast(shapes.broadcast_to(mask, call.shape))
    if is_empty(call.shape):
        return shapes.broadcast_to(x, call.shape)
    split = len(call.shape)
    while split and is_one(shape(mask)[split - 1]):
        wider = call.shape[split - 1 :]
        if not same_shape(shape(source)[-len(wider) :], wider):
            break
        split -= 1
    row = call.shape[split:]
    marks = shapes.broadcast_to(shapes.reshape(mask, shape(mask)[:split]), call.shape[:split])
    counts = reduction.scan("sum", P.cast(shapes.flatten(marks), "int64"), 0)
    positions = shapes.reshape(P.maximum(P.sub(counts, 1), 0), shape(marks))
    rows = shapes.reshape(source, (numel(shape(source)[: rank(source) - len(row)]), *row))
    if not isinstance(count := shape(rows)[0], int) or not count:  # there may be no row to read
        rows = shapes.concat([rows, shapes.full((1, *row), 0, call.dtype)], 0)
        positions = P.where(marks, P.add(positions, P.cast(P.ge(positions, count), "int64")), 0)
    return P.where(mask, indexing.take(rows, positions, 0, wrap=False), x)


def _reduction(name: str | None) -> str | None:
    return _REDUCTIONS.get(name, name) if name else None


@converts(aten.scatter_reduce.two)
@converts(aten.scatter.src, aten.scatter.value, aten.scatter.reduce, aten.scatter.value_reduce)
def scatter_elements(
    x: Value,
    dim: int,
    index: Value,
    source: P.Operand,
    *,
    reduce: str | None = None,
    include_self: bool = True,
    call: Call,
) -> Value:
    if is_empty(shape(index)):
        return x
    index, source = at_least_1d(index), P.cast(source, call.dtype)
    for axis, size in enumerate(shape(index) if rank(source) else ()):
        source = shapes.narrow(source, axis, 0, size)
    x, updates = at_least_1d(x), shapes.broadcast_to(source, shape(index))
    destinations = scatter.Destinations.of_elements(shape(x), index, dim, wrap=False)
    y = destinations.write(x, updates, _reduction(reduce), include_self)
    return shapes.reshape(y, call.shape)


@converts(aten.scatter_add.default)
def scatter_add(x: Value, dim: int, index: Value, source: Value, *, call: Call) -> Value:
    return scatter_elements(x, dim, index, source, reduce="sum", call=call)


@converts(aten.index_copy.default, aten.index_reduce)
def index_copy(
    x: Value,
    dim: int,
    index: Value,
    source: Value,
    reduce: str | None = None,
    *,
    include_self: bool = True,
) -> Value:
    target = at_least_1d(x)
    axis = dim % rank(target)
    positions = indexing.checked(index, shape(target)[axis], wrap=False)
    destinations = scatter.Destinations.along(shape(target), positions, axis)
    y = destinations.write(target, source, _reduction(reduce), include_self)
    return shapes.reshape(y, shape(x))


@converts(aten.index_add.default)
def index_add(x: Value, dim: int, index: Value, source: Value, *, alpha: P.Operand) -> Value:
    return index_copy(x, dim, index, P.mul(source, alpha), "sum")


@converts(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(x: Value, dim: int, index: Value, value: P.Operand) -> Value:
    sizes = shape(at_least_1d(x))
    positions = indexing.checked(index, sizes[dim])
    marks = shapes.full(shape(positions), True, "bool")
    chosen = scatter.scatter(shapes.full([sizes[dim]], False, "bool"), positions, marks, 0, None)
    chosen = along(chosen, dim % len(sizes), len(sizes))
    return shapes.reshape(P.where(chosen, P.cast(value, dtype(x)), at_least_1d(x)), shape(x))


@converts(aten.put)
def put(x: Value, index: Value, source: Value, accumulate: bool) -> Value:
    positions, kind = indexing.checked(index, numel(shape(x))), "sum" if accumulate else None
    return shapes.reshape(scatter.scatter(shapes.flatten(x), positions, source, 0, kind), shape(x))


@converts(aten.as_strided_scatter, prims.as_strided_scatter)
def as_strided_scatter(
    x: Value,
    source: Value,
    sizes: Sequence[Dim],
    strides: Sequence[Dim],
    offset: Dim | None,
    *,
    call: Call,
) -> Value:
    return put(x, storage_positions(call.examples[0], sizes, strides, offset, call), source, False)
