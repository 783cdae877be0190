"""Shapes and indexing."""

from __future__ import annotations

import builtins
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from tessera_tvm.base import errors
from tessera_tvm.lang import dims, dtypes, primitives
from tessera_tvm.lang.axis_rules import (
    block,
    divided,
    gathering,
    linear,
    padding,
    reshaping,
    rows,
    subscripting,
    transposition,
)
from tessera_tvm.lang.operands import alike, as_tensor, axis_of, dtype_of, operator
from tessera_tvm.lang.operators import defined, typed
from tessera_tvm.lang.scope import here, mistake
from tessera_tvm.lang.tensors import Tensor, apply, cast


@divided(reshaping)
@defined
def _reshape(x: Any, shape: Any) -> Any:
    return x.reshape(shape)


@operator
def reshape(x: Any, shape: Any) -> Tensor:
    """One size may be -1."""
    return apply(_reshape, as_tensor(x), shape=dims.as_shape(shape))


@divided(transposition)
@defined
def _transpose(x: Any, axes: Any) -> Any:
    return x.permute(axes)


@operator
def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """By default, the axes are reversed."""
    x = as_tensor(x)
    order = range(x.ndim)[::-1] if axes is None else (axis_of(x, axis) for axis in axes)
    return apply(_transpose, x, axes=tuple(order))


@divided(linear)
@defined
def _broadcast_to(x: Any, shape: Any) -> Any:
    return x.expand(shape)


@operator
def broadcast_to(x: Any, shape: Any) -> Tensor:
    return apply(_broadcast_to, as_tensor(x), shape=dims.as_shape(shape))


@divided(block)
@defined
def _slice(x: Any, starts: Any, sizes: Any) -> Any:
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        x = x.narrow(
            axis, start, x.shape[axis] - start % max(x.shape[axis], 1) if size == -1 else size
        )
    return x


@operator
def slice(x: Any, starts: Any, sizes: Any) -> Tensor:
    """A block, which must lie within the tensor. A size of -1 runs to the end."""
    x, starts, sizes = as_tensor(x), dims.as_shape(starts), dims.as_shape(sizes)
    if not len(starts) == len(sizes) == x.ndim:
        message = f"{x._node.spec} cannot be sliced from {starts} by {sizes}"
        raise mistake(message, "give a start and a size for each axis")
    spans = zip(starts, sizes, x.shape, strict=True)  # an axis that is taken whole may be sharded
    sizes = tuple(
        -1 if type(n) is int and (start, size) == (0, n) else size for start, size, n in spans
    )
    return apply(_slice, x, starts=starts, sizes=sizes)


@divided(rows)
@defined
def _concat(*parts: Any, axis: int) -> Any:
    if len({part.ndim for part in parts}) > 1:  # PyTorch would skip an empty one
        raise ValueError("their ranks differ")
    return torch.cat(parts, axis)


def _parts(name: str, tensors: Any) -> list[Tensor]:
    if not (parts := list(map(as_tensor, tensors))):
        raise mistake(f"{name} has nothing to join", "give at least one tensor")
    return alike(name, parts)[0]


@operator
def concat(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    parts = _parts("concat", tensors)
    return apply(_concat, *parts, axis=axis_of(parts[0], axis))


@operator
def stack(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    return apply(primitives.stack, *_parts("stack", tensors), axis=axis)


@divided(padding)
@defined
def _pad(x: Any, fill: Any, widths: Any) -> Any:
    is_inside = F.pad(torch.ones_like(x, dtype=torch.bool), widths)
    return torch.where(is_inside, F.pad(x, widths), fill)


@operator
def pad(x: Any, pads: Any, value: Any = 0) -> Tensor:
    """`pads` has a pair, (before, after), for each axis."""
    x, pairs = as_tensor(x), [dims.as_shape(pair) for pair in pads]
    widths = tuple(width for pair in reversed(pairs) for width in pair)
    if list(map(len, pairs)) != [2] * x.ndim or any(type(n) is int and n < 0 for n in widths):
        message = f"{x._node.spec} cannot be padded by {pads}"
        raise mistake(message, "give (before, after) for each axis, with neither negative")
    tensors, dtype = alike("pad", (x, value))
    return cast(apply(_pad, *tensors, widths=widths), dtype)


def as_indices(name: str, given: Any, size: Any, lowest: Any) -> Tensor:
    """If their values are known, they are checked now; compiled code checks the others."""
    indices = as_tensor(np.zeros(0, int) if isinstance(given, list) and not given else given)
    if dtypes.KINDS[dtype_of(indices)] != dtypes.INTEGER:
        hint = "use integers; to select by a mask, use op.where"
        raise dtypes.wrong_dtype(f"{name} cannot take {indices.dtype} as indices", hint)
    known = indices._node.value()
    if isinstance(known, np.ndarray) and known.size and type(size) is int:
        for index in (x for x in (known.min(), known.max()) if not lowest <= int(x) < size):
            raise errors.RuntimeError(
                f"{name}: index {index} is out of range for a size of {size}",
                code="E_ILLEGAL_ADDRESS",
                where=here().location(),
                hints="check the indices, and the axis",
            )
    return cast(indices, "int64")


@divided(gathering)
@defined
def _gather(x: Any, indices: Any, axis: int) -> Any:
    return x[(*[builtins.slice(None)] * axis, indices.flatten())].reshape(
        (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    )


@operator
def gather(x: Any, indices: Any, axis: int = 0) -> Tensor:
    """As `numpy.take`. A negative index counts from the end."""
    axis = axis_of(x := as_tensor(x), axis)
    size = x.shape[axis]
    return apply(_gather, x, as_indices("gather", indices, size, 0 - size), axis=axis)


@divided(subscripting)
@defined
def _subscript(x: Any, *indices: Any, key: Any) -> Any:
    rest = iter(indices)
    return x[
        tuple(
            next(rest) if k == "tensor" else builtins.slice(*k) if type(k) is tuple else k
            for k in key
        )
    ]


@divided(rows)
@defined
def _flip(x: Any, axes: Any) -> Any:
    return x.flip(axes)


@operator
def subscript(x: Tensor, key: Any) -> Tensor:
    """`x[key]`, with numbers, slices, None, ... and tensors of integers."""
    parts = list(key) if type(key) is tuple else [key]
    spare = x.ndim - sum(part is not None and part is not ... for part in parts)
    if spare < 0 or sum(part is ... for part in parts) > 1:
        raise mistake(f"{x._node.spec} has too few axes for this index", "check its .shape")
    plain: list[Any] = []
    indices, flipped, axis = [], [], 0
    for part in parts:
        if part is None or part is ...:
            plain.append(part)
            axis += spare * (part is ...)
            continue
        size = x.shape[axis]
        if isinstance(part, builtins.slice):
            ends = tuple(
                n if n is None else dims.as_size(n) for n in (part.start, part.stop, part.step)
            )
            if type(ends[2]) is int and ends[2] < 0:  # PyTorch takes no negative step
                start, stop, step = part.indices(size)
                ends = size - 1 - start, size - 1 - stop, -step
                flipped.append(axis)
            plain.append(ends)
        elif isinstance(part, int | np.integer | dims.Dim) and not isinstance(part, bool):
            plain.append(dims.as_size(part))
        else:
            indices.append(as_indices("an index", part, size, 0 - size))
            plain.append("tensor")
        axis += 1
    has_number = any(isinstance(part, int | dims.Dim) for part in plain)
    if indices and (has_number or not all(index.ndim for index in indices)):
        found = _with_numbers_as_tensors(x, parts)
        if any(index.ndim for index in indices):
            return found
        numbers = (0 if part == "tensor" else part for part in plain)
        return reshape(
            found, typed(_subscript, (x._node.spec,), ("key", tuple(numbers))).results[0].shape
        )
    x = apply(_flip, x, axes=tuple(flipped)) if flipped else x
    return apply(_subscript, x, *indices, key=tuple(plain))


def _with_numbers_as_tensors(x: Tensor, parts: list[Any]) -> Tensor:
    """Beside a tensor of indices NumPy counts a number as one, and PyTorch does not."""

    def is_number(part: Any) -> bool:
        return (
            part is not None
            and part is not ...
            and type(part) is not builtins.slice
            and not as_tensor(part).ndim
        )

    return subscript(x, tuple(as_tensor(n).reshape(1) if is_number(n) else n for n in parts))
