"""The `winograd` family: the transforms around the GEMMs of Winograd's 3x3 convolution.

Tiles of the image and the filters are transformed, multiplied with one GEMM for each position in a
tile, and transformed back. That takes fewer multiplications than a direct convolution.
"""

from tessera_tvm.schedules.cpu.loops import with_loop_plan
from tessera_tvm.schedules.families.winograd import cpu, operators
from tessera_tvm.schedules.family import Family

WINOGRAD = Family(
    "winograd",
    [operators.INPUT.name, operators.OUTPUT.name],
    cpu=with_loop_plan(cpu.emit),
    inlined=(),
    rarely_read=(2, 3),
)
