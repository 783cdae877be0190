"""Reductions. Sums of narrow floats accumulate in float32, and of integers in 64 bits."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from tessera_tvm.lang import dtypes
from tessera_tvm.lang.axis_rules import reduction, rows
from tessera_tvm.lang.dtypes import COMPLEX, FLOAT, KINDS
from tessera_tvm.lang.operands import alike, as_tensor, axis_of, dtype_of, operator, widened
from tessera_tvm.lang.operators import Definition, defined
from tessera_tvm.lang.scope import mistake
from tessera_tvm.lang.tensors import Tensor, apply, cast


def _axes(x: Tensor, axis: Any) -> tuple[int, ...]:
    given = range(x.ndim) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = sorted(axis_of(x, each) for each in given)
    if len(set(axes)) < len(axes):
        raise mistake(f"the axes {axis} repeat", "give each once")
    return tuple(axes)


def _over(name: str, formula: Callable[..., Any], combine: str | None = None) -> Definition:
    """To PyTorch no axes means all of them, so there is always one more to reduce."""

    def reduce(x: Any, axes: tuple[int, ...], keepdims: bool) -> Any:
        return formula(x, axes, keepdims) if axes else formula(x[None], (0,), False)

    return defined(reduce, name, axes=reduction(combine))


def _exact_sum(x: Any, axes: Any, keepdims: bool) -> Any:
    """Adding a large number splits each term into a part that sums exactly, and a tiny rest."""
    if x.is_complex():
        return torch.complex(*(_exact_sum(part, axes, keepdims) for part in (x.real, x.imag)))
    if x.dtype != torch.float64 or x.numel() == 0:
        return x.double().sum(axes, keepdims).to(x.dtype)
    large = x.abs().amax(axes, True) * (4 * math.prod(x.shape[axis] for axis in axes))
    large = torch.where(large.isfinite(), large, 0)
    high = (x + large) - large
    rest = torch.where(high.isfinite(), x - high, 0)
    return high.sum(axes, keepdims) + rest.sum(axes, keepdims)


def _product(x: Any, axes: Any, keepdims: bool) -> Any:
    for axis in reversed(axes):
        x = x.prod(axis, keepdims, dtype=x.dtype)
    return x


_SUM = _over("reduce_sum", lambda x, *how: x.sum(*how, dtype=x.dtype), "sum")
_STABLE_SUM, _PRODUCT = _over("reduce_sum", _exact_sum), _over("reduce_prod", _product)
_MAX, _MIN = _over("reduce_max", torch.amax, "max"), _over("reduce_min", torch.amin, "min")
_ALL, _ANY = _over("reduce_all", torch.all, "min"), _over("reduce_any", torch.any, "max")


@_STABLE_SUM.with_gradients
def _spread(gradient: Any, x: Any, axes: Any, keepdims: bool) -> tuple[Any]:
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return (gradient.reshape(kept).expand(x.shape),)


def _reduced(definition: Definition, x: Tensor, axis: Any, keepdims: bool) -> Tensor:
    return apply(definition, x, axes=_axes(x, axis), keepdims=bool(keepdims))


def _accumulating(x: Tensor) -> Tensor:
    if KINDS[dtype_of(x)] >= FLOAT:
        return widened(x)
    return cast(x, "uint64" if dtype_of(x).startswith("u") else "int64")


def _rounded(total: Tensor, x: Tensor) -> Tensor:
    return cast(total, dtype_of(x)) if KINDS[dtype_of(x)] == FLOAT else total


def _sum(x: Tensor, axis: Any, keepdims: bool, stable: bool) -> Tensor:
    definition = _STABLE_SUM if stable and dtypes.is_inexact(dtype_of(x)) else _SUM
    return _reduced(definition, _accumulating(x), axis, keepdims)


@operator
def reduce_sum(x: Any, axis: Any = None, keepdims: bool = False, stable: bool = False) -> Tensor:
    """A `stable` sum works at about twice the precision, and rounds once."""
    return _rounded(_sum(x := as_tensor(x), axis, keepdims, stable), x)


@operator
def reduce_mean(x: Any, axis: Any = None, keepdims: bool = False, stable: bool = False) -> Tensor:
    (x,), _ = alike("reduce_mean", [as_tensor(x)], FLOAT)
    count = math.prod(x.shape[each] for each in _axes(x, axis))
    return _rounded(_sum(x, axis, keepdims, stable) / count, x)


@operator
def reduce_prod(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _rounded(
        _reduced(_PRODUCT, _accumulating(x := _ordered("reduce_prod", x)), axis, keepdims), x
    )


def _ordered(name: str, given: Any) -> Tensor:
    if KINDS[dtype_of(x := as_tensor(given))] == COMPLEX:
        raise dtypes.wrong_dtype(f"{name} cannot take {x.dtype}", "take op.real or op.abs first")
    return x


@operator
def reduce_max(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _reduced(_MAX, _ordered("reduce_max", x), axis, keepdims)


@operator
def reduce_min(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _reduced(_MIN, _ordered("reduce_min", x), axis, keepdims)


@operator
def reduce_all(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _reduced(_ALL, cast(as_tensor(x), "bool"), axis, keepdims)


@operator
def reduce_any(x: Any, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _reduced(_ANY, cast(as_tensor(x), "bool"), axis, keepdims)


_ARGMAX, _ARGMIN = (defined(x, axes=reduction(None)) for x in (torch.argmax, torch.argmin))
_CUMSUM = defined(torch.cumsum, axes=rows)


@operator
def argmax(x: Any, axis: int | None = None) -> Tensor:
    """The first of equals. Without an axis, the position in the flattened tensor."""
    return apply(
        _ARGMAX, x := _ordered("argmax", x), dim=axis if axis is None else axis_of(x, axis)
    )


@operator
def argmin(x: Any, axis: int | None = None) -> Tensor:
    return apply(
        _ARGMIN, x := _ordered("argmin", x), dim=axis if axis is None else axis_of(x, axis)
    )


@operator
def cumsum(x: Any, axis: int = -1) -> Tensor:
    total = apply(_CUMSUM, wide := _accumulating(x := as_tensor(x)), dim=axis_of(x, axis))
    return _rounded(cast(total, dtype_of(wide)), x)
