"""Identifies a model's file by its contents, since a change may keep its size and its time."""

from pathlib import Path

from tessera_tvm.base import hashing
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.caching.keys import Uncached
from tessera_tvm.runtime import snapshots

_CHUNK = 8 << 20


def contents_digest(contents: memoryview) -> str:
    """Hashes a buffer of bytes in chunks, on all cores."""
    chunks = (contents[start : start + _CHUNK] for start in range(0, len(contents), _CHUNK))
    return hashing.digest(" ".join(parallel_map(hashing.digest, chunks)).encode())


def file_digest(path: Path) -> str:
    """Hashes a regular file without copying it."""
    try:
        with open(path, "rb") as file:
            return contents_digest(snapshots.mapped(file) if file.read(1) else memoryview(b""))
    except OSError as error:
        raise Uncached(f"{path} cannot be read: {error.strerror}") from None
