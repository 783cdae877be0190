"""Gathers, and the run-time bounds checks on their indices."""

from collections.abc import Sequence
from functools import reduce

from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import index_ranges, shapes
from tessera_tvm.frontends.ops.positions import wrap_negative
from tessera_tvm.frontends.ops.promotion import add, cast, ge, lt, mul
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import (
    dtype,
    emit,
    producer,
    rank,
    read_sizes,
    shape,
    shape_at_rank,
    size_tensor,
)
from tessera_tvm.ir.graph import with_args
from tessera_tvm.ir.types import (
    Dim,
    Value,
    is_empty,
    is_one,
    matching_axes,
    numel,
    same_dim,
    same_shape,
)

# The elementwise operators that exporters put between an index and its `expand`.
_ARITHMETIC = ("astype", "add", "subtract", "multiply", "floor_mod", "minimum", "maximum")


def checked(index: Value, size: Dim, *, wrap: bool = True, uses: Dim = 1) -> Value:
    """Checks indices against an axis of `size`, and returns them as non-negative int64.

    Negative indices count from the end if `wrap` is set, and are an error otherwise.
    `uses` is how often each index is used, so any index passes if that is 0.
    """
    index = emit(index)
    if is_empty(shape(index)):
        return cast(index, "int64")
    bound = index_ranges.upper_bound(index)
    if bound is not None and same_dim(shapes.max_dim(bound, size), size):
        return cast(index, "int64")
    if (view := producer(index, "reshape")) is not None:  # a check of its source needs no division
        return shapes.reshape(checked(view.args[0], size, wrap=wrap, uses=uses), shape(index))
    wide = cast(index, "int64")
    ok = lt(wide, size)
    if bound is None:
        ok = R.logical_and(ge(wide, -size if wrap else 0), ok)
    if not (isinstance(uses, int) and uses):
        ok = R.logical_or(ok, lt(cast(uses, "int64"), 1))
    message = f"index {{value}} is out of range for an axis of size {shapes.spelled(size)}"
    hint = "check the indices that are passed to the model, such as token ids and positions"
    index = ops.check(index, ok, code="E_ILLEGAL_ADDRESS", message=message, hint=hint)
    index = cast(index, "int64")
    return wrap_negative(index, size) if wrap and bound is None else index


def unbroadcast(index: Value, depth: int = 5) -> Value:
    """Returns a tensor of the same rank that broadcasts to `index`, and is as small as is evident.

    It looks through at most `depth` operators for a broadcast.
    """
    index = emit(index)
    if not depth or is_empty(shape(index)):
        return index
    if (call := producer(index, "broadcast_to")) is not None:
        source = unbroadcast(call.args[0], depth - 1)
        return shapes.reshape(source, shape_at_rank(source, rank(index)))
    if (call := producer(index, *_ARITHMETIC)) is not None:
        operands = [unbroadcast(x, depth - 1) for x in call.args]
        unchanged = all(x.same_as(old) for x, old in zip(operands, call.args, strict=True))
        return index if unchanged else emit(with_args(call, *operands))
    if (call := producer(index, "reshape")) is None:
        return index
    source, whole = unbroadcast(call.args[0], depth - 1), shape(call.args[0])
    sizes: list[Dim] = []
    for theirs, ours in matching_axes(whole, shape(index)):
        if same_shape(shape(source)[theirs], whole[theirs]):
            sizes += shape(index)[ours]
        elif is_one(numel(shape(source)[theirs])):
            sizes += [1] * len(shape(index)[ours])
        else:
            return index
    return shapes.reshape(source, sizes)


def checked_once(index: Value, size: Dim, *, wrap: bool) -> Value:
    """Checks and returns `unbroadcast(index)`, which may have elements when `index` has none."""
    index, fewer = emit(index), unbroadcast(index)
    repeats = (n for n, kept in zip(shape(index), shape(fewer), strict=True) if is_one(kept))
    return checked(fewer, size, wrap=wrap, uses=numel(repeats))


def require(ok: Value, message: str, *, code: str, hint: str) -> None:
    """Emits a run-time check that fails the call unless the one-element tensor `ok` is true."""
    ok = shapes.reshape(ok, (1,))
    passed = ops.check(size_tensor([0]), ok, code=code, message=message, hint=hint)
    # Reading a size keeps the check alive although no result depends on it.
    read_sizes(emit(passed), [tirx.Var("checked", "int64")])


def lookup(x: Value, index: Value, axis: int) -> Value:
    """Gathers like `take` but without a check, for int64 indices that are known to be in range."""
    x, index = emit(x), emit(index)
    axis %= rank(x)
    sizes = shapes.replaced(shape(x), axis, *shape(index))
    if is_empty(sizes) or is_empty(shape(x)):
        return shapes.full(sizes, 0, dtype(x))
    return emit(R.take(x, index, axis, mode="clip"))


def take(x: Value, index: Value, axis: int, *, wrap: bool = True) -> Value:
    """Gathers along `axis` with checked indices. The axes of `index` take the place of `axis`."""
    x = emit(x)
    return lookup(x, checked(index, shape(x)[axis], wrap=wrap), axis)


def offsets(indices: Sequence[Value], sizes: Sequence[Dim]) -> Value:
    """Returns row-major offsets into a shape, from one in-range index tensor for each axis."""
    common = shapes.broadcast_shapes(*map(shape, indices))
    aligned = [shapes.align(index, common) for index in indices]
    steps = zip(aligned[1:], sizes[1:], strict=True)
    return reduce(lambda total, step: add(mul(total, step[1]), step[0]), steps, aligned[0])


def element_offsets(sizes: Sequence[Dim], index: Value, axis: int) -> Value:
    """Returns the row-major offsets of the elements that an in-range `index` picks along `axis`."""
    grid = [shapes.iota(size, len(sizes) - 1 - i) for i, size in enumerate(shape(index))]
    return offsets(shapes.replaced(grid, axis % len(sizes), index), sizes)


def lookup_elements(x: Value, index: Value, axis: int) -> Value:
    """Gathers like `gather_elements`, for int64 indices that are known to be in range."""
    x = emit(x)
    return lookup(shapes.flatten(x), element_offsets(shape(x), emit(index), axis), 0)


def gather_elements(x: Value, index: Value, axis: int, *, wrap: bool = True) -> Value:
    """Computes `y[i, j] = x[index[i, j], j]` for axis 0. `index` may be smaller on other axes."""
    x, index = emit(x), emit(index)
    axis, sizes = axis % rank(x), shape(index)
    index = checked_once(index, shape(x)[axis], wrap=wrap)
    split = rank(x)  # whole rows of the axes from here on are gathered
    while split > axis + 1 and is_one(shape(index)[split - 1]):
        split -= 1
        x = shapes.narrow(x, split, 0, sizes[split])
    index = shapes.broadcast_to(shapes.reshape(index, shape(index)[:split]), sizes[:split])
    rows = shapes.reshape(x, (numel(shape(x)[:split]), *sizes[split:]))
    return lookup(rows, element_offsets(shape(x)[:split], index, axis), 0)


class Selection:
    """NumPy's advanced indexing, reduced to a gather or a scatter along one merged axis.

    `indices` has one entry for each leading axis: an integer tensor, or None for the whole axis.
    """

    def __init__(self, sizes: Sequence[Dim], indices: Sequence[Value | None]) -> None:
        picked = {axis: index for axis, index in enumerate(indices) if index is not None}
        axes = list(picked)
        rest = [axis for axis in range(len(sizes)) if axis not in picked]
        # As in NumPy, indexed axes that are not adjacent move to the front.
        self.axis = axes[0] if axes[-1] - axes[0] == len(axes) - 1 else 0
        self.order = [*rest[: self.axis], *axes, *rest[self.axis :]]
        lengths, kept = [sizes[axis] for axis in axes], [sizes[axis] for axis in rest]
        self.merged = (*kept[: self.axis], numel(lengths), *kept[self.axis :])
        self.positions = offsets([checked(picked[axis], sizes[axis]) for axis in axes], lengths)
        self.shape = shapes.replaced(self.merged, self.axis, *shape(self.positions))
        self._permuted = [sizes[axis] for axis in self.order]

    def merge(self, x: Value) -> Value:
        return shapes.reshape(shapes.permute(x, self.order), self.merged)

    def unmerge(self, x: Value) -> Value:
        inverse = [self.order.index(axis) for axis in range(len(self.order))]
        return shapes.permute(shapes.reshape(x, self._permuted), inverse)


def index(x: Value, indices: Sequence[Value | None]) -> Value:
    """Computes `x[indices]` as NumPy does, where None stands for `:`."""
    x = emit(x)
    selection = Selection(shape(x), indices)
    return lookup(selection.merge(x), selection.positions, selection.axis)
