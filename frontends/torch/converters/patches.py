"""`nn.Unfold` and `nn.Fold`."""

from tessera_tvm.frontends.ops import patches, shapes
from tessera_tvm.frontends.ops.pooling import Window
from tessera_tvm.frontends.torch.converters.convolution import Ints, per_axis
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir.builder import rank, shape
from tessera_tvm.ir.types import Value


def _windows(kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> list[Window]:
    parts = (per_axis(x, 2) for x in (kernel, stride, dilation, padding, padding))
    return [Window(k, s, d, a, b) for k, s, d, a, b in zip(*parts, strict=True)]


@converts(aten.im2col)
def unfold(x: Value, *geometry: Ints, call: Call) -> Value:
    image = x if rank(x) == 4 else shapes.unsqueeze(x, 0)
    return shapes.reshape(patches.image_to_columns(image, _windows(*geometry)), call.shape)


@converts(aten.col2im)
def fold(x: Value, _sizes: object, *geometry: Ints, call: Call) -> Value:
    *_, channels, height, width = call.shape
    columns = shapes.reshape(x, (1, *shape(x))[-3:])
    image = patches.columns_to_image(columns, _windows(*geometry), channels, (height, width))
    return shapes.reshape(image, call.shape)
