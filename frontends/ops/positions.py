"""Helpers for tensors of positions along one axis."""

from __future__ import annotations

from typing import Any

from tvm.relax import op as R

from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.promotion import ge, lt
from tessera_tvm.ir.builder import emit, rank, shape
from tessera_tvm.ir.types import Value


def within(x: Value, start: Any, stop: Any) -> Value:
    """Whether `start <= x < stop`."""
    x = emit(x)
    return emit(R.logical_and(ge(x, start), lt(x, stop)))


def along(x: Value, axis: int, full_rank: int) -> Value:
    """`x` with trailing unit axes, so that it broadcasts from `axis` of a tensor of `full_rank`."""
    x = emit(x)
    return shapes.reshape(x, (*shape(x), *[1] * (full_rank - axis - rank(x)))) if rank(x) else x
