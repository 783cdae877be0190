"""The `scatter` family: updates that are combined into a tensor at indices, in their order."""

from tessera_tvm.schedules.families.scatter import gpu
from tessera_tvm.schedules.family import Family

SCATTER = Family(
    "scatter",
    meanings=[f"scatter.{kind}" for kind in ("last", "sum", "prod", "max", "min")],
    gpu=gpu.IMPLEMENTATION,
)
