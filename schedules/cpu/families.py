"""The kernel families of a CPU."""

from __future__ import annotations

from tessera_tvm.schedules.cpu import (
    attention,
    fallback,
    gemm,
    pointwise,
    reduction,
    rows,
    winograd,
)
from tessera_tvm.schedules.family import by_name

FAMILIES = by_name(
    gemm.MATMUL,
    gemm.CONVOLUTION,
    winograd.WINOGRAD,
    attention.ATTENTION,
    rows.ROWS,
    reduction.WINDOW,
    reduction.REDUCTION,
    pointwise.CONCAT,
    pointwise.CHECK,
    pointwise.MAP,
    fallback.FALLBACK,
)
