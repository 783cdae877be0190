"""PyTorch's tensors and dtypes, as NumPy and Relax know them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tessera_tvm.base.tensors import address_view, numpy_dtype, to_torch
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.runtime import layouts

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
_DTYPES = {getattr(torch, name): name for name in _NAMES.split()}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPES:
        raise Unsupported(f"for {dtype}")
    return _DTYPES[dtype]


def require_plain(tensor: torch.Tensor) -> None:
    """Refuse a tensor that is not a dense array of a dtype that Graph IR has."""
    dtype_name(tensor.dtype)
    if tensor.layout != torch.strided:
        raise Unsupported(f"for {tensor.layout}")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """An array that shares the memory of a CPU tensor."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy(force=True)


def is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether a value is a tensor with memory of the usual kind."""
    is_usual = type(value) in (torch.Tensor, torch.nn.Parameter)
    return (
        is_usual and value.layout == torch.strided and not (value.is_nested or value.is_quantized)
    )


def as_tensor(value: Any) -> Any:
    """A tensor for an array; anything else as it is."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    is_viewable = array.flags.writeable and min(array.strides, default=0) >= 0
    return to_torch(array if is_viewable else array.copy())


def as_example(value: Any) -> Any:
    """A fresh tensor for a tensor or an array; anything else as it is.

    Export would otherwise take one tensor that is passed twice to be one input.
    """
    value = as_tensor(value)
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value.detach().clone() if is_dense else value


def layout_of(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The order and the steps of a `Layout`, at the sizes that a fake tensor was traced at."""
    sides = tensor.shape, tensor.stride()
    return layouts.describe(*([optimization_hint(n, 2) for n in side] for side in sides))


def strided_like(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A real tensor of any shape with the example's layout. Its values mean nothing."""
    strides = layouts.strides(*layout_of(example), shape)
    return torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two real tensors have an element in the same place."""
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr() or a.is_meta:
        return False
    return np.shares_memory(address_view(a), address_view(b))
