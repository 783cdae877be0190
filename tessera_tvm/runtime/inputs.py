"""Checks the tensors of a call against the signature, and finds their addresses and sizes.

The checks that also apply in C++ are defined in include/tessera_checks.def. This module gathers
the facts that they test, and handles what only Python has: strides, devices and plain numbers.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from tessera_tvm.base.errors import LaunchError, TesseraError
from tessera_tvm.base.shared_definitions import CHECKS, ErrorTemplate
from tessera_tvm.base.tensors import address_view, dtype_name, is_torch, numpy_dtype
from tessera_tvm.runtime.signature import Signature, SymbolicDim, TensorSpec, format_shape

if TYPE_CHECKING:
    import torch

# Maps a symbol to its value, and to the first input and axis that gave it.
Sizes = dict[str, tuple[int, str, int]]

_GPU_ALIGNMENT = 16  # the bytes of a kernel's widest access
_NOTHING = np.empty(1, np.complex128)  # an empty tensor points here, so that no pointer is null

_check_rank, _check_static_axis = CHECKS["check_rank"], CHECKS["check_static_axis"]
_check_symbolic_axis = CHECKS["check_symbolic_axis"]


class Input:
    """Checks the values that calls give for one flat input of a model."""

    def __init__(self, spec: TensorSpec, signature: Signature) -> None:
        self.spec = spec
        self.dtype = numpy_dtype(spec.dtype)
        self._symbols = {symbol.name: symbol for symbol in signature.symbols}
        self._axes = [(axis, dim) for axis, dim in enumerate(spec.shape) if dim is not None]
        # A shape that equals this needs no further check. It is None if a size can vary.
        self._static_shape = spec.shape if all(type(dim) is int for dim in spec.shape) else None
        self._torch_dtype: torch.dtype | None = None  # set once a tensor has passed the check

    def from_torch(
        self, tensor: torch.Tensor, sizes: Sizes, on_gpu: bool = False
    ) -> tuple[torch.Tensor, int]:
        """Returns a dense, aligned tensor with the same values, and its address."""
        alignment = self.dtype.itemsize
        if not tensor.is_cpu:
            if not (on_gpu and tensor.is_cuda):
                raise LaunchError(
                    f"input '{self.spec.name}' must be on the CPU, but it is on {tensor.device}",
                    code="E_LAUNCH_DEVICE_MISMATCH",
                    hints="move it with .cpu(), or compile the model for that device",
                )
            alignment = _GPU_ALIGNMENT
        if tensor.dtype is not self._torch_dtype:
            self._check_dtype(tensor)
            self._torch_dtype = tensor.dtype
        try:
            shape, address = tensor.shape, tensor.data_ptr()
        except RuntimeError:
            raise self._not_dense(tensor) from None
        if shape != self._static_shape:
            self._bind(shape, sizes)
        if not address:
            if tensor.numel():
                raise self._not_dense(tensor)
            return tensor, _NOTHING.ctypes.data
        if not tensor.is_contiguous() or tensor.is_neg() or address % alignment:
            layout = sys.modules["torch"].contiguous_format
            tensor = tensor.detach().clone(memory_format=layout).resolve_neg()
            address = tensor.data_ptr()
        return tensor, address

    def from_numpy(self, value: object, sizes: Sizes) -> tuple[np.ndarray, int]:
        """Does what `from_torch` does, for an array, a NumPy scalar or a Python number."""
        array = value if type(value) is np.ndarray else self._as_array(value)
        if array.dtype != self.dtype:
            self._check_dtype(array)
            array = array.astype(self.dtype, order="C")  # only the byte order differs
        if array.shape != self._static_shape:
            self._bind(array.shape, sizes)
        flags = array.flags
        if not (flags.c_contiguous and flags.aligned):
            array = array.copy()
        return array, array.ctypes.data

    def _as_array(self, value: object) -> np.ndarray:
        if isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
            return np.asarray(value)
        if hasattr(value, "is_symbolic") and hasattr(value, "numpy"):  # the language's lazy tensor
            return value.numpy()
        if isinstance(value, int | float) and not self.spec.shape:
            return self._from_number(value)
        raise self._wrong_type(type(value).__name__, "pass a NumPy array or a torch tensor")

    def _from_number(self, number: float) -> np.ndarray:
        name = self.spec.dtype
        if name == "bool" or isinstance(number, bool):
            fits = name == "bool" and isinstance(number, bool)
        else:
            fits = isinstance(number, int) or "float" in name
        if fits:
            with contextlib.suppress(OverflowError):
                return np.array(number, self.dtype)
        raise LaunchError(
            f"input '{self.spec.name}' must have dtype {name}, which cannot hold {number!r}",
            code="E_LAUNCH_INVALID_DTYPE",
        )

    def _check_dtype(self, tensor: np.ndarray | torch.Tensor) -> None:
        dtype, wanted = dtype_name(tensor), self.spec.dtype
        if error := CHECKS["check_dtype"](dtype, wanted):
            how = f".to(torch.{wanted})" if is_torch(tensor) else f'.astype("{wanted}")'
            raise error(name=self.spec.name, dtype=dtype, wanted=wanted, how=f" with {how}")

    def _bind(self, shape: Sequence[int], sizes: Sizes) -> None:
        """Checks a shape, and records in `sizes` the values that it gives to symbols."""
        spec = self.spec
        if error := _check_rank(len(shape), len(spec.shape)):
            raise self._wrong_shape(error, shape)
        for axis, dim in self._axes:
            if type(dim) is not SymbolicDim:
                if error := _check_static_axis(shape[axis], dim):
                    raise self._wrong_shape(error, shape)
                continue
            value, remainder = divmod(shape[axis] - dim.offset, dim.scale)
            first, first_name, first_axis = sizes.setdefault(dim.symbol, (value, spec.name, axis))
            symbol = self._symbols[dim.symbol]
            low, high = symbol.low, symbol.high
            if error := _check_symbolic_axis(value, remainder, first, low, high, high is not None):
                here = {"symbol": dim.symbol, "axis": axis, "value": value}
                earlier = {"first": first, "first_name": first_name, "first_axis": first_axis}
                raise self._wrong_shape(error, shape, low=low, high=high, **here, **earlier)

    def _wrong_shape(
        self, error: ErrorTemplate, shape: Sequence[int], **details: object
    ) -> TesseraError:
        wanted = format_shape(self.spec.shape)
        return error("", name=self.spec.name, wanted=wanted, shape=format_shape(shape), **details)

    def _not_dense(self, tensor: torch.Tensor) -> LaunchError:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        what = f"{type(tensor).__name__} ({kind}) without plain memory"
        return self._wrong_type(what, "pass an ordinary dense tensor")

    def _wrong_type(self, what: str, hint: str) -> LaunchError:
        wanted = f"{self.spec.dtype}{format_shape(self.spec.shape)}"
        return LaunchError(
            f"input '{self.spec.name}' must be a tensor of {wanted}, but it is a {what}",
            code="E_LAUNCH_INVALID_ARGUMENT",
            hints=hint,
        )


def check_modified_input(index: int, values: Sequence[object], specs: Sequence[TensorSpec]) -> None:
    """Refuses an input that the model modifies, if writing it back would differ from eager mode."""
    target = address_view(values[index])
    if not target.size:
        return
    others = (n for n in range(len(values)) if n != index)
    shared = [specs[n].name for n in others if np.shares_memory(target, address_view(values[n]))]
    axes = zip(target.shape, target.strides, strict=True)
    is_broadcast = any(size > 1 and not stride for size, stride in axes)
    if error := CHECKS["check_modified_input"](bool(shared), target.flags.writeable, is_broadcast):
        raise error(name=specs[index].name, other=shared[0] if shared else "")
