"""Checks the tensors of a call against the signature, and finds their memory and sizes."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from tessera_tvm.base.errors import LaunchError
from tessera_tvm.base.tensors import address_view, dtype_name, is_torch, numpy_dtype
from tessera_tvm.runtime.signature import Signature, Symbol, SymbolicDim, TensorSpec

Sizes = dict[str, tuple[int, str, int]]  # a symbol's value, and the input and axis that gave it

_GPU_ALIGNMENT = 16  # of the widest access
_NOTHING = np.empty(1, np.complex128)  # where an empty tensor points, so that no pointer is null


def format_shape(shape: Sequence[int | SymbolicDim | None]) -> str:
    """A shape as the user reads it: [batch, 2*length+1, 3], with ? for what the model works out."""
    return f"[{', '.join(map(_format_dim, shape))}]"


def format_spec(spec: TensorSpec) -> str:
    return f"{spec.name}: {spec.dtype}{format_shape(spec.shape)}"


def _format_dim(dim: int | SymbolicDim | None) -> str:
    if not isinstance(dim, SymbolicDim):
        return "?" if dim is None else str(dim)
    scale = f"{dim.scale}*" if dim.scale != 1 else ""
    return f"{scale}{dim.symbol}{dim.offset:+}" if dim.offset else f"{scale}{dim.symbol}"


class Input:
    """One flat input of a model."""

    def __init__(self, spec: TensorSpec, signature: Signature) -> None:
        self.spec = spec
        self.dtype = numpy_dtype(spec.dtype)
        self._symbols = {symbol.name: symbol for symbol in signature.symbols}
        # With a symbolic size this equals no shape, so that every shape is looked into.
        self._static_shape = spec.shape if all(type(dim) is int for dim in spec.shape) else None
        self._torch_dtype = None

    def from_torch(self, tensor: Any, sizes: Sizes, on_gpu: bool = False) -> tuple[Any, int]:
        """A dense, aligned tensor of the same values, and its address."""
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

    def from_numpy(self, value: Any, sizes: Sizes) -> tuple[np.ndarray, int]:
        """As `from_torch`, for an array, a NumPy scalar or a Python number."""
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

    def _as_array(self, value: Any) -> np.ndarray:
        if isinstance(value, np.ndarray | np.generic) and not hasattr(value, "mask"):
            return np.asarray(value)
        if hasattr(value, "is_symbolic"):  # a tensor of the language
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
        try:
            if fits:
                return np.array(number, self.dtype)
        except OverflowError:
            pass
        raise LaunchError(
            f"input '{self.spec.name}' must have dtype {name}, which cannot hold {number!r}",
            code="E_LAUNCH_INVALID_DTYPE",
        )

    def _check_dtype(self, tensor: Any) -> None:
        name, wanted = dtype_name(tensor), self.spec.dtype
        if name != wanted:
            convert = f".to(torch.{wanted})" if is_torch(tensor) else f'.astype("{wanted}")'
            raise LaunchError(
                f"input '{self.spec.name}' must have dtype {wanted}, but it has {name}",
                code="E_LAUNCH_INVALID_DTYPE",
                hints=f"convert it with {convert}, or compile the model for {name}",
            )

    def _bind(self, shape: Sequence[int], sizes: Sizes) -> None:
        """Check a shape, and enter the values that it gives to symbols."""
        if len(shape) != len(self.spec.shape):
            raise self._wrong_shape(shape)
        for axis, dim in enumerate(self.spec.shape):
            if not isinstance(dim, SymbolicDim):
                if dim is not None and dim != shape[axis]:
                    raise self._wrong_shape(shape)
                continue
            value, rest = divmod(shape[axis] - dim.offset, dim.scale)
            if rest:
                raise self._wrong_shape(shape, f"no whole {dim.symbol} fits axis {axis}")
            known, source, source_axis = sizes.setdefault(dim.symbol, (value, self.spec.name, axis))
            if value != known:
                other = f"axis {source_axis} of '{source}' makes it {known}"
                raise self._wrong_shape(
                    shape, f"axis {axis} makes {dim.symbol} {value}, and {other}"
                )
            symbol = self._symbols[dim.symbol]
            if value < symbol.low or (symbol.high is not None and value > symbol.high):
                raise self._out_of_range(shape, symbol, value)

    def _out_of_range(self, shape: Sequence[int], symbol: Symbol, value: int) -> LaunchError:
        low, high = symbol.low, symbol.high
        allowed = f"at least {low}" if high is None else f"from {low} to {high}"
        error = self._wrong_shape(shape, f"{symbol.name} must be {allowed}, not {value}")
        error.hints.append(f"compile the model with a wider range for {symbol.name}")
        return error

    def _wrong_shape(self, shape: Sequence[int], reason: str = "") -> LaunchError:
        message = (
            f"input '{self.spec.name}' must have shape {format_shape(self.spec.shape)}, "
            f"but it has {format_shape(shape)}"
        )
        if reason:
            return LaunchError(f"{message}: {reason}")
        return LaunchError(message, hints="to accept several sizes, compile with dynamic_shapes")

    def _not_dense(self, tensor: Any) -> LaunchError:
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


def check_overwritable(index: int, values: Sequence[Any], specs: Sequence[TensorSpec]) -> None:
    """Refuse an input that the model modifies, if writing it back would not do what eager does."""
    target = address_view(values[index])
    if not target.size:
        return
    others = (other for other in range(len(values)) if other != index)
    shared = next((i for i in others if np.shares_memory(target, address_view(values[i]))), None)
    if shared is not None:
        problem = f"shares memory with input '{specs[shared].name}'"
    elif not target.flags.writeable:
        problem = "is read-only"
    elif any(
        size > 1 and not step for size, step in zip(target.shape, target.strides, strict=True)
    ):
        problem = "is broadcast, so its elements share memory"
    else:
        return
    raise LaunchError(
        f"the model modifies input '{specs[index].name}' in place, but it {problem}",
        code="E_LAUNCH_BAD_LAYOUT",
        hints="pass a copy",
    )
