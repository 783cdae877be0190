"""Object files that earlier compilations made, by everything that went into them."""

from __future__ import annotations

import contextlib
import hashlib
import os
import random
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import tvm
import tvm_ffi

from tessera_tvm.base import config, privacy
from tessera_tvm.base.files import atomic_write
from tessera_tvm.base.logging import LOG

_MOST_BYTES = 512 << 20
_PRUNE_ODDS = 1 / 256  # for each file that is added


@cache
def _lowering_version() -> str:
    """Of TVM, and of our own code between Tile IR and LLVM."""
    sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py")))
    return metadata.version("apache-tvm") + hashlib.sha256(sources).hexdigest()


def digest(function: Any, llvm: Any) -> str:
    """The TIR itself is the key, so no change to a model, an option or a schedule can be missed."""
    parts = (
        _lowering_version(),
        llvm,
        config.is_set("TESSERA_KERNEL_ASSERT"),
        tvm.ir.save_json(tvm_ffi.convert(function)),
    )
    return hashlib.sha256("\n".join(map(str, parts)).encode()).hexdigest()


def _checksum(key: str, contents: bytes) -> bytes:
    return hashlib.sha256(key.encode() + contents).digest()


def find(key: str) -> bytes | None:
    path = config.kernel_folder() / key
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    if stored[:32] != _checksum(key, stored[32:]):
        LOG.warning("compiling again what the damaged %s held", path)
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return stored[32:]


def store(key: str, contents: bytes) -> None:
    """A cache that cannot be written only makes the next compile slower."""
    folder = config.kernel_folder()
    try:
        privacy.make_folder(folder)
        with atomic_write(folder / key, durable=False, private=True) as file:
            file.write(_checksum(key, contents) + contents)
        if random.SystemRandom().random() < _PRUNE_ODDS:
            prune(folder, _MOST_BYTES)
    except OSError as error:
        LOG.debug("cannot keep a kernel in %s: %s", folder, error)


def prune(folder: Path, room: int) -> None:
    """Remove the files that were used longest ago, until the rest fit."""
    files = [(path.stat(), path) for path in folder.glob(privacy.ENTRY_NAMES)]
    for status, path in sorted(files, key=lambda pair: -pair[0].st_mtime):
        if (room := room - status.st_size) < 0:
            path.unlink(missing_ok=True)
