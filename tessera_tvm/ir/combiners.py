"""Combiners for reductions in TIR loops. A `kind` is "sum", "prod", "max", "min" or "logaddexp"."""

import math

from tvm import ir, tirx

from tessera_tvm.ir.types import highest, is_float, lowest


def identity(kind: str, dtype: str) -> float | int:
    """Returns the result of reducing no elements of this dtype."""
    if kind == "logaddexp":
        return -math.inf
    extremes = {"max": lowest(dtype), "min": highest(dtype)}
    return {"sum": 0, "prod": 1, "mean": math.nan, **extremes}[kind]


def combine(kind: str, a: ir.Expr, b: ir.Expr) -> ir.Expr:
    """Combines two TIR scalars. NaN propagates."""
    if kind in ("sum", "prod"):
        return a + b if kind == "sum" else a * b
    if kind == "logaddexp":
        peak = combine("max", a, b)
        return tirx.Select(tirx.isinf(peak), peak, peak + tirx.log1p(tirx.exp(-tirx.abs(a - b))))
    better = b > a if kind == "max" else b < a
    return tirx.Select(tirx.Or(better, tirx.isnan(b)) if is_float(str(b.ty)) else better, b, a)
