"""The kernel families of a GPU."""

from __future__ import annotations

from tessera_tvm.schedules.family import by_name
from tessera_tvm.schedules.gpu import (
    attention,
    fallback,
    gemm,
    pointwise,
    reduction,
    rows,
    scan,
    sorting,
)

FAMILIES = by_name(
    gemm.MATMUL,
    gemm.CONVOLUTION,
    reduction.GEMV,
    attention.ATTENTION,
    rows.ROWS,
    reduction.WINDOW,
    reduction.REDUCTION,
    scan.SCAN,
    sorting.SORT,
    sorting.SCATTER,
    pointwise.CONCAT,
    pointwise.CHECK,
    pointwise.MAP,
    fallback.FALLBACK,
)
