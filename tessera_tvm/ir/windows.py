"""The geometry of convolutions and pools, whatever their rank and layout."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from tvm import relax

from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.types import Value, type_shape

CONVOLUTIONS = ("nn.conv1d", "nn.conv2d", "nn.conv3d")
POOLS = tuple(f"nn.{kind}_pool{rank}d" for kind in ("max", "avg") for rank in (1, 2, 3))


@dataclass(frozen=True)
class Window:
    layout: str
    names: str  # of the spatial axes, in the order of the fields below
    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @staticmethod
    def of(call: Any) -> Window:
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


def channels_last(call: Any, *operands: Value, padded: bool = False) -> Value:
    """A convolution or pool like `call` on channels-last operands (filters as HWIO).

    With `padded`, the image already includes the padding.
    """
    window = Window.of(call)
    make, layout = getattr(relax.op.nn, op_name(call).removeprefix("nn.")), f"N{window.names}C"
    padding = (0,) * 2 * len(window.size) if padded else window.before + window.after
    options: dict[str, Any] = {
        "strides": window.strides,
        "padding": padding,
        "dilation": window.dilation,
    }
    if op_name(call) in POOLS:
        return make(*operands, window.size, count_include_pad=True, layout=layout, **options)
    layouts = {"data_layout": layout, "kernel_layout": f"{window.names}IO"}
    options["out_dtype"] = str(call.ty.dtype)
    return make(*operands, groups=call.attrs.groups, **layouts, **options)


def gemm_like(call: Any, a: Value, b: Value, dtype: str, padded: bool = False) -> Value:
    """A matmul or convolution like `call`, of other operands, whose sums are of `dtype`."""
    if op_name(call) == "matmul":
        return relax.op.matmul(a, b, dtype)
    names = "strides padding dilation groups data_layout kernel_layout out_layout"
    options = {name: getattr(call.attrs, name) for name in names.split()} | (
        {"padding": 0} if padded else {}
    )
    return getattr(relax.op.nn, op_name(call).removeprefix("nn."))(a, b, **options, out_dtype=dtype)
