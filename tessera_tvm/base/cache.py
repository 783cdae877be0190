"""The keyed store of object files on disk, and what it shares with the cache of whole models.

Entries are private to their owner and written atomically. A cache never fails a compilation: an
entry that is damaged, or cannot be written, only means that its work is done again.
"""

import contextlib
import os
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import BinaryIO, TypeVar

import xxhash

from tessera_tvm.base import PACKAGE, hashing, privacy
from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.base.files import atomic_write
from tessera_tvm.base.logging import LOG

_Entry = TypeVar("_Entry")


# The libraries that take part in compiling: the name of each one's module and distribution.
_LIBRARIES = {"tvm": "apache_tvm", "tvm_ffi": "apache_tvm_ffi"}
_LIBRARIES |= {name: name for name in ("ml_dtypes", "numpy", "onnx", "torch")}
_ABANDONED_SECONDS = 3600  # a temporary file of this age was left by a process that was killed


def _library_versions() -> list[str]:
    """Lists the libraries' metadata folders, which is far quicker than `importlib.metadata`."""
    versions, list_folder = [], cache(os.listdir)
    for module, distribution in _LIBRARIES.items():
        with contextlib.suppress(OSError, ValueError):  # it need not be installed
            if (spec := find_spec(module)) and spec.origin:
                names = list_folder(Path(spec.origin).parents[1])
                found = sorted(x for x in names if x.startswith(f"{distribution}-"))
                versions += found or [f"{spec.origin} {os.stat(spec.origin).st_mtime_ns}"]
    return versions


@cache
def compiler_version() -> str:
    """Returns a digest of the package's source and its libraries' versions. None is imported."""
    state = xxhash.xxh3_128(repr(_library_versions()).encode())
    for folder, children, names in os.walk(PACKAGE, followlinks=True):
        children[:] = sorted(set(children) - {"__pycache__"})
        for name in sorted(name for name in names if not name.startswith(".")):
            with open(f"{folder}/{name}", "rb", buffering=0) as source:
                state.update(source.read())
    return state.hexdigest()


def cache_key(*parts: object) -> str:
    """Returns a key that depends on the text of `parts` and on the compiler's own source."""
    text = "\n".join(map(str, parts))
    return hashing.digest(text.encode(errors="surrogatepass")) + compiler_version()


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
            if os.urandom(1)[0] < 256 * self.eviction_odds:
                evict(folder, self.max_bytes)
        except OSError as error:
            LOG.debug("cannot write to the cache in %s: %s", folder, error)


def evict(folder: Path, max_bytes: int, spared: Container[Path] = ()) -> None:
    """Removes a cache's least recently used files, but for the `spared`, until the rest fit."""
    files: list[tuple[Path, os.stat_result]] = []
    for pattern in (privacy.ENTRY_NAMES, privacy.BLOB_NAMES, privacy.TEMPORARY_NAMES):
        for path in folder.glob(pattern):
            with contextlib.suppress(FileNotFoundError):  # another process has removed it
                status = path.stat()
                if pattern != privacy.TEMPORARY_NAMES:
                    files.append((path, status))
                elif status.st_mtime < time.time() - _ABANDONED_SECONDS:
                    path.unlink()
    room = max_bytes
    for path, status in sorted(files, key=lambda x: (x[0] not in spared, -x[1].st_mtime)):
        if (room := room - status.st_size) < 0 and path not in spared:
            path.unlink(missing_ok=True)
