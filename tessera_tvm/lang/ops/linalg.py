"""Matrix products and Fourier transforms."""

from __future__ import annotations

from typing import Any

import torch

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.lang import dims, dtypes
from tessera_tvm.lang.axis_rules import contraction, divided, product, rows
from tessera_tvm.lang.dtypes import COMPLEX, INTEGER, KINDS, NAMES
from tessera_tvm.lang.operands import alike, as_tensor, axis_of, dtype_of, operator
from tessera_tvm.lang.operators import Definition, defined
from tessera_tvm.lang.ops.directives import hint
from tessera_tvm.lang.tensors import Tensor, apply, cast


def _product(definition: Definition, operands: Any, accumulate: Any, **parameters: Any) -> Tensor:
    tensors, dtype = alike(definition.name, list(map(as_tensor, operands)), INTEGER)
    is_integer = KINDS[dtype] == INTEGER
    least = "int32" if is_integer else "float32"
    usual = dtype if numpy_dtype(dtype).itemsize >= 4 else least
    sums = usual if accumulate is None else dtypes.named(accumulate)
    if (KINDS[sums] == INTEGER and not is_integer) or numpy_dtype(sums).itemsize < 4:
        message = f"{definition.name} of {NAMES[dtype]} cannot accumulate in {NAMES[sums]}"
        raise dtypes.wrong_dtype(message, f'use "{NAMES[usual]}" or a wider dtype')
    sums = dtypes.promoted(usual, sums)
    if dtype not in dtypes.HALVES or sums != "float32":  # whose kernels sum in float32 as it is
        tensors = [cast(x, sums) for x in tensors]
    result = apply(definition, *tensors, **parameters)
    return result if is_integer else cast(result, dtype)


_MATMUL = defined(torch.matmul, axes=product)


@operator
def matmul(a: Any, b: Any, tile_shape: Any = None, accumulate: Any = None) -> Tensor:
    """As NumPy's. A product of floats keeps their dtype, and one of integers has its sums'.

    Args:
        tile_shape: The (rows, columns, depth) that a task or a GPU block works on.
        accumulate: The least dtype of the sums. They are never narrower than 32 bits.
    """
    if tile_shape is None:
        return _product(_MATMUL, (a, b), accumulate)
    with hint(tile_shape=tile_shape):
        return _product(_MATMUL, (a, b), accumulate)


@divided(contraction)
@defined
def _einsum(*operands: Any, equation: str) -> Any:
    return torch.einsum(equation, *operands).to(operands[0].dtype)


@operator
def einsum(equation: str, *operands: Any, accumulate: Any = None) -> Tensor:
    return _product(_einsum, operands, accumulate, equation=equation)


_FFT, _IFFT = defined(torch.fft.fft, "fft", axes=rows), defined(torch.fft.ifft, "ifft", axes=rows)


def _transform(definition: Definition, given: Any, n: Any, axis: int, norm: str) -> Tensor:
    x = as_tensor(given)
    if KINDS[dtype_of(x)] < COMPLEX:
        x = cast(x, "float64" if dtype_of(x) == "float64" else "float32")
    return apply(
        definition, x, n=n if n is None else dims.as_size(n), dim=axis_of(x, axis), norm=norm
    )


@operator
def fft(x: Any, n: Any = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """As NumPy's. The result is complex64, or complex128 from 64-bit parts."""
    return _transform(_FFT, x, n, axis, norm)


@operator
def ifft(x: Any, n: Any = None, axis: int = -1, norm: str = "backward") -> Tensor:
    return _transform(_IFFT, x, n, axis, norm)
