"""The families of prefix scans.

`cumulative` has the kernels of a CPU, which fuse with their neighbours. On a GPU, `scan` replaces
the loops of its reference.
"""

from tessera_tvm.schedules.families.scan import operator
from tessera_tvm.schedules.family import Family

CUMULATIVE = Family(
    "cumulative",
    [operator.CUMULATIVE.name],
    cpu=f"{__name__}.cpu",
    reference=operator.reference,
)
SCAN = Family(
    "scan",
    meanings=[f"scan.{kind}" for kind in operator.KINDS],
    gpu=f"{__name__}.gpu",
)
