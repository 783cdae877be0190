"""Turns the tensors stored in a model into weights, without holding a second copy of their data."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from onnx import numpy_helper

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import ExportError
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.onnx import raw_data
from tessera_tvm.frontends.onnx.dtypes import bit_width, dtype_name, storage_dtype
from tessera_tvm.frontends.onnx.external_data import DataFolder, ExternalData, damaged
from tessera_tvm.frontends.ops import narrow
from tessera_tvm.ir import builder
from tessera_tvm.ir.types import Value
from tessera_tvm.ir.weights import Weight

MAX_ELEMENTS = 2**38
MAX_RANK = 32
_SMALL = 1 << 14
_LFS_START = b"version https://git-lfs"


def check_size(name: str, sizes: Sequence[int]) -> None:
    if len(sizes) > MAX_RANK or min(sizes, default=0) < 0 or math.prod(sizes) > MAX_ELEMENTS:
        raise ExportError(
            f"tensor '{name}' has the impossible shape {tuple(sizes[: MAX_RANK + 1])}",
            hints=f"a tensor may have up to {MAX_RANK} axes and {MAX_ELEMENTS:,} elements",
        )


def byte_length(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * bit_width(dtype_name(tensor.data_type)) // 8)


def _check_raw_data(tensor: onnx.TensorProto, data: bytes | memoryview, length: int) -> None:
    """Checks the data's length, and that `onnx.load` did not read it from a Git LFS pointer."""
    if 8 <= len(data) <= filetypes.START_BYTES and _LFS_START.startswith(data[: len(_LFS_START)]):
        message = f"tensor '{tensor.name}' was read from {filetypes.LFS_POINTER.description}"
        raise ExportError(message, hints=filetypes.LFS_POINTER.hint)
    if len(data) != length:
        raise damaged(tensor, f"holds {len(data)} bytes and needs {length}")


class TensorReader:
    """Reads the tensors of one model. `folder` and `contents` are as for `import_onnx`."""

    def __init__(self, folder: DataFolder | None, contents: memoryview | None) -> None:
        self._external, self._contents = ExternalData(folder), contents

    def value(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Value:
        """Adds the tensor to the open builder as a constant."""
        if isinstance(tensor, onnx.SparseTensorProto):
            header, weight = tensor.values, self._sparse(tensor)
        else:
            header, weight = tensor, self._dense(tensor)
        name = header.name or "constant"
        if math.prod(weight.shape) <= _SMALL:
            value = builder.constant(weight.array(), name)
        else:
            value = builder.current().weight(weight, name)
        return narrow.tagged(value, dtype_name(header.data_type))

    def _dense(self, tensor: onnx.TensorProto) -> Weight:
        sizes, dtype = tuple(tensor.dims), dtype_name(tensor.data_type)
        check_size(tensor.name, sizes)
        bits, stored, length = bit_width(dtype), storage_dtype(dtype), byte_length(tensor)

        def decode(data: np.ndarray) -> np.ndarray:
            if bits < 8:
                return _unpack(data, bits)[: math.prod(sizes)].reshape(sizes)
            return data.view(numpy_dtype(stored)).reshape(sizes)

        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            read = self._external.reader(tensor, length)
            return Weight(sizes, stored, lambda: decode(read()))
        if (view := raw_data.find(tensor, self._contents)) is not None:
            _check_raw_data(tensor, view, length)
            return Weight(sizes, stored, lambda: decode(np.frombuffer(view, np.uint8)))
        if tensor.HasField("raw_data"):
            _check_raw_data(tensor, tensor.raw_data, length)
            # Protobuf copies the bytes at each access, so they are fetched only when they are used.
            return Weight(sizes, stored, lambda: decode(np.frombuffer(tensor.raw_data, np.uint8)))
        try:
            return Weight.of(numpy_helper.to_array(tensor).view(numpy_dtype(stored)))
        except ValueError:
            raise damaged(tensor, f"has too few or too many values for shape {sizes}") from None

    def _sparse(self, tensor: onnx.SparseTensorProto) -> Weight:
        sizes = tuple(tensor.dims)
        check_size(tensor.values.name, sizes)
        values, indices = self._dense(tensor.values).array(), self._dense(tensor.indices).array()
        limits = math.prod(sizes) if indices.ndim == 1 else np.array(sizes)
        if len(indices) != len(values) or np.any(indices < 0) or np.any(indices >= limits):
            raise damaged(tensor.values, "has sparse indices that do not fit it")

        def make() -> np.ndarray:
            dense = np.zeros(sizes, values.dtype)
            offsets = indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, sizes)
            dense.flat[offsets] = values
            return dense

        return Weight(sizes, values.dtype.name, make)


def _unpack(data: np.ndarray, bits: int) -> np.ndarray:
    """Unpacks a stream of `bits`-wide elements, lowest bits first, into one byte each."""
    if 8 % bits == 0:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return ((data[:, None] >> shifts) & (2**bits - 1)).ravel()
    stream = np.unpackbits(data, bitorder="little")
    elements = stream[: stream.size // bits * bits].reshape(-1, bits)
    return np.packbits(elements, axis=1, bitorder="little").ravel()
