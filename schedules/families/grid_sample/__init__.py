"""The `grid_sample` family: each result is a weighted sum of the pixels around a point."""

from tessera_tvm.ir.types import is_empty, numel, type_shape
from tessera_tvm.schedules.families.grid_sample.operator import OPERATOR, corner_count, reference
from tessera_tvm.schedules.family import Family

GRID_SAMPLE = Family(
    "grid_sample",
    [OPERATOR.name],
    cpu=f"{__name__}.cpu",
    accepts=lambda call, target: not is_empty(type_shape(call.args[0].ty)),
    reference=reference,
    inlined=range(1, 1 << 8),  # all but the image
    reads_together=True,
    flops=lambda call, shape_of: 2 * numel(shape_of(call.ty)) * corner_count(call),
)
