"""Handles PyTorch tensors on a GPU. PyTorch's ROCm build also calls them CUDA tensors."""

from __future__ import annotations

import math
import sys
from collections.abc import Container, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeGuard

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import is_torch, torch_dtype
from tessera_tvm.runtime.gpu.driver import Gpu
from tessera_tvm.runtime.signature import TensorSpec

if TYPE_CHECKING:
    from torch import Tensor


def is_on_gpu(value: object) -> TypeGuard[Tensor]:
    return is_torch(value) and value.is_cuda


def common_device(
    values: Sequence[object], specs: Sequence[TensorSpec], skip: Container[int]
) -> int | None:
    """Returns the one GPU that a call's tensors are on, or None. Scalars may stay on the host."""
    given = [(specs[n], value) for n, value in enumerate(values) if n not in skip]
    first = next(((spec.name, value.device) for spec, value in given if is_on_gpu(value)), None)
    if first is None:
        return None
    name, device = first
    for spec, value in given:
        if value.device != device if is_on_gpu(value) else spec.shape:
            place = value.device if is_torch(value) else "cpu"
            raise mismatch(f"input '{spec.name}' is on {place}, but '{name}' is on {device}")
    return device.index


def mismatch(message: str, hint: str = "move it with x.to(device)") -> LaunchError:
    return LaunchError(message, code="E_LAUNCH_DEVICE_MISMATCH", hints=hint)


def current_stream(ordinal: int) -> int:
    return sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream


def empty(gpu: Gpu, spec: TensorSpec, shape: tuple[int, ...]) -> Tensor:
    """Allocates an output from PyTorch, so that it is ordered on the current stream as usual."""
    torch, dtype = sys.modules["torch"], torch_dtype(spec.dtype)
    size = math.prod(shape) * dtype.itemsize
    if size < 1 << 62:
        with suppress(torch.OutOfMemoryError):
            return torch.empty(shape, dtype=dtype, device=f"cuda:{gpu.ordinal}")
    raise gpu.out_of_memory(size, f"output '{spec.name}'")
