"""Converts between NumPy arrays and torch tensors, without ever importing torch itself."""

from __future__ import annotations

import functools
import sys
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import numpy as np

from tessera_tvm.base.errors import LaunchError

if TYPE_CHECKING:
    import torch

Array = TypeVar("Array", np.ndarray, "torch.Tensor")


@functools.cache
def numpy_dtype(name: str) -> np.dtype:
    """Looks a dtype up in NumPy, or else in ml_dtypes."""
    if hasattr(np, name):
        return np.dtype(name)
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name))


def is_torch(value: object) -> TypeGuard[torch.Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def dtype_name(tensor: np.ndarray | np.generic | torch.Tensor) -> str:
    """Returns the name of an array's or a tensor's dtype, whatever its byte order."""
    dtype = tensor.dtype
    return dtype.name if isinstance(dtype, np.dtype) else str(dtype).removeprefix("torch.")


def current_gpu() -> int:
    """Returns PyTorch's current GPU, or 0 if PyTorch has used none."""
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


def torch_dtype(name: str) -> torch.dtype:
    """Returns the dtype in which a result goes to a caller that passed torch tensors."""
    if not hasattr(sys.modules["torch"], name):
        raise LaunchError(
            f"a result has dtype {name}, which torch lacks",
            code="E_LAUNCH_INVALID_DTYPE",
            hints="call the model with NumPy arrays",
        )
    return getattr(sys.modules["torch"], name)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Returns a tensor that shares the array's memory."""
    torch = sys.modules["torch"]
    if array.dtype.isbuiltin != 2:  # 2 marks a dtype from outside NumPy
        return torch.from_numpy(array)
    dtype = torch_dtype(array.dtype.name)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)


def to_numpy(value: object) -> np.ndarray:
    """Returns a tensor, an array or a number as an array, and copies it only if it has to."""
    if not is_torch(value):
        return np.asarray(value)
    dtype = numpy_dtype(dtype_name(value))
    if dtype.isbuiltin != 2:
        return value.numpy(force=True)
    bits = getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}")
    return value.detach().resolve_neg().view(bits).numpy(force=True).view(dtype)


def as_pairs(value: object) -> Any:
    """Views a complex tensor as real, with its two parts on a new last axis. Others stay as is."""
    if is_torch(value):
        is_complex = value.is_complex()
        return sys.modules["torch"].view_as_real(value.resolve_conj()) if is_complex else value
    array = np.asarray(value)
    return array[..., None].view(array.real.dtype) if array.dtype.kind == "c" else array


def as_complex(pairs: Array) -> Array:
    if isinstance(pairs, np.ndarray):
        parts = pairs.astype("float32") if pairs.itemsize < 4 else pairs  # NumPy has no complex32
        return parts.view(f"c{2 * parts.itemsize}")[..., 0]
    return sys.modules["torch"].view_as_complex(pairs)


def address_view(value: object) -> np.ndarray:
    """Returns an array at a value's addresses, to test for overlap. It may not be readable."""
    if not is_torch(value) or value.is_cpu or not value.numel():
        return to_numpy(value)
    size = value.element_size()
    layout = {"shape": tuple(value.shape), "strides": tuple(size * n for n in value.stride())}
    interface = {"version": 3, "typestr": f"|V{size}", "data": (value.data_ptr(), False), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
