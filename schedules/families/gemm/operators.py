"""The GEMM operators of Schedule IR, whose right operand is laid out for the target's kernel.

Each takes `(left, right, ops.shape_operand(result_shape))` and the result's `dtype`. Convolutions
are channels-last, and also take `window`, `strides` and `dilation`.
"""

from tvm import ir, relax

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.ops import Operator


def _result_type(call: ir.Call) -> relax.TensorType:
    return relax.TensorType(call.args[2], str(call.attrs["dtype"]))


# For a CPU, `right` is a `PACK` of (..., K, N) in which each `group` rows were first interleaved,
# for the micro-kernel that `dot` names.
PACKED_MATMUL = Operator("packed_matmul", _result_type)
# It does not pad. `right` is a `PACK` of (groups, window x input channels, output channels).
PACKED_CONV = Operator("packed_conv", _result_type)
# A `PACKED_MATMUL` whose left operand first passes through hidden layers. Their packed weights and
# their biases follow in turn, and `activations` names the operator that ends each.
MLP = Operator("mlp", _result_type)
# For a CPU, a matmul that reads both operands through strides. `strided.py` describes its operands.
STRIDED_MATMUL = Operator("strided_matmul", _result_type)
# The same, for so few rows that the right operand is not worth packing.
SKINNY_MATMUL = Operator("skinny_matmul", _result_type)

# For a GPU, `right` is (..., N, K) if `transposed`, and otherwise (..., K, N).
TILED_MATMUL = Operator("tiled_matmul", _result_type)
# `right` is (output channels, window x input channels). It also takes `groups`, and the padding as
# `before` and `after`.
TILED_CONV = Operator("tiled_conv", _result_type)
# A transposed matmul with too few rows to tile. The `gemv` family computes it as a reduction.
GEMV = Operator("gemv", _result_type)


def is_packed(call: ir.Call) -> bool:
    return op_name(call) in (PACKED_MATMUL.name, PACKED_CONV.name)


def is_strided(call: ir.Call) -> bool:
    return op_name(call) in (STRIDED_MATMUL.name, SKINNY_MATMUL.name)


def is_convolution(call: ir.Call) -> bool:
    return op_name(call) in (PACKED_CONV.name, TILED_CONV.name)


def group_of(call: ir.Call) -> int:
    """Returns how many elements along K a packed GEMM's micro-kernel takes in one step."""
    return int(call.attrs["group"])
