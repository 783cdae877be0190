"""A matmul with 4-bit weights, which no Relax dtype can hold.

On a CPU, packing turns it into a packed GEMM. Anywhere else, `legalize` dequantizes the weights.
"""

from tvm import ir, relax

from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Value, tensor_type, type_shape

INT4_GROUP = 32  # the number of weight rows that share a scale


def _type(call: ir.Call) -> relax.TensorType:
    left, quantized, _ = (x.ty for x in call.args)
    return tensor_type((*type_shape(left)[:-1], type_shape(quantized)[1]), str(left.dtype))


INT4_MATMUL = Operator("int4_matmul", _type)


def int4_matmul(left: Value, quantized: Value, scales: Value) -> Value:
    """Computes `left @ weights`, where `weights[k] = (q[k] - 8) * scales[k // INT4_GROUP]`.

    `q[k]` is the low half of the uint8 `quantized[k // 2]` for an even k, else its high half.
    """
    return INT4_MATMUL(left, quantized, scales)
