"""Writing a file all at once or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tessera_tvm.errors import ArtifactError, OptionError


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the path's place if the block succeeds.

    No reader sees half of it, and a model that maps the old file keeps the old contents.
    """
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"{path!r} is not a path", hints="name the file to write")
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".tessera-{secrets.token_hex(8)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        with open(temporary, "xb") as file:
            yield file
            file.flush()
            if durable:  # against a power cut
                os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise ArtifactError(
            f"cannot write {os.fspath(path)}: {error.strerror or error}",
            code="E_ARTIFACT_IO",
            hints="name a file in a folder that exists, is writable and has room",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
