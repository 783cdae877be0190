"""The families that combine updates into a tensor at positions, in order and without atomics.

`direct_scatter` runs on a CPU. On a GPU, `scatter` replaces the loops of the operator's reference.
The rule `scatter_as_segments` turns a scatter of gathered rows into a `segment_reduce`.
"""

from tessera_tvm.ir.types import numel
from tessera_tvm.schedules.families.scatter import operators
from tessera_tvm.schedules.family import Family

DIRECT_SCATTER = Family(
    "direct_scatter",
    [operators.scatter.name],
    cpu=f"{__name__}.cpu",
    reference=operators.reference,
    epilogue=False,
    flops=lambda call, shape_of: numel(shape_of(call.args[2].ty)),
)
SCATTER = Family(
    "scatter", meanings=[f"scatter.{kind}" for kind in operators.KINDS], gpu=f"{__name__}.gpu"
)
