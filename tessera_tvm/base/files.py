"""Writes files atomically: either whole or not at all."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from tessera_tvm.base.errors import ArtifactError, OptionError


def path_name(path: str | os.PathLike[str]) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in (name := os.fsdecode(path)):
        raise OptionError(f"{path!r} is not a path", where="path", hints="give the file's name")
    return name


@contextlib.contextmanager
def atomic_write(
    path: str | os.PathLike[str], durable: bool = True, private: bool = False
) -> Iterator[BinaryIO]:
    """Yields a new file that replaces `path` if the block succeeds.

    No reader sees half of it, and a model that maps the old file keeps the old contents. It gets
    the old file's mode, or the umask's, unless it is to be `private` to its owner.
    """
    name = path_name(path)
    target = Path(os.path.realpath(name))
    temporary = target.parent / f".tessera-{os.urandom(8).hex()}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise OSError("it is not a regular file")
        mode = 0o600 if private else target.stat().st_mode & 0o777 if target.exists() else None
        with _new_file(temporary, mode) as file:
            yield file
            file.flush()
            if durable:  # the file must survive a power cut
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


def write_text(path: str | os.PathLike[str], text: str, private: bool = False) -> None:
    with atomic_write(path, private=private) as file:
        file.write(text.encode())


@contextlib.contextmanager
def _new_file(path: Path, mode: int | None) -> Iterator[BinaryIO]:
    """Yields a file that, if possible, has no name until it is whole, so a kill leaves nothing."""
    try:
        descriptor, is_named = _open(path.parent, os.O_TMPFILE, mode), False
    except OSError:
        descriptor, is_named = _open(path, os.O_CREAT | os.O_EXCL, mode), True
    with open(descriptor, "w+b") as file:
        yield file
        if not is_named:
            _give_name(file, path, mode)


def _open(path: Path, flags: int, mode: int | None) -> int:
    """Opens a file that never allows more than `mode`, and gets that mode whatever the umask."""
    descriptor = os.open(path, flags | os.O_RDWR, 0o666 if mode is None else mode)
    if mode is not None:
        with contextlib.suppress(OSError):  # the file system may have no modes
            os.fchmod(descriptor, mode)
    return descriptor


def _give_name(file: BinaryIO, path: Path, mode: int | None) -> None:
    try:
        # An absolute path ignores src_dir_fd, but without one Python would not follow the link.
        os.link(f"/proc/self/fd/{file.fileno()}", path, src_dir_fd=file.fileno())
    except OSError:  # as when /proc is not mounted
        import shutil

        with open(_open(path, os.O_CREAT | os.O_EXCL, mode), "wb") as named:
            file.seek(0)
            shutil.copyfileobj(file, named)
            named.flush()
            os.fsync(named.fileno())
