"""Keeps object files on disk, for all models and processes to share. It does not import TVM."""

import hashlib
from collections.abc import Callable
from pathlib import Path

from tessera_tvm.base import config
from tessera_tvm.base.cache import DiskCache
from tessera_tvm.base.errors import ArtifactError

_OBJECTS = DiskCache(config.kernel_folder, 512 << 20, eviction_odds=1 / 256)


def cached_object(key: str | None, build: Callable[[], bytes]) -> bytes:
    """Returns the object file that is stored under `key`, or else builds and stores it.

    Without a key, the cache takes no part.
    """
    if key is None or config.is_set("TESSERA_DISABLE_CACHE"):
        return build()
    if stored := _OBJECTS.find(key, _read_checked):
        return stored
    contents = build()
    _OBJECTS.store(key, lambda file: file.write(_checksum(key, contents) + contents))
    return contents


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def _read_checked(path: Path) -> bytes:
    stored = path.read_bytes()
    if stored[:32] != _checksum(path.name, stored[32:]):
        raise ArtifactError(f"{path} is damaged")
    return stored[32:]
