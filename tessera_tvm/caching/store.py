"""The folder that holds compiled models, as small JSON notes and blobs named by their contents.

Every file is written whole or not at all, and checked when it is read. So no lock is needed, and a
kill, a full disk or another process can cause a miss but never a wrong hit.
"""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import xxhash

from tessera_tvm.base import config, hashing, privacy
from tessera_tvm.base.cache import evict
from tessera_tvm.base.errors import ArtifactError
from tessera_tvm.base.files import atomic_write
from tessera_tvm.base.logging import LOG

Json = Any
Pieces = Sequence[memoryview]  # a blob's bytes, which may lie in several places in memory

# A blob that has never been read counts as this much older, so that a run of models which are
# compiled only once cannot evict those in use. Its model's note outlasts it, and so can show later
# that the model was wanted again.
_UNUSED_SECONDS = 24 * 3600
_MAX_OPEN_FILES = 128


def _digest(pieces: Pieces) -> str:
    state = xxhash.xxh3_128()
    for piece in pieces:
        state.update(piece)
    return state.hexdigest()


def _damaged(path: Path) -> ArtifactError:
    """Removes a damaged file, so that it is written again, and returns the error to raise."""
    with contextlib.suppress(OSError):
        path.unlink()
    return ArtifactError(f"{path} is damaged")


def _touch(path: Path) -> None:
    with contextlib.suppress(OSError):  # a cache may be read-only
        os.utime(path)


class Store:
    """The cache's folder, as it is configured when the store is created."""

    def __init__(self) -> None:
        self.folder, self.max_bytes = config.model_folder().absolute(), config.cache_bytes()
        self.is_reused = False  # whether the blobs to be added are those of an evicted model
        self._written: set[Path] = set()
        self._unnamed: list[Path] = []  # written, but not yet in the folder
        self._open_files = contextlib.ExitStack()
        self._lock = threading.Lock()  # several threads may add blobs

    def note(self, key: str) -> Json | None:
        """Returns the note that is stored under `key`, or None if there is no sound one."""
        path = self.folder / key
        try:
            checksum, _, text = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != hashing.digest(key.encode() + text).encode():
            LOG.warning("compiling again, since %s", _damaged(path).message)
            return None
        _touch(path)
        return json.loads(text)

    def add_note(self, key: str, note: Json) -> None:
        """Stores a note, once the blobs that were added before it are in the folder."""
        text = json.dumps(note).encode()
        self._publish()
        self._write(key, [hashing.digest(key.encode() + text).encode(), b"\n", text])
        self._publish()

    def try_add_note(self, key: str, note: Json) -> None:
        """Stores a note that only saves time, unless the folder cannot be written."""
        with contextlib.suppress(OSError, TypeError):  # a text that is not UTF-8 is bytes
            privacy.make_folder(self.folder)
            self.add_note(key, note)

    def read_blob(self, name: str, into: Pieces) -> None:
        """Fills `into` with a blob. Raises ArtifactError if it is damaged, or another OSError."""
        path = self._blob_path(name)
        with open(path, "rb") as file:
            is_whole = all(file.readinto(piece) == len(piece) for piece in into)
        if not is_whole or _digest(into) != name:
            raise _damaged(path)
        _touch(path)

    def add_blob(self, pieces: Pieces) -> str:
        """Stores a blob unless the folder has it already, and returns its name."""
        path = self._blob_path(name := _digest(pieces))
        try:
            is_stored = path.stat().st_size == sum(map(len, pieces))
        except FileNotFoundError:
            is_stored = False
        if is_stored:
            _touch(path)
        elif path not in self._written:
            self._write(path.name, pieces)
        return name

    def undo(self) -> None:
        """Removes the files that this store has written, so that a full disk gets its room back."""
        with contextlib.suppress(OSError):
            self._open_files.close()
        for path in self._written:
            with contextlib.suppress(OSError):
                path.unlink()

    def make_room(self) -> None:
        """Evicts the least recently used files, other than this store's, down to the size limit."""
        evict(self.folder, self.max_bytes, spared=self._written)

    def _blob_path(self, name: str) -> Path:
        return self.folder / f"{name}.blob"

    def _write(self, name: str, pieces: Iterable[bytes | memoryview]) -> None:
        with contextlib.ExitStack() as stack:
            path = self.folder / name
            file = stack.enter_context(atomic_write(path, durable=False, private=True))
            file.writelines(pieces)
            file.flush()
            with self._lock:
                self._open_files.push(stack.pop_all())
                self._written.add(path)
                self._unnamed.append(path)
                if len(self._unnamed) == _MAX_OPEN_FILES:
                    self._publish()

    def _publish(self) -> None:
        """Gives the written files their names.

        They get them together, since a trickle of new files would trip up a program that deletes
        the folder as soon as its model is compiled.
        """
        self._open_files.close()
        while self._unnamed:
            if (path := self._unnamed.pop()).suffix == ".blob" and not self.is_reused:
                with contextlib.suppress(OSError):
                    os.utime(path, (time.time() - _UNUSED_SECONDS,) * 2)
