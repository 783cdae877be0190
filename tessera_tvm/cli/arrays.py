"""Reads the inputs that the command line names, and writes outputs."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tessera_tvm.errors import OptionError
from tessera_tvm.harness.feeds import Feed
from tessera_tvm.runtime.files import replacing


def parse_feeds(files: Sequence[str], shapes: Sequence[str]) -> list[Feed]:
    feeds = []
    for text in files:
        name, _, path = ("", "", text) if Path(text).exists() else text.rpartition("=")
        arrays = read_arrays(path)
        if name and len(arrays) != 1:
            raise OptionError(f"{path} holds {len(arrays)} arrays, so it cannot be input '{name}'")
        feeds += [Feed(name or key, array.shape, array=array) for key, array in arrays]
    return feeds + [_parse_shape(text) for text in shapes]


def _parse_shape(text: str) -> Feed:
    match = re.fullmatch(r"(?:(.+)=)?(\d+(?:[x,]\d+)*)?(?::(\w+))?", text)
    if not match:
        raise OptionError(f"cannot read the shape {text!r}", hints="write it as in ids=1x128:int64")
    name, dims, dtype = match.groups()
    if dtype and not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16", dtype):
        raise OptionError(f"there is no dtype {dtype!r}", hints="use a name such as float32")
    return Feed(name, tuple(map(int, re.findall(r"\d+", dims or ""))), dtype)


def read_arrays(path: str) -> list[tuple[str | None, np.ndarray]]:
    """The arrays of a file, each with its name if it has one."""
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ValueError("it is not a .npy or .npz file")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return [(None, loaded)]
            # np.savez calls the arrays that were given without names arr_0, arr_1 and so on.
            return [(None if k.startswith("arr_") else k, np.asarray(v)) for k, v in loaded.items()]
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile) as error:
        raise OptionError(
            f"cannot read the input {path}: {getattr(error, 'strerror', None) or error}",
            hints="write it with numpy.save or numpy.savez",
            phase="run",
        ) from error


def check_output_path(path: str, count: int) -> None:
    """Refuse a file name whose format cannot hold that many arrays."""
    suffixes = (".npy", ".npz") if count == 1 else (".npz",)
    if Path(path).suffix.lower() not in suffixes:
        raise OptionError(
            f"cannot save {count} output{'s' * (count != 1)} as {path}",
            hints=f"end the name with {' or '.join(suffixes)}",
            phase="run",
        )


def write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Save the arrays, widening to float32 those whose dtype the formats lack."""
    plain = {k: v.astype(np.float32) if v.dtype.isbuiltin == 2 else v for k, v in arrays.items()}
    with replacing(path) as file:
        if Path(path).suffix.lower() == ".npy":
            np.save(file, next(iter(plain.values())))
            return
        # Not np.savez, which would take an output named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
