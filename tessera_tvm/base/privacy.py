"""Keeps caches and dumps, which hold weights and inputs, private to their owner under any umask."""

import contextlib
import fnmatch
import os
import stat
from pathlib import Path

from tessera_tvm.base import config

ENTRY_NAMES = "[0-9a-f]" * 64  # matches the file of a cached model or kernel
BLOB_NAMES = "[0-9a-f]" * 32 + ".blob"
RECORD_NAMES = "[0-9a-f]" * 32 + ".json"
TEMPORARY_NAMES = ".tessera-*.tmp"

_OTHERS = 0o077


def make_folder(path: Path) -> None:
    """Creates a private folder and its missing parents. A folder that exists keeps its mode."""
    for folder in (*reversed(path.parents), path):
        if not folder.is_dir():
            with contextlib.suppress(FileExistsError):  # another process was quicker
                folder.mkdir(0o700)
                with contextlib.suppress(OSError):  # the file system may have no modes
                    folder.chmod(0o700)


def restrict(path: Path) -> None:
    """Removes all access by other users, unless the path is a link or another user owns it."""
    with contextlib.suppress(OSError):
        status = path.lstat()
        is_own = status.st_uid == os.geteuid() and not stat.S_ISLNK(status.st_mode)
        if is_own and status.st_mode & _OTHERS:
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)


def restrict_caches() -> None:
    """Makes the existing caches private, whoever wrote them and under whatever umask."""
    chosen = config.chosen_cache_folder()
    for folder, *patterns in (
        (config.model_folder(), ENTRY_NAMES, BLOB_NAMES),
        (config.kernel_folder(), ENTRY_NAMES),
        (config.cache_folder(), RECORD_NAMES),
    ):
        with contextlib.suppress(OSError):
            if not folder.stat().st_mode & _OTHERS:
                continue
            names = os.listdir(folder)
            ours = [x for kind in (*patterns, TEMPORARY_NAMES) for x in fnmatch.filter(names, kind)]
            for name in ours:
                restrict(folder / name)
            # TESSERA_CACHE_DIR belongs to the user, as does a subfolder that holds other files.
            if not chosen or (folder != chosen and len(ours) == len(names)):
                restrict(folder)
    if not chosen:
        restrict(config.model_folder().parent)
