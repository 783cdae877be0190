"""Names data by its contents, at about the speed of memory. Hashing releases the GIL."""

from __future__ import annotations

from typing import TYPE_CHECKING

import xxhash

if TYPE_CHECKING:
    import numpy as np


def digest(data: bytes | bytearray | memoryview) -> str:
    """Returns the 128-bit XXH3 hash of a contiguous buffer, as 32 hexadecimal digits."""
    return xxhash.xxh3_128(data).hexdigest()  # the one-shot functions may hold the GIL


def array_digest(array: np.ndarray) -> str:
    """Hashes an array's dtype, shape and values. The order in memory makes no difference."""
    state = xxhash.xxh3_128(f"{array.dtype.name} {array.dtype.str} {array.shape}".encode())
    if array.dtype.hasobject:
        state.update(repr(array.tolist()).encode())
    elif array.nbytes:
        state.update(array.ravel().view("uint8").data)
    return state.hexdigest()
