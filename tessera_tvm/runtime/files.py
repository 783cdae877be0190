"""Writing a file all at once or not at all."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tessera_tvm.errors import ArtifactError, OptionError


def path_name(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        raise OptionError(f"{path!r} is not a path", where="path", hints="give the file's name")
    return name


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str], durable: bool = True) -> Iterator[BinaryIO]:
    """A new file that takes the path's place if the block succeeds.

    No reader sees half of it, and a model that maps the old file keeps the old contents.
    """
    name = path_name(path)
    target = Path(os.path.realpath(name))
    temporary = target.parent / f".tessera-{secrets.token_hex(8)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        with _creating(temporary) as file:
            with contextlib.suppress(OSError):  # a private file stays private
                os.fchmod(file.fileno(), target.stat().st_mode & 0o777)
            yield file
            file.flush()
            if durable:  # against a power cut
                os.fsync(file.fileno())
        temporary.replace(target)
    except OSError as error:
        raise ArtifactError(
            f"cannot write {name}: {error.strerror or error}",
            code="E_ARTIFACT_IO",
            where=name,
            hints="name a file in a folder that exists, is writable and has room",
        ) from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


@contextlib.contextmanager
def _creating(path: Path) -> Iterator[BinaryIO]:
    """Where the system allows, the file has no name until it is whole, so a kill leaves nothing."""
    try:
        descriptor = os.open(path.parent, os.O_TMPFILE | os.O_RDWR, 0o666)
    except OSError:
        descriptor = None
    with open(path, "xb") if descriptor is None else open(descriptor, "w+b") as file:
        yield file
        if descriptor is not None:
            _give_name(file, path)


def _give_name(file: BinaryIO, path: Path) -> None:
    try:
        # An absolute path ignores src_dir_fd, but without one Python would not follow the link.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:  # as when /proc is not mounted
        with open(path, "xb") as named:
            os.fchmod(named.fileno(), os.fstat(file.fileno()).st_mode & 0o777)
            file.seek(0)
            shutil.copyfileobj(file, named)
            named.flush()
            os.fsync(named.fileno())
