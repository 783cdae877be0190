"""Converts PyTorch's tensors, dtypes and layouts to those of NumPy and Relax."""

from collections.abc import Hashable, Sequence
from typing import TypeGuard

import numpy as np
import torch

from tessera_tvm.base.tensors import address_view, numpy_dtype, to_torch
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.internals import example_size
from tessera_tvm.runtime import layouts

NUMBER_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}

_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64"
_DTYPES = {getattr(torch, name): name for name in _NAMES.split()}


def dtype_name(dtype: torch.dtype) -> str:
    if dtype not in _DTYPES:
        raise Unsupported(f"for {dtype}")
    return _DTYPES[dtype]


def require_plain(tensor: torch.Tensor) -> None:
    """Refuses a tensor unless it is a dense array of a dtype that Graph IR has."""
    dtype_name(tensor.dtype)
    if tensor.layout != torch.strided:
        raise Unsupported(f"for {tensor.layout}")


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Returns a tensor as an array, which shares its memory if that is on the CPU."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(numpy_dtype("bfloat16"))
    return tensor.numpy(force=True)


def is_plain(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a value is a strided tensor, and is not of a subclass, nested or quantized."""
    if type(value) is not torch.Tensor and type(value) is not torch.nn.Parameter:
        return False
    return value.layout == torch.strided and not (value.is_nested or value.is_quantized)


def has_array(value: object) -> TypeGuard[torch.Tensor]:
    """Whether a value is a tensor whose elements `to_numpy` can give."""
    if not is_plain(value) or value.is_meta:
        return False
    return value.dtype in _DTYPES or value.dtype in (torch.complex64, torch.complex128)


def plain_number(value: object) -> object:
    """Returns a zero of the Python type that a symbolic number has, and any other value as is."""
    return NUMBER_TYPES[type(value)]() if type(value) in NUMBER_TYPES else value


def memory_key(x: torch.Tensor) -> Hashable:
    """Returns a key that two real tensors share only if they read the same memory the same way."""
    return x.data_ptr(), x.dtype, x.shape, x.stride(), x.is_conj(), x.is_neg()


def as_tensor(value: object) -> object:
    """Converts an array to a tensor, and returns any other value as it is."""
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = np.asarray(value)
    is_viewable = array.flags.writeable and min(array.strides, default=0) >= 0
    return to_torch(array if is_viewable else array.copy())


def as_example(value: object) -> object:
    """Copies a tensor or an array to a new tensor, and returns any other value as it is.

    Export would otherwise take one tensor that is passed twice to be one input.
    """
    value = as_tensor(value)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.detach().clone()
    return value


def layout_of(tensor: torch.Tensor) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Returns the order and the steps of a `Layout`, at the sizes that were traced."""
    sides = tensor.shape, tensor.stride()
    return layouts.describe(*([example_size(n) for n in side] for side in sides))


def strided_like(example: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Makes an uninitialized tensor of the given shape, with the example's layout."""
    strides = layouts.strides(*layout_of(example), shape)
    return torch.empty_strided(shape, strides, dtype=example.dtype, device=example.device)


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two real tensors share the memory of any element."""
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr() or a.is_meta:
        return False
    return np.shares_memory(address_view(a), address_view(b))
