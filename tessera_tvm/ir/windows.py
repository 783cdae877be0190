"""The geometry of convolutions and pools, whatever their rank and layout."""

from __future__ import annotations

from dataclasses import dataclass

from tvm import ir, relax

from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.types import Value, type_shape

CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")
POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3))


@dataclass(frozen=True)
class Window:
    layout: str
    names: str  # the letters of the spatial axes, in the order that the fields below use
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]  # the padding at the start of each axis
    after: tuple[int, ...]

    @staticmethod
    def of(call: ir.Call) -> Window:
        attrs, rank = call.attrs, len(call.attrs.strides)
        names, padding = "DHW"[-rank:], dims(attrs.padding)
        if op_name(call) in POOLS:
            layout, size = attrs.layout, dims(attrs.pool_size)
        else:
            filters = type_shape(call.args[1].ty)
            layout = attrs.data_layout
            size = tuple(filters[attrs.kernel_layout.index(name)] for name in names)
        steps = dims(attrs.strides), dims(attrs.dilation)
        return Window(str(layout), names, size, *steps, padding[:rank], padding[rank:])

    @property
    def channel_axis(self) -> int:
        return self.layout.index("C")

    @property
    def spatial_axes(self) -> list[int]:
        return [self.layout.index(name) for name in self.names]

    @property
    def channels_last(self) -> bool:
        return self.layout == f"N{self.names}C"


def channels_last(call: ir.Call, *operands: Value, padded: bool = False) -> Value:
    """Rebuilds a convolution or pool on channels-last operands, with filters as HWIO.

    `padded` says that the image already includes the padding.
    """
    window = Window.of(call)
    make, layout = getattr(relax.op.nn, op_name(call).removeprefix("nn.")), f"N{window.names}C"
    padding = (0,) * 2 * len(window.size) if padded else window.before + window.after
    options = {"strides": window.strides, "padding": padding, "dilation": window.dilation}
    if op_name(call) in POOLS:
        return make(*operands, window.size, count_include_pad=True, layout=layout, **options)
    layouts = {"data_layout": layout, "kernel_layout": f"{window.names}IO"}
    return make(
        *operands, groups=call.attrs.groups, out_dtype=str(call.ty.dtype), **layouts, **options
    )


def gemm_like(call: ir.Call, a: Value, b: Value, dtype: str, padded: bool = False) -> Value:
    """Rebuilds a matmul or convolution on other operands, with `dtype` as its accumulator."""
    if op_name(call) == "matmul":
        return relax.op.matmul(a, b, dtype)
    names = "strides padding dilation groups data_layout kernel_layout out_layout"
    options = {name: getattr(call.attrs, name) for name in names.split()}
    options |= {"padding": 0} if padded else {}
    return getattr(relax.op.nn, op_name(call).removeprefix("nn."))(a, b, **options, out_dtype=dtype)
