"""Quantizes the weights of a floating-point GEMM, and for "int8" its activations too.

Operands of any dtype are widened to float32 before they are quantized, and the result is float32.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops.promotion import cast
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import emit, producer, rank, scalar, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.quantized import INT4_GROUP, int4_matmul
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.windows import POOLS, Window
from tessera_tvm.passes.quantization.integers import (
    Quantized,
    integer_gemm,
    reduction_axes,
    supports_integer_gemm,
)

_MIN_CHANNELS = 16  # with fewer, such as an image's colours, quantizing only loses accuracy
_TINY = 1e-30  # replaces a range of zero, to avoid dividing by it


def _float32(value: float) -> Value:
    return scalar(value, "float32")


def _should_quantize(call: ir.Call) -> bool:
    if evaluate.weight(call.args[1]) is None or not supports_integer_gemm(call):
        return False
    is_matmul = op_name(call) == "matmul"
    channels = shape(call.args[0])[-1 if is_matmul else Window.of(call).channel_axis]
    return isinstance(channels, int) and channels >= _MIN_CHANNELS


def _weights(call: ir.Call) -> Quantized:
    """Quantizes the weights to int8 symmetrically, with a scale for each output channel."""
    weights = cast(call.args[1], "float32")
    largest = R.max(R.abs(weights), reduction_axes(call)[1], keepdims=True)
    scale = emit(R.divide(R.maximum(largest, _float32(_TINY)), _float32(127)))
    return Quantized(emit(R.astype(R.round(R.divide(weights, scale)), "int8")), None, scale)


def is_never_negative(value: Value) -> bool:
    if (step := producer(value, "permute_dims", "reshape", "mean", *POOLS)) is not None:
        return is_never_negative(step.args[0])
    return producer(value, "nn.relu") is not None


def _quantize_activations(call: ir.Call) -> Quantized:
    """Quantizes the input to uint8 at run time, with a scale for each row or image."""
    x, axes = cast(call.args[0], "float32"), reduction_axes(call)[0]
    unsigned = is_never_negative(call.args[0])
    largest = x if unsigned else R.abs(x)
    if op_name(call) != "matmul":  # reduce each image row first, so threads can share the work
        first = Window.of(call).spatial_axes[0]
        largest = R.max(largest, [axis for axis in axes if axis != first], keepdims=True)
    largest = emit(R.maximum(R.max(largest, axes, keepdims=True), _float32(_TINY)))
    factor = emit(R.divide(_float32(255 if unsigned else 127), largest))
    # The cast truncates, so adding one half makes it round.
    values = R.astype(R.add(R.multiply(x, factor), _float32(0.5 if unsigned else 128.5)), "uint8")
    zero = None if unsigned else scalar(128, "int32")
    return Quantized(emit(values), zero, emit(R.divide(_float32(1), factor)))


def int8(call: ir.Call) -> Value | None:
    if not _should_quantize(call):
        return None
    return integer_gemm(call, _quantize_activations(call), _weights(call), "float32")


def int8_weights(call: ir.Call) -> Value | None:
    if op_name(call) != "matmul" or not _should_quantize(call):
        return None
    weights, x = _weights(call), cast(call.args[0], "float32")
    return R.multiply(R.matmul(x, weights.values, "float32"), weights.scale)


def int4_weights(call: ir.Call) -> Value | None:
    """Scales each group so that its extreme weight becomes -8, which uses all sixteen values."""
    weights = call.args[1]
    if op_name(call) != "matmul" or rank(weights) != 2 or not _should_quantize(call):
        return None
    k, n = shape(weights)
    if k % INT4_GROUP:
        return int8_weights(call)
    groups = emit(R.reshape(cast(weights, "float32"), (k // INT4_GROUP, INT4_GROUP, n)))
    high, low = (emit(extreme(groups, 1, keepdims=True)) for extreme in (R.max, R.min))
    largest = emit(R.where(R.greater(R.negative(low), high), low, high))
    is_zero = R.equal(largest, _float32(0))
    scales = emit(R.where(is_zero, _float32(1), R.divide(largest, _float32(-8))))
    values = R.minimum(R.add(R.round(R.divide(groups, scales)), _float32(8)), _float32(15))
    pairs = R.reshape(R.astype(values, "uint8"), (k // 2, 2, n))
    # Multiplying by (1, 16) puts each pair of rows in the low and high halves of one byte.
    halves = R.astype(R.reshape(R.arange(1, 17, 15, "int64"), (2, 1)), "uint8")
    packed = R.sum(R.multiply(pairs, halves), 1)
    scales = R.reshape(scales, (k // INT4_GROUP, n))
    return int4_matmul(cast(call.args[0], "float32"), packed, scales)
