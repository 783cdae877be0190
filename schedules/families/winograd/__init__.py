"""The families of Winograd's convolution, which takes fewer multiplications than a direct one.

Tiles of the image and the filters are transformed, multiplied with one GEMM for each position in a
tile, and transformed back. `fused_winograd` does all of that for one block of tiles at a time. For
filters too large for that, `winograd` has the transforms as kernels around an ordinary GEMM.
"""

from tvm import ir

from tessera_tvm.ir.types import Dim, numel
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.winograd import operators, tiling
from tessera_tvm.schedules.family import Family, ShapeOf


def _gemm_flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    tiles = tiling.Tiling(Geometry.of(call))
    per_tile = 2 * tiles.positions * tiles.steps
    return numel(shape_of(call.ty)) * per_tile // tiling.TILE**tiles.axes


WINOGRAD = Family(
    "winograd",
    [operators.INPUT.name, operators.OUTPUT.name],
    cpu=f"{__name__}.cpu",
    inlined=(),
    rarely_read=(2, 3),
)
FUSED_WINOGRAD = Family(
    "fused_winograd",
    [operators.FUSED.name],
    cpu=f"{__name__}.fused",
    inlined=(0,),
    flops=_gemm_flops,
    rarely_read=(3,),
)
