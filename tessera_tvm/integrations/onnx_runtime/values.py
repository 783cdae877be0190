"""`OrtValue`, ONNX Runtime's handle on a tensor, which here holds a NumPy array."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tessera_tvm.base.options import require
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.integrations.onnx_feeds import Value, invalid_argument
from tessera_tvm.integrations.onnx_runtime.exceptions import catchable

# By ONNX's code for an element type: its name in ONNX and in NumPy.
ELEMENT_TYPES = {
    1: ("float", "float32"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("double", "float64"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    16: ("bfloat16", "bfloat16"),
    17: ("float8e4m3fn", "float8_e4m3fn"),
    18: ("float8e4m3fnuz", "float8_e4m3fnuz"),
    19: ("float8e5m2", "float8_e5m2"),
    20: ("float8e5m2fnuz", "float8_e5m2fnuz"),
}
_CODES = {name: code for code, (_, name) in ELEMENT_TYPES.items()}
ElementType = int | DTypeLike


def dtype_of(element_type: ElementType | None) -> np.dtype:
    """Returns the dtype that a NumPy type or one of ONNX's codes stands for."""
    if isinstance(element_type, int):
        name = ELEMENT_TYPES.get(element_type, ("", ""))[1]
    else:
        try:
            name = "" if element_type is None else np.dtype(element_type).name
        except TypeError:
            name = ""
    hint = "give a NumPy type of real numbers or bools, or its code in onnx.TensorProto"
    require(name in _CODES, "element_type", element_type, hint)
    return numpy_dtype(name)


def checked_shape(shape: Sequence[int] | None) -> tuple[int, ...]:
    sizes = tuple(shape) if isinstance(shape, Sequence | np.ndarray) else (-1,)
    is_valid = all(isinstance(size, int | np.integer) and size >= 0 for size in sizes)
    require(is_valid, "shape", shape, "give a list of whole numbers, 0 or more")
    return tuple(map(int, sizes))


def check_device(device_type: str) -> None:
    hint = 'a session runs on "cpu"; tessera_tvm.compile has targets for GPUs'
    require(str(device_type).lower() == "cpu", "device_type", device_type, hint)


def unwrapped(value: object) -> object:
    """Returns what an `OrtValue` holds, or any other value as it is."""
    return value._value if isinstance(value, OrtValue) else value


class OrtValue:
    """A tensor in this CPU's memory. A session's result may also be a sequence, or absent."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @classmethod
    @catchable
    def ortvalue_from_numpy(
        cls, numpy_obj: ArrayLike, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Wraps an array, and shares its memory if it is contiguous."""
        check_device(device_type)
        array = np.asarray(numpy_obj, order="C")
        dtype_of(array.dtype)
        return cls(array)

    @classmethod
    @catchable
    def ortvalue_from_numpy_with_onnx_type(
        cls, data: np.ndarray, onnx_element_type: int
    ) -> OrtValue:
        """Wraps an array whose bits are those of another element type of the same size."""
        dtype, hint = dtype_of(onnx_element_type), f"give a type of the size of {data.dtype}"
        require(dtype.itemsize == data.itemsize, "onnx_element_type", onnx_element_type, hint)
        return cls(np.asarray(data, order="C").view(dtype))

    @classmethod
    @catchable
    def ortvalue_from_shape_and_type(
        cls,
        shape: Sequence[int],
        element_type: ElementType,
        device_type: str = "cpu",
        device_id: int = 0,
        vendor_id: int = -1,
    ) -> OrtValue:
        """Allocates a tensor of zeros."""
        check_device(device_type)
        return cls(np.zeros(checked_shape(shape), dtype_of(element_type)))

    @classmethod
    @catchable
    def from_dlpack(cls, data: Any) -> OrtValue:
        """Shares the memory of a contiguous tensor of another library."""
        hint = "give a contiguous tensor on the CPU, of a dtype that NumPy has"
        try:
            array = np.from_dlpack(data)
        except (AttributeError, BufferError, RuntimeError, TypeError) as error:
            raise invalid_argument(f"the tensor cannot be shared: {error}", "data", hint) from None
        if not array.flags.c_contiguous:
            raise invalid_argument("the tensor is not contiguous", "data", hint)
        return cls(array)

    @catchable
    def numpy(self) -> np.ndarray:
        """Returns the tensor, without a copy."""
        if not isinstance(self._value, np.ndarray):
            problem = f"the value is {'absent' if self._value is None else 'a sequence'}"
            raise invalid_argument(problem, "OrtValue", "InferenceSession.run returns any value")
        return self._value

    @catchable
    def update_inplace(self, data: ArrayLike) -> None:
        """Overwrites the tensor with as many elements of its dtype, so that bindings see them."""
        target, source = self.numpy(), np.asarray(data)
        if (source.dtype, source.size) != (target.dtype, target.size):
            wanted, found = (f"{x.dtype}{list(x.shape)}" for x in (target, source))
            problem = f"the value is {wanted}, but the new data is {found}"
            raise invalid_argument(problem, "data", "make a new OrtValue")
        if not target.flags.writeable:
            raise invalid_argument("the value is read-only", "OrtValue", "wrap a writable array")
        np.copyto(target, source.reshape(target.shape))

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def data_type(self) -> str:
        """Returns the type as ONNX writes it, such as "tensor(float)"."""
        if isinstance(self._value, list) and self._value:
            return f"seq({OrtValue(self._value[0]).data_type()})"
        return f"tensor({ELEMENT_TYPES[self.element_type()][0]})"

    @catchable
    def element_type(self) -> int:
        """Returns the element type's code in `onnx.TensorProto`."""
        return _CODES[dtype_of(self.numpy().dtype).name]

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self._value is not None

    def is_tensor(self) -> bool:
        return isinstance(self._value, np.ndarray)

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return isinstance(self._value, list)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> object:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.numpy().__dlpack_device__()
