"""The direct convolutions of Schedule IR.

Each takes `(image, filters, ops.shape_operand(result_shape))`, channels last, with `groups` and the
attributes that `geometry.STEPS` lists. The filters' taps form one axis, sorted by phase.
"""

from tvm import ir, relax

from tessera_tvm.ir.ops import Operator


def _result_type(call: ir.Call) -> relax.TensorType:
    return relax.TensorType(call.args[2], str(call.args[0].ty.dtype))


# The filters are a `PACK` of (groups, taps x input channels, output channels).
DENSE = Operator("dense_conv", _result_type)
# The filters are (taps x input channels of a group, all output channels).
DEPTHWISE = Operator("depthwise_conv", _result_type)
# The filters are (groups, input channels, taps, output channels).
PLANAR = Operator("planar_conv", _result_type)

NAMES = (DENSE.name, DEPTHWISE.name, PLANAR.name)
