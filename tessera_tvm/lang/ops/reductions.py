"""Reductions. Sums of narrow floats accumulate in float32, and sums of integers in 64 bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.axis_rules import reduction, rowwise
from tessera_tvm.lang.dtypes import FLOAT, KINDS
from tessera_tvm.lang.errors import shape_error
from tessera_tvm.lang.operands import (
    as_real,
    as_tensor,
    axis_of,
    dtype_of,
    operator,
    promote,
    widen,
)
from tessera_tvm.lang.operators import Definition
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast

Axis = int | Sequence[int] | None  # None means all the axes


def _axes(x: Tensor, axis: Axis) -> tuple[int, ...]:
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted(axis_of(x, each) for each in given)
    if len(set(axes)) < len(axes):
        raise shape_error(f"the axes {axis} repeat", "give each once")
    return tuple(axes)


def _define(name: str, formula: Callable[..., torch.Tensor], reduce_op: str | None) -> Definition:
    def reduce(x: torch.Tensor, axes: tuple[int, ...], keepdims: bool) -> torch.Tensor:
        # To PyTorch, no axes means all of them, so an axis of one element is reduced instead.
        return formula(x, axes, keepdims) if axes else formula(x[None], (0,), False)

    return Definition(reduce, name, axes=reduction(reduce_op))


def _stable_sum(x: torch.Tensor, axes: tuple[int, ...], keepdims: bool) -> torch.Tensor:
    """Sums in float64. A float64 term is split into a part that sums exactly, and a remainder."""
    if x.is_complex():
        return torch.complex(*(_stable_sum(part, axes, keepdims) for part in (x.real, x.imag)))
    if x.dtype != torch.float64 or x.numel() == 0:
        return x.double().sum(axes, keepdims).to(x.dtype)
    large = x.abs().amax(axes, True) * (4 * math.prod(x.shape[axis] for axis in axes))
    large = torch.where(large.isfinite(), large, 0)
    high = (x + large) - large
    rest = torch.where(high.isfinite(), x - high, 0)
    return high.sum(axes, keepdims) + rest.sum(axes, keepdims)


def _prod(x: torch.Tensor, axes: tuple[int, ...], keepdims: bool) -> torch.Tensor:
    for axis in reversed(axes):
        x = x.prod(axis, keepdims, dtype=x.dtype)
    return x


_SUM = _define("reduce_sum", lambda x, *how: x.sum(*how, dtype=x.dtype), "sum")
_STABLE_SUM, _PROD = _define("reduce_sum", _stable_sum, None), _define("reduce_prod", _prod, None)
_MAX, _MIN = _define("reduce_max", torch.amax, "max"), _define("reduce_min", torch.amin, "min")
_ALL, _ANY = _define("reduce_all", torch.all, "min"), _define("reduce_any", torch.any, "max")
_ARGMAX, _ARGMIN = (Definition(x, axes=reduction(None)) for x in (torch.argmax, torch.argmin))
_CUMSUM = Definition(torch.cumsum, axes=rowwise)


@_STABLE_SUM.define_vjp
def _sum_vjp(
    gradient: torch.Tensor, x: torch.Tensor, axes: tuple[int, ...], keepdims: bool
) -> list[torch.Tensor]:
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return [gradient.reshape(kept).expand(x.shape)]


def _reduce(definition: Definition, x: Tensor, axis: Axis, keepdims: bool) -> Tensor:
    return apply(definition, x, axes=_axes(x, axis), keepdims=bool(keepdims))


def _to_accumulator(x: Tensor) -> Tensor:
    if KINDS[dtype_of(x)] >= FLOAT:
        return widen(x)
    return cast(x, "uint64" if dtype_of(x).startswith("u") else "int64")


def _round_like(total: Tensor, x: Tensor) -> Tensor:
    return cast(total, dtype_of(x)) if KINDS[dtype_of(x)] == FLOAT else total


def _sum(x: Tensor, axis: Axis, keepdims: bool, stable: bool) -> Tensor:
    definition = _STABLE_SUM if stable and dtypes.is_inexact(dtype_of(x)) else _SUM
    return _reduce(definition, _to_accumulator(x), axis, keepdims)


@operator
def reduce_sum(
    x: TensorLike, axis: Axis = None, keepdims: bool = False, stable: bool = False
) -> Tensor:
    """Sums along axes. A `stable` sum works at about twice the precision, and rounds once."""
    return _round_like(_sum(x := as_tensor(x), axis, keepdims, stable), x)


@operator
def reduce_mean(
    x: TensorLike, axis: Axis = None, keepdims: bool = False, stable: bool = False
) -> Tensor:
    (x,), _ = promote("reduce_mean", [as_tensor(x)], FLOAT)
    count = math.prod(x.shape[each] for each in _axes(x, axis))
    return _round_like(_sum(x, axis, keepdims, stable) / count, x)


@operator
def reduce_prod(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    x = as_real("reduce_prod", x)
    return _round_like(_reduce(_PROD, _to_accumulator(x), axis, keepdims), x)


@operator
def reduce_max(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _reduce(_MAX, as_real("reduce_max", x), axis, keepdims)


@operator
def reduce_min(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _reduce(_MIN, as_real("reduce_min", x), axis, keepdims)


@operator
def reduce_all(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _reduce(_ALL, cast(as_tensor(x), "bool"), axis, keepdims)


@operator
def reduce_any(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    return _reduce(_ANY, cast(as_tensor(x), "bool"), axis, keepdims)


@operator
def argmax(x: TensorLike, axis: int | None = None) -> Tensor:
    """Returns the index of the first maximum. Without an axis, it indexes the flattened tensor."""
    x = as_real("argmax", x)
    return apply(_ARGMAX, x, dim=axis if axis is None else axis_of(x, axis))


@operator
def argmin(x: TensorLike, axis: int | None = None) -> Tensor:
    x = as_real("argmin", x)
    return apply(_ARGMIN, x, dim=axis if axis is None else axis_of(x, axis))


@operator
def cumsum(x: TensorLike, axis: int = -1) -> Tensor:
    wide = _to_accumulator(x := as_tensor(x))
    total = apply(_CUMSUM, wide, dim=axis_of(x, axis))
    return _round_like(cast(total, dtype_of(wide)), x)
