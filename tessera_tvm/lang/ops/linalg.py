"""Matrix multiplication, einsum and Fourier transforms."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.lang import axis_rules, dims, dtypes
from tessera_tvm.lang.dtypes import COMPLEX, INTEGER, KINDS, NAMES, DTypeLike
from tessera_tvm.lang.errors import dtype_error
from tessera_tvm.lang.operands import as_tensor, axis_of, dtype_of, operator, promote
from tessera_tvm.lang.operators import Definition, define
from tessera_tvm.lang.ops.directives import hint
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast

_MATMUL = Definition(torch.matmul, axes=axis_rules.matmul)
_FFT = Definition(torch.fft.fft, "fft", axes=axis_rules.rowwise)
_IFFT = Definition(torch.fft.ifft, "ifft", axes=axis_rules.rowwise)


def _contract(
    definition: Definition, given: Sequence[object], accumulate: DTypeLike | None, **parameters: str
) -> Tensor:
    """Applies a matmul or an einsum with an accumulator of at least 32 bits."""
    tensors, dtype = promote(definition.name, list(map(as_tensor, given)), INTEGER)
    is_integer = KINDS[dtype] == INTEGER
    usual = dtype if numpy_dtype(dtype).itemsize >= 4 else "int32" if is_integer else "float32"
    asked = usual if accumulate is None else dtypes.canonical(accumulate)
    if (KINDS[asked] == INTEGER and not is_integer) or numpy_dtype(asked).itemsize < 4:
        message = f"{definition.name} of {NAMES[dtype]} cannot accumulate in {NAMES[asked]}"
        raise dtype_error(message, f'use "{NAMES[usual]}" or a wider dtype')
    accumulator = dtypes.promote(usual, asked)
    if dtype not in dtypes.HALVES or accumulator != "float32":  # which 16-bit kernels use anyway
        tensors = [cast(x, accumulator) for x in tensors]
    result = apply(definition, *tensors, **parameters)
    return result if is_integer else cast(result, dtype)


@operator
def matmul(
    a: TensorLike,
    b: TensorLike,
    tile_shape: Sequence[int] | None = None,
    accumulate: DTypeLike | None = None,
) -> Tensor:
    """Multiplies as NumPy does. Floats keep their dtype, and integers give the accumulator's.

    Args:
        tile_shape: The (M, N, K) that one CPU task or GPU block works on.
        accumulate: The narrowest dtype for the accumulator, which always has at least 32 bits.
    """
    with nullcontext() if tile_shape is None else hint(tile_shape=tile_shape):
        return _contract(_MATMUL, (a, b), accumulate)


@define(axes=axis_rules.einsum)
def _einsum(*operands: torch.Tensor, equation: str) -> torch.Tensor:
    return torch.einsum(equation, *operands).to(operands[0].dtype)


@operator
def einsum(equation: str, *operands: TensorLike, accumulate: DTypeLike | None = None) -> Tensor:
    return _contract(_einsum, operands, accumulate, equation=equation)


def _fourier(which: Definition, x: Tensor, n: dims.SizeLike | None, axis: int, norm: str) -> Tensor:
    if KINDS[dtype_of(x)] < COMPLEX:
        x = cast(x, "float64" if dtype_of(x) == "float64" else "float32")
    return apply(which, x, n=n if n is None else dims.as_size(n), dim=axis_of(x, axis), norm=norm)


@operator
def fft(x: TensorLike, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    """Transforms as NumPy does. The result is complex64, or complex128 for 64-bit floats."""
    return _fourier(_FFT, as_tensor(x), n, axis, norm)


@operator
def ifft(x: TensorLike, n: int | None = None, axis: int = -1, norm: str = "backward") -> Tensor:
    return _fourier(_IFFT, as_tensor(x), n, axis, norm)
