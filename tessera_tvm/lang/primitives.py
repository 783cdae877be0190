"""Operators that the language itself needs, whatever the user writes."""

from __future__ import annotations

from typing import Any

import torch
from tvm import te

from tessera_tvm.frontends.ops import narrow
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.ir import builder, ops
from tessera_tvm.lang import axis_rules, dtypes
from tessera_tvm.lang.operators import Spec, defined, primitive, torch_dtype


def _same(x: Spec, **_: Any) -> Spec:
    return x


@primitive(_same, gradient_passes=True, axes=axis_rules.linear)
def identity(x: Any) -> Any:
    return x


@primitive(_same, is_constant=True, axes=axis_rules.elementwise)
def stop_gradient(x: Any) -> Any:
    return x


@primitive(_same, gradient_passes=True, axes=axis_rules.elementwise)
def stored(x: Any) -> Any:
    """A copy in memory, through which no pass can see."""

    def copy(source: Any) -> Any:
        return te.compute(source.shape, lambda *at: source(*at), "stored")

    if isinstance(x, Complex):
        return x.map(stored.function)
    is_bfloat16 = builder.dtype(x) == "bfloat16"  # which TVM's code generator cannot hold
    bits = builder.compute("stored", copy, ops.bitcast(x, "uint16") if is_bfloat16 else x)
    return ops.bitcast(bits, "bfloat16") if is_bfloat16 else bits


@primitive(lambda x, dtype: Spec(dtype, x.shape), gradient_passes=True, axes=axis_rules.elementwise)
def fp8(x: Any, dtype: str) -> Any:
    """From or to an 8-bit float, whose values a program holds as float32."""
    return narrow.decode(narrow.convert(x, dtype, saturate=False)) if dtype in dtypes.FP8 else x


@axis_rules.divided(axis_rules.elementwise)
@defined
def astype(x: Any, dtype: str) -> Any:
    drops_imaginary = x.is_complex() and dtypes.KINDS[dtype] in (dtypes.INTEGER, dtypes.FLOAT)
    return (x.real if drops_imaginary else x).to(torch_dtype(dtype))


@axis_rules.divided(axis_rules.linear)
@defined
def add(a: Any, b: Any) -> Any:
    return a + b


@axis_rules.divided(axis_rules.elementwise)
@defined
def full(shape: tuple[Any, ...], value: int, dtype: str) -> Any:
    return torch.full(shape, value, dtype=torch_dtype(dtype))


@axis_rules.divided(axis_rules.stacking)
@defined
def stack(*parts: torch.Tensor, axis: int) -> torch.Tensor:
    return torch.stack(parts, axis)
