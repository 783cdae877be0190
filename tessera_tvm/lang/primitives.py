"""Operators that the language itself inserts, for casts, assignments and gradients."""

from __future__ import annotations

from collections.abc import Callable

import torch
from tvm import te

from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.ir import builder, ops
from tessera_tvm.ir.types import Value
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.axis_rules import elementwise, linear, stacking
from tessera_tvm.lang.operators import Definition, Spec, define
from tessera_tvm.lang.sharded import Mesh, Sharding

KEEPS_LAYOUT = "a tensor keeps its layout when overwritten"  # the reason shown for a collective


def _first(x: Value | Spec, *_: object, **__: object) -> Value | Spec:
    """Serves both as the body and as the type rule of an operator that changes no value."""
    return x


identity = Definition(_first, "identity", _first, passes_gradient=True, axes=linear, takes_fp8=True)
stop_gradient = Definition(
    _first, "stop_gradient", _first, stops_gradient=True, axes=elementwise, takes_fp8=True
)


@define(infer=_first, passes_gradient=True, axes=elementwise)
def stored(x: Value) -> Value:
    """Copies a value to memory. No pass fuses, merges or simplifies across the copy."""

    def copy(source: te.Tensor) -> te.Tensor:
        return te.compute(source.shape, lambda *at: source(*at), "stored")

    if isinstance(x, Complex):
        return x.map(stored.function)
    is_bfloat16 = builder.dtype(x) == "bfloat16"  # TVM's code generator crashes on such a buffer
    bits = builder.compute("stored", copy, ops.bitcast(x, "uint16") if is_bfloat16 else x)
    return ops.bitcast(bits, "bfloat16") if is_bfloat16 else bits


def _with_dtype(x: Spec, dtype: str) -> Spec:
    return Spec(dtype, x.shape)


@define(infer=_with_dtype, passes_gradient=True, axes=elementwise, takes_fp8=True)
def fp8(x: Value, dtype: str) -> Value:
    """Converts from or to an 8-bit float, whose values a program holds as float32."""
    return narrow.decode(narrow.convert(x, dtype, saturate=False)) if dtype in dtypes.FP8 else x


@define(axes=elementwise)
def astype(x: torch.Tensor, dtype: str) -> torch.Tensor:
    drops_imaginary = x.is_complex() and dtypes.KINDS[dtype] in (dtypes.INTEGER, dtypes.FLOAT)
    return (x.real if drops_imaginary else x).to(dtypes.torch_dtype(dtype))


add = Definition(torch.add, axes=linear)


@define(axes=elementwise)
def full(shape: dims.Shape, value: int, dtype: str) -> torch.Tensor:
    return torch.full(shape, value, dtype=dtypes.torch_dtype(dtype))


@define(axes=stacking)
def stack(*parts: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.stack(parts, axis)


def sharding_constraint(rule: Callable[..., Sharding]) -> Definition:
    """Defines an operator that changes no value, and asks for the sharding that `rule` gives."""
    reason = {"reason": "a gradient has the sharding of its tensor"}
    return Definition(
        _first,
        "shard",
        _first,
        transpose=lambda _: (reshard_like, reason),
        constraint=rule,
        takes_fp8=True,
    )


@sharding_constraint
def reshard(spec: Spec, own: Sharding, mesh: Mesh, sharding: Sharding, reason: str) -> Sharding:
    return sharding


@sharding_constraint
def reshard_like(spec: Spec, own: Sharding, other: Sharding, reason: str) -> Sharding:
    """Asks for the sharding of the second operand, whose values are not read."""
    return other.reduced
