"""The families that reduce a set of terms to each result. On a GPU they share their emitter.

`reduction` has sum, mean, prod, max and min, which read each element once, and `statistics` has
pairs of them. `window` has pools, and convolutions and matmuls that are too thin for a GEMM kernel.
`gemv` is matrix-vector on a GPU.
"""

from dataclasses import replace

from tvm import ir

from tessera_tvm.base.target import Target
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.ops import result_dtype
from tessera_tvm.ir.types import Dim, numel, tensor_type
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window
from tessera_tvm.schedules.families.gemm import operators
from tessera_tvm.schedules.families.reduction import cpu, cpu_window, statistics, terms
from tessera_tvm.schedules.family import Family, ShapeOf


def _multiplies(call: ir.Call) -> bool:
    return op_name(call) not in (*terms.REDUCTIONS, *POOLS)


def _flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    extents = shape_of(tensor_type(terms.of(call).extents, "bool"))
    return (2 if _multiplies(call) else 1) * numel(shape_of(call.ty)) * numel(extents)


def _has_plain_window(call: ir.Call, target: Target) -> bool:
    """Declines blocked layouts, `ceil_mode`, and averages that leave their padding out."""
    if op_name(call) == "matmul":
        return True
    attrs, window = call.attrs, Window.of(call)
    if not window.layout.isalpha() or attrs.out_layout != window.layout:
        return False
    if op_name(call) in CONVOLUTIONS:
        return bool(attrs.kernel_layout.isalpha())
    counts_all = "max" in op_name(call) or attrs.count_include_pad
    return not attrs.ceil_mode and (counts_all or not any(window.before + window.after))


def _has_spare_precision(call: ir.Call, target: Target) -> bool:
    """Declines float64 moments, for which one pass would need a wider accumulator."""
    return op_name(call) == statistics.EXTREMA.name or result_dtype(call) == "float32"


REDUCTION = Family(
    "reduction",
    terms.REDUCTIONS,
    cpu=cpu.IMPLEMENTATION,
    gpu=f"{__name__}.gpu",
    flops=_flops,
    math_dtype=lambda call: str((call.args[1] if _multiplies(call) else call).ty.dtype),
)
STATISTICS = Family(
    "statistics",
    [statistics.MOMENTS.name, statistics.EXTREMA.name],
    cpu=cpu.IMPLEMENTATION,
    accepts=_has_spare_precision,
    reference=statistics.reference,
    flops=lambda call, shape_of: 3 * numel(shape_of(call.args[0].ty)),
)
WINDOW = replace(
    REDUCTION,
    name="window",
    anchors=(*POOLS, *CONVOLUTIONS, "matmul"),
    cpu=cpu_window.IMPLEMENTATION,
    accepts=_has_plain_window,
    inlined=(),
)
GEMV = replace(REDUCTION, name="gemv", anchors=[operators.GEMV.name], cpu=None, inlined=())
