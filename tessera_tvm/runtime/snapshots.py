"""Brings a file into memory, as a shared mapping or as a copy that later writes cannot affect."""

import errno
import io
import mmap

from tessera_tvm.base import config
from tessera_tvm.base.errors import CompileError
from tessera_tvm.runtime.artifact import allocate_weights

_CHUNK = 8 << 20


def mapped(file: io.BufferedIOBase) -> memoryview:
    """Maps the file itself. Processes share the pages, and a write to the file changes them."""
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def in_memory(file: io.BufferedIOBase, size: int) -> memoryview:
    """Copies the first `size` bytes to page-aligned memory, or fewer if the file has shrunk."""
    if size > (free := config.free_memory()):
        raise OSError(errno.ENOMEM, f"it needs {size:,} bytes of memory, with {free:,} free")
    try:
        memory = allocate_weights(size).data
    except CompileError as error:
        raise OSError(errno.ENOMEM, error.message) from error
    file.seek(0)
    return memory[: file.readinto(memory)].toreadonly()


def on_disk(file: io.BufferedIOBase, size: int) -> memoryview:
    """Maps a copy in an unnamed temporary file, so that only the pages in use take memory."""
    import shutil
    import tempfile

    try:
        with tempfile.TemporaryFile(prefix="tessera-") as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy, _CHUNK)
            copy.flush()
            return mapped(copy) if copy.tell() else memoryview(b"")
    except OSError:  # there is no writable temporary folder, or it is full
        return in_memory(file, size)
