"""Finds, checks and memory-maps the external data files that hold an ONNX model's weights.

This module imports neither ONNX nor TVM, so that a cached model's files can be found without them.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import ExportError

if TYPE_CHECKING:
    import onnx

Stamp = tuple[int, int, int]  # a file's inode, size and modification time


def damaged(tensor: onnx.TensorProto, cause: str) -> ExportError:
    return ExportError(f"tensor '{tensor.name}' {cause}", hints="export the model again")


def _stamp(file: Path) -> Stamp | None:
    try:
        status = file.stat()
    except (OSError, ValueError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def locate(path: Path | None, location: str, name: str = "") -> Path:
    """Returns the file that `location` names, for the tensor `name` of the model at `path`."""
    if path is None:
        problem = f"is in the external data file {location}, which was not loaded"
        hint = "pass the path of the model instead of a ModelProto"
        raise ExportError(f"tensor '{name}' {problem}", hints=hint)
    folder = path.parent.resolve()
    file = Path(os.path.realpath(folder / location.replace("\0", "")))
    # In a download cache, the model and its data are both links into one other folder.
    beside_model = file.parent == path.resolve().parent
    if not (file.is_relative_to(folder) or beside_model):
        message = f"tensor '{name}' names external data outside the model's folder: {location}"
        hint = "keep the data beside the model, and name it by a relative path"
        raise ExportError(message, where=str(path), hints=hint)
    if not os.path.isfile(file):
        message = f"the external data file {location} is missing"
        hint = f"the weights are kept in a separate file: put it in {folder}"
        raise ExportError(message, where=str(path), hints=hint)
    return file


def stamps(files: Iterable[Path]) -> dict[Path, Stamp | None]:
    """Records the state of each file."""
    return {file: _stamp(file) for file in files}


def check_unchanged(earlier: dict[Path, Stamp | None]) -> None:
    """Raises an error if a file's size or modification time differs from what `stamps` recorded."""
    for file, stamp in earlier.items():
        now = _stamp(file)
        if not (now and stamp) or now[1:] != stamp[1:]:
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
    """The external data of one model. `path` is the model's file, if it came from one."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._files: dict[Path, _Mapping] = {}

    def reader(self, tensor: onnx.TensorProto, length: int) -> Callable[[], np.ndarray]:
        """Validates a tensor's entry, and returns a function that reads its `length` bytes."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        file = locate(self._path, entries.get("location", ""), tensor.name)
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
            message = f"the external data file {entries['location']} {problem}"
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
