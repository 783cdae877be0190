"""Operators that reshape, join, pad and index tensors."""

import builtins
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tessera_tvm.base import errors
from tessera_tvm.lang import axis_rules, dims, dtypes, primitives
from tessera_tvm.lang.dims import Shape, ShapeLike
from tessera_tvm.lang.errors import dtype_error, shape_error
from tessera_tvm.lang.operands import as_tensor, axis_of, dtype_of, operator, promote
from tessera_tvm.lang.operators import Definition, define, specialize
from tessera_tvm.lang.scope import call_site
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast

_RESHAPE = Definition(lambda x, shape: x.reshape(shape), "reshape", axes=axis_rules.reshaping)
_TRANSPOSE = Definition(lambda x, axes: x.permute(axes), "transpose", axes=axis_rules.transposition)
_BROADCAST = Definition(lambda x, shape: x.expand(shape), "broadcast_to", axes=axis_rules.linear)
_FLIP = Definition(lambda x, axes: x.flip(axes), "flip", axes=axis_rules.rowwise)


@operator
def reshape(x: TensorLike, shape: ShapeLike) -> Tensor:
    """Returns the same elements in another shape, of which one size may be -1."""
    return apply(_RESHAPE, as_tensor(x), shape=dims.as_shape(shape))


@operator
def transpose(x: TensorLike, axes: Sequence[int] | None = None) -> Tensor:
    """Permutes the axes, and by default reverses them."""
    x = as_tensor(x)
    order = range(x.ndim)[::-1] if axes is None else (axis_of(x, axis) for axis in axes)
    return apply(_TRANSPOSE, x, axes=tuple(order))


@operator
def broadcast_to(x: TensorLike, shape: ShapeLike) -> Tensor:
    return apply(_BROADCAST, as_tensor(x), shape=dims.as_shape(shape))


@define(axes=axis_rules.slicing)
def _slice(x: torch.Tensor, starts: Shape, sizes: Shape) -> torch.Tensor:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        length = x.shape[axis]
        x = x.narrow(axis, start, length - start % max(length, 1) if size == -1 else size)
    return x


@operator
def slice(x: TensorLike, starts: ShapeLike, sizes: ShapeLike) -> Tensor:
    """Returns a block, which must lie within the tensor. A size of -1 runs to the end."""
    x, starts, sizes = as_tensor(x), dims.as_shape(starts), dims.as_shape(sizes)
    if not len(starts) == len(sizes) == x.ndim:
        message = f"{x._node.spec} cannot be sliced from {starts} by {sizes}"
        raise shape_error(message, "give a start and a size for each axis")
    spans = zip(starts, sizes, x.shape, strict=True)  # -1 lets an axis taken whole stay sharded
    sizes = tuple(-1 if type(n) is int and (at, size) == (0, n) else size for at, size, n in spans)
    return apply(_slice, x, starts=starts, sizes=sizes)


@define(axes=axis_rules.rowwise)
def _concat(*parts: torch.Tensor, axis: int) -> torch.Tensor:
    if len({part.ndim for part in parts}) > 1:  # PyTorch would ignore an empty tensor's rank
        raise ValueError("their ranks differ")
    return torch.cat(parts, axis)


def _joinable(name: str, tensors: Iterable[TensorLike]) -> list[Tensor]:
    if not (parts := list(map(as_tensor, tensors))):
        raise shape_error(f"{name} has nothing to join", "give at least one tensor")
    return promote(name, parts)[0]


@operator
def concat(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    parts = _joinable("concat", tensors)
    return apply(_concat, *parts, axis=axis_of(parts[0], axis))


@operator
def stack(tensors: Sequence[TensorLike], axis: int = 0) -> Tensor:
    return apply(primitives.stack, *_joinable("stack", tensors), axis=axis)


@define(axes=axis_rules.padding)
def _pad(x: torch.Tensor, fill: torch.Tensor, widths: Shape) -> torch.Tensor:
    is_inside = F.pad(torch.ones_like(x, dtype=torch.bool), widths)
    return torch.where(is_inside, F.pad(x, widths), fill)


@operator
def pad(x: TensorLike, pads: Sequence[ShapeLike], value: TensorLike = 0) -> Tensor:
    """Surrounds a tensor with `value`. `pads` has a pair, (before, after), for each axis."""
    x, pairs = as_tensor(x), [dims.as_shape(pair) for pair in pads]
    widths = tuple(width for pair in reversed(pairs) for width in pair)
    if list(map(len, pairs)) != [2] * x.ndim or any(type(n) is int and n < 0 for n in widths):
        message = f"{x._node.spec} cannot be padded by {pads}"
        raise shape_error(message, "give (before, after) for each axis, with neither negative")
    tensors, dtype = promote("pad", (x, value))
    return cast(apply(_pad, *tensors, widths=widths), dtype)


def as_indices(name: str, given: object, size: dims.Size, allow_negative: bool = True) -> Tensor:
    """Converts indices to int64. Known values are checked here, and others by the compiled code."""
    indices = as_tensor(np.zeros(0, int) if isinstance(given, list) and not given else given)
    if dtypes.KINDS[dtype_of(indices)] != dtypes.INTEGER:
        hint = "use integers; to select by a mask, use op.where"
        raise dtype_error(f"{name} cannot take {indices.dtype} as indices", hint)
    known = indices._node.value()
    if isinstance(known, np.ndarray) and known.size and type(size) is int:
        lowest = -size if allow_negative else 0
        for index in (x for x in (known.min(), known.max()) if not lowest <= int(x) < size):
            raise errors.RuntimeError(
                f"{name}: index {index} is out of range for a size of {size}",
                code="E_ILLEGAL_ADDRESS",
                where=call_site().location(),
                hints="check the indices, and the axis",
            )
    return cast(indices, "int64")


@define(axes=axis_rules.gathering)
def _gather(x: torch.Tensor, indices: torch.Tensor, axis: int) -> torch.Tensor:
    key: list[builtins.slice | torch.Tensor] = [*[builtins.slice(None)] * axis, indices.flatten()]
    return x[tuple(key)].reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator
def gather(x: TensorLike, indices: TensorLike, axis: int = 0) -> Tensor:
    """Selects along an axis, as `numpy.take` does. A negative index counts from the end."""
    axis = axis_of(x := as_tensor(x), axis)
    return apply(_gather, x, as_indices("gather", indices, x.shape[axis]), axis=axis)


@define(axes=axis_rules.subscripting)
def _subscript(x: torch.Tensor, *indices: torch.Tensor, key: tuple[object, ...]) -> torch.Tensor:
    """Indexes `x`. In `key`, a tuple stands for a slice, and "tensor" for the next of `indices`."""
    rest = iter(indices)
    parts: list[Any] = [builtins.slice(*k) if type(k) is tuple else k for k in key]
    return x[tuple(next(rest) if k == "tensor" else k for k in parts)]


@operator
def subscript(x: Tensor, key: object) -> Tensor:
    """Implements `x[key]`, for numbers, slices, None, ... and tensors of integers."""
    parts = list(key) if type(key) is tuple else [key]
    spare = x.ndim - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or sum(part is ... for part in parts) > 1:
        raise shape_error(f"{x._node.spec} has too few axes for this index", "check its .shape")
    encoded: list[object] = []
    indices, flipped, axis = [], [], 0
    for part in parts:
        if part is None or part is ...:
            encoded.append(part)
            axis += spare * (part is ...)
            continue
        size = x.shape[axis]
        if isinstance(part, builtins.slice):
            ends = [n if n is None else dims.as_size(n) for n in (part.start, part.stop, part.step)]
            if type(ends[2]) is int and ends[2] < 0:  # PyTorch takes no negative step
                start, stop, step = part.indices(size)
                ends = [size - 1 - start, size - 1 - stop, -step]
                flipped.append(axis)
            encoded.append(tuple(ends))
        elif isinstance(part, int | np.integer | dims.Dim) and not isinstance(part, bool):
            encoded.append(dims.as_size(part))
        else:
            indices.append(as_indices("an index", part, size))
            encoded.append("tensor")
        axis += 1
    has_number = any(isinstance(part, int | dims.Dim) for part in encoded)
    if indices and (has_number or not all(index.ndim for index in indices)):
        # Beside a tensor of indices, NumPy treats a scalar as another one, and PyTorch does not.
        found = subscript(x, tuple(map(_scalar_as_vector, parts)))
        if any(index.ndim for index in indices):
            return found
        scalars = tuple(0 if part == "tensor" else part for part in encoded)
        return reshape(found, specialize(_subscript, (x._node.spec,), key=scalars).results[0].shape)
    x = apply(_FLIP, x, axes=tuple(flipped)) if flipped else x
    return apply(_subscript, x, *indices, key=tuple(encoded))


def _scalar_as_vector(part: object) -> object:
    if part is None or part is ... or type(part) is builtins.slice or as_tensor(part).ndim:
        return part
    return as_tensor(part).reshape(1)
