"""Says which operators a precision applies to, and by what names the user knows them."""

from tvm import ir

from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.location import own_locations
from tessera_tvm.ir.windows import Window
from tessera_tvm.passes.context import context
from tessera_tvm.passes.quantization.integers import supports_integer_gemm

FLOATS = ("float32", "float16", "bfloat16")

_MIN_CHANNELS = 16  # with fewer, such as an image's colours, quantizing only loses accuracy


def layer_names(span: ir.Span | None) -> list[str]:
    """Returns the names by which `keep_float32` knows a layer: module paths, or else node names."""
    return [x.module or x.node or str(x) for x in own_locations(span)] or [""]


def is_within(layer: str, name: str) -> bool:
    return layer == name or layer.startswith(f"{name}.")


def is_exempt(span: ir.Span | None) -> bool:
    """Tells whether `keep_float32` names the layer at `span`."""
    kept = context().keep_float32
    return bool(kept) and any(is_within(x, name) for x in layer_names(span) for name in kept)


def is_float_gemm(call: ir.Call) -> bool:
    return dtype(call) in FLOATS and all(dtype(x) == dtype(call) for x in call.args[:2])


def can_quantize(call: ir.Call) -> bool:
    """Tells whether a matmul or convolution has constant weights, and enough inputs."""
    if evaluate.weight(call.args[1]) is None or not supports_integer_gemm(call):
        return False
    is_matmul = op_name(call) == "matmul"
    channels = shape(call.args[0])[-1 if is_matmul else Window.of(call).channel_axis]
    return isinstance(channels, int) and channels >= _MIN_CHANNELS
