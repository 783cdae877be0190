"""Finds, checks and memory-maps the external data files that hold an ONNX model's weights.

This module imports neither ONNX nor TVM, so that a cached model's files can be found without them.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import ExportError

if TYPE_CHECKING:
    import onnx

Stamp = tuple[int, int, int]  # a file's inode, size and modification time
FOLDER_ENTRY = "session.model_external_initializers_file_folder_path"  # ONNX Runtime's name
_HASH = re.compile("[0-9a-f]{40}|[0-9a-f]{64}")


def damaged(tensor: onnx.TensorProto, cause: str) -> ExportError:
    return ExportError(f"tensor '{tensor.name}' {cause}", hints="export the model again")


def _stamp(file: Path) -> Stamp | None:
    try:
        status = file.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class DataFolder:
    """The folder that a model's external data is named from, and the model's file if it has one."""

    folder: Path
    model: Path | None = None

    @staticmethod
    def of(model: Path | None) -> DataFolder | None:
        return DataFolder(model.parent, model) if model else None

    def locate(self, location: str, name: str = "") -> Path:
        """Returns the file that `location` names, for the tensor `name`."""
        folder, where = self.folder.resolve(), str(self.model or self.folder)
        named = folder / location.replace("\0", "")
        file = Path(os.path.realpath(named))
        climbs = not Path(os.path.normpath(named)).is_relative_to(folder)
        if climbs or not (file.is_relative_to(folder) or self._is_download(file)):
            message = f"tensor '{name}' names external data outside the model's folder: {location}"
            hint = "keep the data beside the model, and name it by a relative path"
            raise ExportError(message, where=where, hints=hint)
        if not os.path.isfile(file):
            message = f"the external data file {location} is missing"
            hint = f"the weights are kept in a separate file: put it in {folder}"
            raise ExportError(message, where=where, hints=hint)
        return file

    def _is_download(self, file: Path) -> bool:
        """Tests whether `file`, which a link leads to, is in the download cache of the model.

        The Hugging Face Hub's cache links `REPO/snapshots/REVISION/NAME` to `REPO/blobs/HASH`,
        which may in turn link to `blobs/HA/HASH` in a store that all repositories share.
        """
        store = _shared_store(file)
        if self.model:
            model = self.model.resolve()
            if file.parent == model.parent or (store and store == _shared_store(model)):
                return True
        snapshots = (x for x in self.folder.resolve().parents if x.name == "snapshots")
        return bool(_HASH.fullmatch(file.name)) and any(
            file.parent == repository / "blobs" or store == repository.parent / "blobs"
            for repository in (x.parent for x in snapshots if "--" in x.parent.name)
        )


def _shared_store(file: Path) -> Path | None:
    """Returns the Hub's shared blob store, if `file` is one of its blobs."""
    store = file.parent.parent
    is_blob = _HASH.fullmatch(file.name) and file.parent.name == file.name[:2]
    return store if is_blob and store.name == "blobs" else None


def stamps(files: Iterable[Path]) -> dict[Path, Stamp | None]:
    """Records the state of each file."""
    return {file: _stamp(file) for file in files}


def check_unchanged(earlier: dict[Path, Stamp | None]) -> None:
    """Raises an error if a file's size or modification time differs from what `stamps` recorded."""
    for file, stamp in earlier.items():
        now = _stamp(file)
        if (now and now[1:]) != (stamp and stamp[1:]):
            raise _changed(file)


def _changed(file: Path) -> ExportError:
    message = f"the external data file {file.name} has changed since the model was read"
    return ExportError(message, where=str(file), hints="read the model again")


def _sha1(data: np.ndarray) -> str:
    import hashlib

    return hashlib.sha1(data.data).hexdigest()


class _Mapping:
    """A memory-mapped data file, whose bytes are read only when a weight is needed."""

    def __init__(self, file: Path) -> None:
        self._file, self._stamp = file, _stamp(file)
        try:
            data = np.memmap(file, mode="r") if file.stat().st_size else np.empty(0, np.uint8)
        except OSError as error:
            message = f"the external data file {file.name} cannot be read: {error.strerror}"
            raise ExportError(message, where=str(file), hints="check its permissions") from None
        self._data = np.asarray(data)
        found = filetypes.placeholder(file) if data.size else None
        if found:
            message = f"the external data file {file.name} is {found.description}"
            raise ExportError(message, where=str(file), hints=found.hint)
        self._digest = ""

    def data(self) -> np.ndarray:
        """Returns the bytes. A write to the file would show through them, so it is an error."""
        now = _stamp(self._file)
        # Removing or replacing the file leaves the mapping intact.
        if now and self._stamp and now[0] == self._stamp[0] and now != self._stamp:
            raise _changed(self._file)
        return self._data

    def digest(self) -> str:
        self._digest = self._digest or _sha1(self.data())
        return self._digest


class ExternalData:
    """The external data of one model. A model that came from no file may have no `folder`."""

    def __init__(self, folder: DataFolder | None) -> None:
        self._folder = folder
        self._files: dict[Path, _Mapping] = {}

    def reader(self, tensor: onnx.TensorProto, length: int) -> Callable[[], np.ndarray]:
        """Validates a tensor's entry, and returns a function that reads its `length` bytes."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        if self._folder is None:
            problem = f"is in the external data file {location}, which was not loaded"
            hint = "pass the path of the model instead of a ModelProto or bytes"
            other = f"or name the folder in a session's config entry {FOLDER_ENTRY}"
            raise ExportError(f"tensor '{tensor.name}' {problem}", hints=[hint, other])
        file = self._folder.locate(location, tensor.name)
        try:
            offset, stated = int(entries.get("offset", 0)), int(entries.get("length", length))
        except ValueError:
            raise damaged(tensor, "has an offset or a length that is not a number") from None
        if offset < 0 or stated != length:
            raise damaged(tensor, f"needs {length} bytes, not {stated} at offset {offset}")
        if file not in self._files:
            self._files[file] = _Mapping(file)
        mapping, end = self._files[file], offset + length

        def refusal(problem: str) -> ExportError:
            message = f"the external data file {location} {problem}"
            return ExportError(message, where=str(file), hints="export or download the model again")

        size, is_whole_file = mapping.data().size, not {"offset", "length"} & entries.keys()
        if end > size or (is_whole_file and end < size):
            fault = "too long" if end < size else "truncated" if size else "empty"
            raise refusal(f"is {fault}: tensor '{tensor.name}' ends at byte {end:,} of {size:,}")
        # ONNX defines the checksum over the whole file, but some writers hash only the tensor.
        if (checksum := entries.get("checksum", "").lower()) and checksum != mapping.digest():
            own = _sha1(mapping.data()[offset:end])
            if checksum != own:
                raise refusal(f"does not match the checksum of tensor '{tensor.name}'")
        return lambda: mapping.data()[offset:end]
