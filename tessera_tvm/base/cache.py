"""The keyed store on disk behind the caches of object files and of whole models.

Entries are private to their owner and written atomically. A cache never fails a compilation: an
entry that is damaged, or cannot be written, only means that its work is done again.
"""

import contextlib
import hashlib
import os
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import BinaryIO, TypeVar

from tessera_tvm.base import PACKAGE, privacy
from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.base.files import atomic_write
from tessera_tvm.base.logging import LOG

_Entry = TypeVar("_Entry")


@cache
def _compiler_version() -> str:
    """Returns a digest of every source file in the package, with TVM's and NumPy's versions."""
    digest = hashlib.sha256()
    for folder, children, names in os.walk(PACKAGE, followlinks=True):
        children[:] = sorted(set(children) - {"__pycache__"})
        for name in sorted(name for name in names if not name.startswith(".")):
            digest.update(Path(folder, name).read_bytes())
    return " ".join([digest.hexdigest(), *map(metadata.version, ("apache-tvm", "numpy"))])


def cache_key(*parts: object) -> str:
    """Returns a key that depends on the text of `parts` and on the compiler's own source."""
    return hashlib.sha256("\n".join(map(str, (_compiler_version(), *parts))).encode()).hexdigest()


@dataclass(frozen=True)
class DiskCache:
    """A folder that holds one file for each key, and evicts the least recently used."""

    folder: Callable[[], Path]
    max_bytes: int
    eviction_odds: float = 1.0  # the chance that a store checks the folder's size

    def find(self, key: str, read: Callable[[Path], _Entry]) -> _Entry | None:
        """Returns the entry for `key`, if it is sound. `read` raises ArtifactError if it is not."""
        if not os.path.exists(path := self.folder() / key):
            return None
        try:
            entry = read(path)
        except OSError as error:
            if isinstance(error, ArtifactError):
                LOG.warning("compiling again, since %s", error.message)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return entry

    def store(self, key: str, write: Callable[[BinaryIO], object]) -> None:
        folder = self.folder()
        try:
            privacy.make_folder(folder)
            with atomic_write(folder / key, durable=False, private=True) as file:
                write(file)
            if random.SystemRandom().random() < self.eviction_odds:
                self._evict()
        except OSError as error:
            LOG.debug("cannot write to the cache in %s: %s", folder, error)

    def _evict(self) -> None:
        files = [(path.stat(), path) for path in self.folder().glob(privacy.ENTRY_NAMES)]
        room = self.max_bytes
        for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime):
            if (room := room - status.st_size) < 0:
                path.unlink(missing_ok=True)
