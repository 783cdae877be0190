"""PyTorch's tensors on a GPU. Its ROCm build calls them CUDA tensors too."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import Any

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import is_torch, numpy_dtype
from tessera_tvm.runtime.gpu.driver import Gpu
from tessera_tvm.runtime.signature import TensorSpec


def is_on_gpu(value: Any) -> bool:
    return is_torch(value) and value.is_cuda


def common_device(values: Sequence[Any], specs: Sequence[TensorSpec], skip: Any) -> int | None:
    """The GPU that a call's tensors are on; None if all are on the host. Scalars may stay there."""
    given = [
        (spec, x) for n, (spec, x) in enumerate(zip(specs, values, strict=True)) if n not in skip
    ]
    leader, first = next(((spec, x) for spec, x in given if is_on_gpu(x)), (None, None))
    if leader is None or first is None:
        return None
    for spec, value in given:
        if value.device != first.device if is_on_gpu(value) else spec.shape:
            place = value.device if is_torch(value) else "cpu"
            raise mismatch(
                f"input '{spec.name}' is on {place}, but '{leader.name}' is on {first.device}"
            )
    return first.device.index


def mismatch(message: str, hint: str = "move it with x.to(device)") -> LaunchError:
    return LaunchError(message, code="E_LAUNCH_DEVICE_MISMATCH", hints=hint)


def default_device() -> int:
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


def current_stream(ordinal: int) -> int:
    return sys.modules["torch"].cuda.current_stream(ordinal).cuda_stream


def empty(gpu: Gpu, spec: TensorSpec, shape: tuple[int, ...]) -> Any:
    """From PyTorch's allocator, so that it is ordered on the current stream like any result."""
    torch = sys.modules["torch"]
    if not hasattr(torch, spec.dtype):
        raise LaunchError(
            f"a result has dtype {spec.dtype}, which torch lacks",
            code="E_LAUNCH_INVALID_DTYPE",
            hints="call the model with NumPy arrays",
        )
    size = math.prod(shape) * numpy_dtype(spec.dtype).itemsize
    try:
        if size < 1 << 62:
            return torch.empty(
                shape, dtype=getattr(torch, spec.dtype), device=f"cuda:{gpu.ordinal}"
            )
    except torch.OutOfMemoryError:
        pass
    raise gpu.out_of_memory(size, f"output '{spec.name}'")
