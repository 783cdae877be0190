"""A matmul with weights that arrive quantized in blocks along K, as in ONNX's `MatMulNBits`.

A weight is `(value - zero) * scale`, where the value has 2, 4 or 8 bits, and each block of a column
has a scale and a zero point of its own. Those are any floats, so the arithmetic is float32.
"""

from functools import partial

from tvm import ir, relax

from tessera_tvm.ir import builder, evaluate
from tessera_tvm.ir.ops import Operator
from tessera_tvm.ir.types import Value, tensor_type, type_shape
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime.block_panels import dequantize_blocks


def _type(call: ir.Call) -> relax.TensorType:
    return tensor_type((*type_shape(call.args[0].ty)[:-1], int(call.attrs["columns"])), "float32")


# It takes `(left, words, grids)`, which `runtime/block_panels.py` describes, and N as `columns`.
BLOCK_MATMUL = Operator("block_matmul", _type)


def as_float_matmul(call: ir.Call) -> Value:
    """Computes a block matmul from weights that are dequantized at compile time."""
    left, words, grids = call.args
    sizes = builder.shape(left)[-1], builder.shape(call)[-1]
    parts = [recipe for x in (words, grids) if (recipe := evaluate.weight(x))]
    weight = Weight.derived(sizes, "float32", partial(dequantize_blocks, *sizes), *parts)
    return relax.op.matmul(left, builder.current().weight(weight, words.name))
