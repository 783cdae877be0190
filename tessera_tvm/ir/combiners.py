"""One step of a hand-written reduction. A `kind` is "sum", "prod", "max", "min" or "logaddexp"."""

from __future__ import annotations

import math
from typing import Any

from tvm import tirx

from tessera_tvm.ir.types import highest, is_float, lowest


def identity(kind: str, of: str) -> float | int:
    """What a reduction of no elements gives."""
    if kind == "logaddexp":
        return -math.inf
    return {"sum": 0, "prod": 1, "mean": math.nan, "max": lowest(of), "min": highest(of)}[kind]


def combine(kind: str, a: Any, b: Any) -> Any:
    """One step of a reduction, on TIR scalars. NaN propagates."""
    if kind in ("sum", "prod"):
        return a + b if kind == "sum" else a * b
    if kind == "logaddexp":
        peak = combine("max", a, b)
        return tirx.Select(tirx.isinf(peak), peak, peak + tirx.log1p(tirx.exp(-tirx.abs(a - b))))
    better = b > a if kind == "max" else b < a
    return tirx.Select(tirx.Or(better, tirx.isnan(b)) if is_float(str(b.ty)) else better, b, a)
