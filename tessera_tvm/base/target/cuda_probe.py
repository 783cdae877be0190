"""Asks NVIDIA's driver about a GPU. It also runs as a script, so it imports nothing of Tessera."""

import ctypes
import sys

# The major and minor compute capability, the multiprocessors, and a block's most shared memory.
ATTRIBUTES = 75, 76, 16, 97


def attributes(driver: ctypes.CDLL, ordinal: int) -> list[int]:
    """Returns the values of `ATTRIBUTES`, or none if there is no such GPU or CUDA has not begun."""
    device, values = ctypes.c_int(), [ctypes.c_int() for _ in ATTRIBUTES]
    failed = driver.cuDeviceGet(ctypes.byref(device), ordinal) or any(
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        for value, number in zip(values, ATTRIBUTES, strict=True)
    )
    return [] if failed else [value.value for value in values]


if __name__ == "__main__":
    library = ctypes.CDLL(sys.argv[1])
    library.cuInit(0)
    print(*attributes(library, int(sys.argv[2])))
