"""Reductions and prefix scans."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.reduction import (
    arg_reduce,
    log_sum_exp,
    positions_along,
    reduce,
    scan,
)
from tessera_tvm.frontends.torch.complex import on_complex
from tessera_tvm.frontends.torch.operators import aten, prims
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import rank, shape
from tessera_tvm.ir.types import Value, numel

Axes = Sequence[int] | int | None


def _axes(dim: Axes) -> Sequence[int] | None:
    """Normalizes `dim` for the many operators to which an empty list means every axis."""
    return [dim] if isinstance(dim, int) else dim or None


def _require_elements(x: Value, dim: Axes, call: Call) -> None:
    """Checks that no reduced axis is empty, which export does not do for a symbolic size."""
    for axis in (_axes(dim) or range(rank(x))) if rank(x) else ():
        size = shape(x)[axis]
        call.sizes.require(size > 0, f"max and min have elements to choose from ({size} > 0)")


def _reduction(kind: str, *operators: object) -> None:
    @converts(*operators)
    def convert(x: Value, dim: Axes = None, keepdim: bool = False, *, call: Call) -> Value:
        if kind in ("max", "min"):
            _require_elements(x, dim, call)
        return reduce(kind, P.cast(x, call.dtype), _axes(dim), keepdim)


def _literal_reduction(kind: str, working: str | None, *operators: object) -> None:
    """Registers reductions to which an empty list of axes means none, rather than all."""

    @converts(*operators)
    def convert(x: Value, dim: Axes = None, keepdim: bool = False, *, call: Call) -> Value:
        axes = [dim] if isinstance(dim, int) else dim
        return P.cast(reduce(kind, P.cast(x, working or call.dtype), axes, keepdim), call.dtype)


def _extremum(kind: str) -> None:
    @converts(getattr(aten, f"arg{kind}"))
    def position(x: Value, dim: int | None, keepdim: bool, *, call: Call) -> Value:
        _require_elements(x, dim, call)
        if dim is None or rank(x) == 0:
            return shapes.reshape(arg_reduce(kind, shapes.flatten(x), 0), call.shape)
        return arg_reduce(kind, x, dim, keepdim)

    @converts(getattr(aten, kind).dim)
    def with_position(x: Value, dim: int, keepdim: bool, *, call: Call) -> tuple[Value, Value]:
        return reduce(kind, x, [dim], keepdim), position(x, dim, keepdim, call=call)

    @converts(getattr(aten, f"cum{kind}").default)
    def running(x: Value, dim: int) -> tuple[Value, Value]:
        if rank(x) == 0:
            return x, P.cast(0, "int64")
        values, steps = scan(kind, x, dim), positions_along(x, dim % rank(x))
        record = R.logical_or(P.eq(x, values), P.ne(x, x))
        return values, P.cast(scan("max", P.where(record, steps, 0), dim), "int64")


_reduction("sum", aten.sum.default, aten.sum.dim_IntList)
_reduction("mean", aten.mean.default, aten.mean.dim)
_reduction("prod", aten.prod.default, aten.prod.dim_int)
_reduction("max", aten.amax, aten.max.default)
_reduction("min", aten.amin, aten.min.default)
_literal_reduction("max", "bool", aten.any.default, aten.any.dim, aten.any.dims)
_literal_reduction("min", "bool", aten.all.default, aten.all.dim, aten.all.dims)
for _kind, _name in (("sum", "sum"), ("prod", "prod"), ("max", "amax"), ("min", "amin")):
    _literal_reduction(_kind, None, getattr(prims, _name))
_extremum("max")
_extremum("min")


@converts(aten.var.correction, prims.var)
def variance(
    x: Value, dim: Axes, *, correction: float | None, keepdim: bool = False, call: Call
) -> Value:
    axes, wide = _axes(dim), P.widen(x)
    centred = P.sub(wide, reduce("mean", wide, axes, True))
    count = numel(shape(x) if axes is None or rank(x) == 0 else [shape(x)[a] for a in axes])
    biased = reduce("mean", P.mul(centred, centred), axes, keepdim)
    if correction == 0:
        return P.cast(biased, call.dtype)
    total = P.cast(count, "float64")
    freedom = P.maximum(P.sub(total, 1 if correction is None else correction), 0)
    return P.cast(P.mul(biased, P.div(total, freedom)), call.dtype)


@on_complex(aten.var.correction)
def complex_variance(x: Tensor, dim: list[int] | None = None, **options: Any) -> Tensor:
    return x.real.var(dim, **options) + x.imag.var(dim, **options)


@on_complex(aten.std.correction)
def complex_deviation(x: Tensor, dim: list[int] | None = None, **options: Any) -> Tensor:
    return complex_variance(x, dim, **options).sqrt()


@converts(aten.logsumexp.default)
def logsumexp(x: Value, dim: Axes, keepdim: bool, *, call: Call) -> Value:
    return log_sum_exp(P.cast(x, call.dtype), _axes(dim), keepdim)


@converts(aten.cumsum.default)
def cumsum(x: Value, dim: int, *, call: Call) -> Value:
    return scan("sum", P.cast(x, call.dtype), dim)


@converts(aten.cumprod.default)
def cumprod(x: Value, dim: int, *, call: Call) -> Value:
    return scan("prod", P.cast(x, call.dtype), dim)


@converts(aten.logcumsumexp.default, aten._logcumsumexp)
def logcumsumexp(x: Value, dim: int) -> Value:
    return scan("logaddexp", x, dim)
