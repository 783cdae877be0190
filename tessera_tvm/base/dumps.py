"""Reads and writes crash dumps: folders with a model, the inputs it failed on, and the failure."""

import contextlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tessera_tvm.base import config, filetypes, privacy
from tessera_tvm.base.errors import ArtifactError, OptionError
from tessera_tvm.base.tensors import numpy_dtype

MANIFEST = "dump.json"
_FORMAT, _VERSION = "tessera-dump", 1


@dataclass(frozen=True)
class Dump:
    model: Path
    inputs: list[np.ndarray]  # the flat inputs that a caller passes, in order
    options: dict[str, Any]
    plugins: list[Path]
    operators: list[str]  # the schemas of a PyTorch model's custom operators


def debug_folder(name: str) -> Path:
    """Makes a private folder for the files that debugging environment variables ask for."""
    root = config.debug_root()
    try:
        privacy.make_folder(root)
        if root == config.DEFAULT_DEBUG_ROOT:
            privacy.restrict(root)
        for manifest in root.glob(f"*-????????/{MANIFEST}"):  # the names that mkdtemp gives
            if _is_ours(manifest.parent):
                privacy.restrict(manifest.parent)
        return Path(tempfile.mkdtemp(prefix=f"{Path(name).name}-", dir=root))
    except OSError as error:
        message = f"cannot write to {root}: {error.strerror}"
        raise OptionError(message, hints="point TESSERA_DEBUG_DIR at a writable folder") from None


@contextlib.contextmanager
def new_folder(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields a private folder that moves to `path` if the block succeeds.

    `path` must be new, an empty folder or an earlier dump.
    """
    target = Path(os.path.realpath(path))
    temporary = target.parent / f".tessera-{secrets.token_hex(8)}.tmp"
    try:
        privacy.make_folder(temporary)
        yield temporary
        for file in temporary.iterdir():
            privacy.restrict(file)
        if _is_ours(target):
            privacy.restrict(target)
            shutil.copytree(temporary, target, dirs_exist_ok=True)
        else:
            if target.is_dir():  # an empty folder of the user's keeps its mode
                shutil.copymode(target, temporary)
            temporary.replace(target)
    except OSError as error:
        raise ArtifactError(
            f"cannot write {os.fspath(path)}: {error.strerror or error}",
            code="E_ARTIFACT_IO",
            hints="name a new or empty folder in a writable place",
        ) from error
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def write(
    folder: Path,
    model: str,
    inputs: Sequence[np.ndarray],
    options: Mapping[str, object],
    failure: Mapping[str, object],
    plugins: Sequence[str] = (),
    operators: Sequence[str] = (),
) -> None:
    """Adds the inputs and the manifest to a folder that holds the files `model` and `plugins`."""
    # The inputs are stored as bytes, since NumPy's files cannot name dtypes such as bfloat16.
    np.savez(folder / "inputs.npz", *(np.frombuffer(x.tobytes(), np.uint8) for x in inputs))
    manifest = {
        "format": _FORMAT,
        "version": _VERSION,
        "model": model,
        "inputs": [{"dtype": x.dtype.name, "shape": x.shape} for x in inputs],
        "options": options,
        "plugins": list(plugins),
        "operators": list(operators),
        "failure": failure,
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def check_destination(path: str | os.PathLike[str]) -> None:
    """Raises before any work is done if `new_folder` would refuse this path."""
    is_taken = os.path.lexists(path) and not _is_ours(Path(path))
    if is_taken and not (os.path.isdir(path) and not os.listdir(path)):
        raise OptionError(f"{os.fspath(path)} exists already", hints="name a new or empty folder")


def is_dump(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))


def _is_ours(folder: Path) -> bool:
    """Tells whether Tessera wrote the folder's manifest, whose name other programs use too."""
    try:
        return bool(json.loads((folder / MANIFEST).read_bytes())["format"] == _FORMAT)
    except (OSError, ValueError, LookupError, TypeError):
        return False


def read(path: str | os.PathLike[str]) -> Dump:
    folder = Path(path)
    for file in (folder / MANIFEST, folder / "inputs.npz", folder / "model.json"):
        if found := filetypes.placeholder(file):
            raise ArtifactError(f"{file} is {found.description}", where=str(file), hints=found.hint)
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        if (manifest["format"], manifest["version"]) != (_FORMAT, _VERSION):
            raise ValueError(f"this release reads version {_VERSION}, not {manifest['version']}")
        with np.load(folder / "inputs.npz") as stored:
            inputs = [
                stored[f"arr_{n}"].view(numpy_dtype(spec["dtype"])).reshape(spec["shape"])
                for n, spec in enumerate(manifest["inputs"])
            ]
        model, *plugins = (folder / Path(x).name for x in (manifest["model"], *manifest["plugins"]))
        return Dump(model, inputs, dict(manifest["options"]), plugins, list(manifest["operators"]))
    except Exception as error:  # damaged archives raise many kinds
        raise ArtifactError(
            f"{folder} is not a crash dump that can be read: {error}",
            hints="copy the whole folder again, or upgrade Tessera",
        ) from error
