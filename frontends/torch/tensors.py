"""PyTorch's tensors and dtypes, as NumPy and Relax know them."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.runtime.tensors import numpy_dtype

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


def as_example(value: Any) -> Any:
    """A fresh contiguous tensor for a tensor or an array; anything else as it is.

    Export would otherwise take one tensor that is passed twice to be one input.
    """
    if isinstance(value, np.ndarray | np.generic):
        array = np.array(value, order="C")
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(array)
    if isinstance(value, torch.Tensor) and value.layout == torch.strided:
        return value.detach().clone(memory_format=torch.contiguous_format)
    return value
