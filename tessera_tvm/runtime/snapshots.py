"""A file's contents in memory: a private copy that no write can reach, or a shared mapping."""

from __future__ import annotations

import errno
import io
import mmap
import shutil
import tempfile

from tessera_tvm.base import config
from tessera_tvm.base.errors import CompileError
from tessera_tvm.runtime.artifact import allocate_weights

_CHUNK = 8 << 20


def mapped(file: io.BufferedIOBase) -> memoryview:
    """The file's own pages, which other processes share and any write to the file changes."""
    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def in_memory(file: io.BufferedIOBase, size: int) -> memoryview:
    """A page-aligned copy of the first `size` bytes. It is shorter if the file has shrunk."""
    if size > (free := config.free_memory()):
        raise OSError(errno.ENOMEM, f"it needs {size:,} bytes of memory, with {free:,} free")
    try:
        memory = allocate_weights(size).data
    except CompileError as error:
        raise OSError(errno.ENOMEM, error.message) from error
    file.seek(0)
    return memory[: file.readinto(memory)].toreadonly()


def on_disk(file: io.BufferedIOBase, size: int) -> memoryview:
    """A copy in a nameless temporary file, of which only the pages in use take memory."""
    try:
        with tempfile.TemporaryFile(prefix="tessera-") as copy:
            file.seek(0)
            shutil.copyfileobj(file, copy, _CHUNK)
            copy.flush()
            return mapped(copy) if copy.tell() else memoryview(b"")
    except OSError:  # there is no writable temporary folder, or it is full
        return in_memory(file, size)
