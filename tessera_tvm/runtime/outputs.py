"""Allocates the arrays that calls return, and reuses those that the caller has dropped."""

import math
import sys

import numpy as np

from tessera_tvm.base import config, errors
from tessera_tvm.base.shared_definitions import ERRORS
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.runtime.signature import TensorSpec, format_shape

_ALIGNMENT = 64


class _Buffer:
    """Aligned bytes. Every array or tensor that can reach them holds a reference to `memory`."""

    __slots__ = ("address", "memory", "offset", "size")

    def __init__(self, size: int) -> None:
        self.size = size
        self.memory = np.empty(size + _ALIGNMENT, np.uint8)
        start = self.memory.ctypes.data
        self.offset = -start % _ALIGNMENT
        self.address = start + self.offset

    def references(self) -> int:
        return sys.getrefcount(self.memory)


_UNUSED = _Buffer(0).references()


class OutputAllocator:
    """Allocates one output for one calling thread.

    Fresh memory costs a page fault for every page, which for a large result can rival the model's
    own time. So the last two buffers are kept, and one is reused once the caller has dropped every
    reference to it. One would not do: in `y = model(x)`, the previous `y` lives through the call.
    """

    def __init__(self, spec: TensorSpec) -> None:
        self.spec = spec
        self._dtype = numpy_dtype(spec.dtype)
        self._buffers: list[_Buffer] = []

    def allocate(self, shape: tuple[int, ...]) -> tuple[np.ndarray, int]:
        """Returns an uninitialised array that nothing else refers to, and its address."""
        size = math.prod(shape) * self._dtype.itemsize
        try:
            for buffer in self._buffers:
                if size <= buffer.size <= 2 * size and buffer.references() == _UNUSED:
                    break
            else:
                buffer = _Buffer(size)
                self._buffers = [buffer, *self._buffers[:1]]
            return np.ndarray(shape, self._dtype, buffer.memory, buffer.offset), buffer.address
        except (MemoryError, ValueError, OverflowError):
            what = f"output '{self.spec.name}' of shape {format_shape(shape)}"
            raise out_of_memory(size, what) from None


def out_of_memory(size: int, what: str, where: errors.Location | str = "") -> errors.TesseraError:
    what = f"{size:,} bytes for {what}, with {config.free_memory():,} free"
    return ERRORS["out_of_memory"](where, what=what)
