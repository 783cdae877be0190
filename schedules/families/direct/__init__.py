"""The `dense`, `depthwise` and `planar` families, which convolve directly on a CPU.

A task copies the inputs of one block of results into a patch on its stack, and convolves that. So
the image is never stored padded, and its producers are fused. The families differ in what their
vectors run along. Each also computes transposed convolutions, one phase at a time.
"""

from dataclasses import replace

from tvm import ir

from tessera_tvm.ir.types import Dim, numel
from tessera_tvm.schedules.families.direct import dense, depthwise, operators, planar
from tessera_tvm.schedules.families.direct.geometry import Geometry
from tessera_tvm.schedules.families.direct.plan import with_block_plan
from tessera_tvm.schedules.family import Family, ShapeOf


def _flops(call: ir.Call, shape_of: ShapeOf) -> Dim:
    geometry = Geometry.of(call)
    return 2 * numel(shape_of(call.ty)) * geometry.inputs * geometry.taps // geometry.phases


DENSE = Family(
    "dense",
    [operators.DENSE.name],
    cpu=with_block_plan(dense.options, dense.emit),
    inlined=(0,),
    flops=_flops,
)
DEPTHWISE = replace(
    DENSE,
    name="depthwise",
    anchors=[operators.DEPTHWISE.name],
    cpu=with_block_plan(depthwise.options, depthwise.emit),
)
PLANAR = replace(
    DENSE,
    name="planar",
    anchors=[operators.PLANAR.name],
    cpu=with_block_plan(planar.options, planar.emit),
)
