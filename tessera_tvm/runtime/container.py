"""Reads and writes the `.tessera` file, which docs/artifact.md describes."""

from __future__ import annotations

import contextlib
import dataclasses
import errno
import io
import json
import mmap
import os
import stat
import struct
import zlib
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import ArtifactError, TesseraError
from tessera_tvm.base.files import atomic_write, path_name
from tessera_tvm.base.shared_definitions import CONSTANTS, ERRORS
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.runtime import snapshots, variants
from tessera_tvm.runtime.artifact import LEVELS, Artifact, DeviceCode
from tessera_tvm.runtime.artifact import STORED_CLASSES as ARTIFACT_CLASSES
from tessera_tvm.runtime.signature import STORED_CLASSES as SIGNATURE_CLASSES
from tessera_tvm.runtime.signature import Signature

Header = dict[str, Any]  # parsed JSON

MAGIC = b"\x89TESSERA"
VERSION = CONSTANTS["newest_format"]  # a file is written in the oldest version that can hold it

# Magic, version, CRC-32 of all that follows the prefix, offset of the header, size of the file.
_PREFIX = struct.Struct("<8sIIQQ")
_WEIGHT_ALIGNMENT = CONSTANTS["weight_alignment"]
_CHUNK = 8 << 20
_VARIANTS_START = b'{"variants"'
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, RecursionError, zlib.error)
_DEVICE_FIELDS = ("vendor", "arch", "emulated", "replayable", "checks", "kernels")

# The dataclasses that a header may hold, each written as {"<class name>": [its fields]}.
_RECORDS = {cls.__name__: cls for cls in (*ARTIFACT_CLASSES, *SIGNATURE_CLASSES)}


def is_artifact(path: str | os.PathLike[str]) -> bool:
    """Returns whether a file starts as an artifact does, whatever its name."""
    return filetypes.identify_file(path) is filetypes.ARTIFACT


def write(artifact: Artifact, path: str | os.PathLike[str], durable: bool = True) -> None:
    with atomic_write(path, durable) as file:
        write_contents(artifact, file)


class _Sections:
    """Appends sections to a file, stores equal ones only once, and keeps a running checksum."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.checksum = file, 0
        self._written: list[tuple[int, bytes | memoryview]] = []

    def add(self, data: bytes | memoryview, alignment: int = 1) -> tuple[int, int]:
        """Returns the offset and the size of the section."""
        for offset, earlier in self._written:
            if not offset % alignment and variants.same_bytes(earlier, data):
                return offset, len(data)
        for part in (bytes(-self.file.tell() % alignment), data):
            self.file.write(part)
            self.checksum = zlib.crc32(part, self.checksum)
        self._written.append((offset := self.file.tell() - len(data), data))
        return offset, len(data)


def write_contents(artifact: Artifact, file: BinaryIO) -> None:
    file.seek(_PREFIX.size)
    sections = _Sections(file)
    parts = [_write_variant(variant, sections.add) for variant in variants.best_first(artifact)]
    header = {"variants": parts} if artifact.others else parts[0]
    offset, size = sections.add(json.dumps(header).encode())
    file.seek(0)
    file.write(_PREFIX.pack(MAGIC, _version_of(header), sections.checksum, offset, offset + size))


def _version_of(header: Header) -> int:
    if any("state_shapes" in variant for variant in header.get("variants", [header])):
        return 4
    return 3 if "variants" in header else 2 if "device" in header else 1


def _write_variant(artifact: Artifact, section: Callable[..., tuple[int, int]]) -> Header:
    header: Header = {
        "name": artifact.name,
        "signature": _encode(artifact.signature),
        "machine": _encode(artifact.machine),
        "sites": _encode(artifact.sites),
        "kernels": _encode(artifact.kernels),
        "numerics": artifact.numerics,
        "arena_bytes": int(artifact.arena_bytes),
        "library": section(artifact.library),
        "ir": {level: section(zlib.compress(artifact.ir(level).encode())) for level in LEVELS},
        "state": [section(value.tobytes()) for value in artifact.state],
        "weights": section(artifact.weights.data, _WEIGHT_ALIGNMENT),
    }
    signature = artifact.signature
    if signature.resizable or signature.assignments or signature.layouts:
        header["state_shapes"] = [value.shape for value in artifact.state]
    if artifact.generation:
        header["generation"] = artifact.generation
    if device := artifact.device:
        header["device"] = {
            **{key: _encode(getattr(device, key)) for key in _DEVICE_FIELDS},
            "binaries": [section(zlib.compress(binary)) for binary in device.binaries],
            "ptx": [section(zlib.compress(text)) for text in device.ptx],
        }
    return header


def read(path: str | os.PathLike[str], shared: bool = False) -> Artifact:
    """Verifies the whole file, and returns an artifact that later changes to it cannot affect.

    With `shared`, the weights are mapped from the file instead of being copied.
    """
    name = path_name(path)
    try:
        if not stat.S_ISREG(os.stat(name).st_mode):
            raise OSError("it is not a regular file" + " but a folder" * os.path.isdir(name))
        with open(name, "rb") as file:
            return read_contents(file, name, shared)
    except ArtifactError:
        raise
    except OSError as error:
        failure = ERRORS["unreadable"]
        if error.errno == errno.ENOMEM:
            hint = "free some memory, or load it with mmap=True"
            failure = dataclasses.replace(failure, code="E_OOM", hint=hint)
        raise failure(name, path=name, reason=error.strerror or error) from error


def read_contents(file: io.BufferedIOBase, name: str, shared: bool = False) -> Artifact:
    start = file.read(filetypes.START_BYTES)
    size = file.seek(0, os.SEEK_END)
    _, _, header_offset = _check_prefix(start, size, name)
    if shared:
        contents = snapshots.mapped(file)
    elif _has_variants(file, min(header_offset, size)):  # all but one will stay unused
        contents = snapshots.on_disk(file, size)
    else:
        contents = snapshots.in_memory(file, size)
    # The copy is what gets checked, since the file may have changed while it was read.
    start = bytes(contents[: filetypes.START_BYTES])
    version, checksum, header_offset = _check_prefix(start, len(contents), name)
    if _checksum(contents) != checksum:
        raise _damaged(name, "its checksum does not match")
    try:
        # The checksum leaves out the prefix, so the header has to agree with that.
        if contents[header_offset] != ord("{"):
            raise ValueError("the header is not where the prefix says")
        header = json.loads(bytes(contents[header_offset:]))
        if version != _version_of(header):
            raise _damaged(name, f"its contents are not of format version {version}")
        return variants.choose([_parse(contents, x) for x in header.get("variants", [header])])
    except _MALFORMED as error:
        raise _damaged(name, "its header cannot be read") from error


def _has_variants(file: io.BufferedIOBase, header_offset: int) -> bool:
    file.seek(header_offset)
    return file.read(len(_VARIANTS_START)) == _VARIANTS_START


def _checksum(contents: memoryview) -> int:
    """Returns the CRC-32. Mapped pages are released once read, so unused ones take no memory."""
    checksum = 0
    for start in range(0, len(contents), _CHUNK):
        checksum = zlib.crc32(contents[start or _PREFIX.size : start + _CHUNK], checksum)
        if isinstance(contents.obj, mmap.mmap):
            with contextlib.suppress(OSError):  # a process may have locked its memory
                contents.obj.madvise(mmap.MADV_DONTNEED, start, _CHUNK)
    return checksum


def _check_prefix(start: bytes, length: int, name: str) -> tuple[int, int, int]:
    """Returns the version, the checksum and the header's offset of a file of `length` bytes."""
    if not start:
        raise _damaged(name, "it is empty")
    if not MAGIC.startswith(start[: len(MAGIC)]):
        raise _foreign(name, filetypes.identify(start))
    if len(start) < _PREFIX.size:
        raise _damaged(name, f"it is truncated to {len(start)} bytes")
    _, version, checksum, header_offset, size = _PREFIX.unpack_from(start)
    if not 1 <= version <= VERSION:
        raise ERRORS["unknown_version"](name, path=name, version=version, newest=VERSION)
    if length != size:
        fault = "truncated" if length < size else "too long"
        raise _damaged(name, f"it is {fault}, with {length:,} bytes in place of {size:,}")
    return version, checksum, header_offset


def _foreign(name: str, found: filetypes.FileType | None) -> ArtifactError:
    kind = f": it is {found.description}" if found else ""
    hint = "if it is an ONNX or PyTorch model, pass it to compile rather than load"
    if found and found.is_placeholder:
        hint = found.hint
    return ArtifactError(f"{name} is not a Tessera artifact{kind}", where=name, hints=hint)


def _parse(contents: memoryview, header: Header) -> Artifact:
    def section(place: list[int]) -> memoryview:
        offset, size = place
        if not 0 <= offset <= offset + size <= len(contents):
            raise ValueError("a section lies outside the file")
        return contents[offset : offset + size]

    if header["weights"][0] % _WEIGHT_ALIGNMENT:
        raise ValueError("the weights are not aligned")
    signature = _decode(header["signature"])
    state_specs = [signature.inputs[index] for index, _ in signature.state]
    shapes = header.get("state_shapes") or [spec.shape for spec in state_specs]
    texts = {level: bytes(section(header["ir"][level])) for level in LEVELS}
    if device := header.get("device"):
        code = (
            tuple(zlib.decompress(section(x)) for x in device[key]) for key in ("binaries", "ptx")
        )
        device = DeviceCode(*(_decode(device[key]) for key in _DEVICE_FIELDS), *code)
    return Artifact(
        name=header["name"],
        kernels=_decode(header.get("kernels", [])),
        numerics=header.get("numerics", "fast"),
        generation=dict(header.get("generation", {})),
        signature=signature,
        library=bytes(section(header["library"])),
        weights=np.frombuffer(section(header["weights"]), np.uint8),
        state=tuple(
            np.frombuffer(bytes(section(place)), numpy_dtype(spec.dtype)).reshape(shape)
            for spec, place, shape in zip(state_specs, header["state"], shapes, strict=True)
        ),
        arena_bytes=header["arena_bytes"],
        sites=_decode(header["sites"]),
        machine=_decode(header["machine"]),
        ir=lambda level: zlib.decompress(texts[level]).decode(),
        device=device,
    )


def _damaged(name: str, reason: str) -> TesseraError:
    return ERRORS["damaged"](name, path=name, reason=reason)


def _encode(value: object) -> object:
    if dataclasses.is_dataclass(value):
        fields = [_encode(getattr(value, field.name)) for field in dataclasses.fields(value)]
        while isinstance(value, Signature) and not fields[-1]:  # so that older releases can read it
            fields.pop()
        return {type(value).__name__: fields}
    if isinstance(value, tuple | list):
        return [_encode(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _decode(value: object) -> Any:
    if isinstance(value, dict):
        ((name, fields),) = value.items()
        return _RECORDS[name](*_decode(fields))
    return tuple(map(_decode, value)) if isinstance(value, list) else value
