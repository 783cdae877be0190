"""Reads the inputs that the command line names, and writes outputs."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.files import atomic_write
from tessera_tvm.cli import torch_inputs
from tessera_tvm.verify.inputs import GivenInput


def parse_inputs(files: Sequence[str], shapes: Sequence[str]) -> list[GivenInput]:
    """Reads the values of --input, and parses those of --shape."""
    arrays = (pair for text in files for pair in _read_arrays(*split_name(text)))
    return [GivenInput(name, x.shape, array=x) for name, x in arrays] + [*map(_parse_shape, shapes)]


def split_name(text: str) -> tuple[str, str | None]:
    """Splits `[NAME=]FILE` into path and name. Either may hold `=`, so an existing path wins."""
    cuts = [(text[at + 1 :], text[:at] or None) for at, x in enumerate(text) if x == "="]
    found = [cut for cut in ((text, None), *cuts) if os.path.exists(cut[0])]
    # With no such file, this only decides which path the error names.
    return found[0] if found else cuts[0] if re.match(r"[^/=]+=", text) else (text, None)


def _parse_shape(text: str) -> GivenInput:
    match = re.fullmatch(r"(?:(.+)=)?(\d+(?:[x,]\d+)*)?(?::(\w+))?", text)
    if not match:
        raise OptionError(f"cannot read the shape {text!r}", hints="write it as in ids=1x128:int64")
    name, dims, dtype = match.groups()
    if dtype and not re.fullmatch(r"bool|u?int(8|16|32|64)|float(16|32|64)|bfloat16", dtype):
        raise OptionError(f"there is no dtype {dtype!r}", hints="use a name such as float32")
    return GivenInput(name, tuple(map(int, re.findall(r"\d+", dims or ""))), dtype)


def _read_arrays(path: str, name: str | None) -> list[tuple[str | None, np.ndarray]]:
    """Reads a file that was given for the input `name`. Each array comes with its name, if any."""
    found = filetypes.identify_file(path)
    hint = "write it with numpy.save, numpy.savez or torch.save"
    try:
        arrays = _read(path, name, found)
        if not arrays:
            raise ValueError("it holds no array")
    except (OSError, ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        raise OptionError(
            f"cannot read the input {path}: {getattr(error, 'strerror', None) or error}",
            where=path,
            hints=found.hint if found and found.is_placeholder else hint,
            phase="run",
        ) from error
    return [(name, arrays[0][1])] if name and len(arrays) == 1 else arrays


def _read(
    path: str, name: str | None, found: filetypes.FileType | None
) -> list[tuple[str | None, np.ndarray]]:
    if found is filetypes.NUMPY:
        return [(None, np.load(path, allow_pickle=False))]
    if found is filetypes.PICKLE:
        return torch_inputs.read(path, name)
    if found is not filetypes.ZIP:
        with open(path, "rb"):  # this raises the right error for a missing file or a folder
            kind = f"{found.description}, and " if found else ""
            raise ValueError(f"it is {kind}not a .npy, .npz or .pt file")
    with zipfile.ZipFile(path) as archive:
        members, damaged = archive.namelist(), archive.testzip()
    if damaged:  # PyTorch's reader does not compare checksums
        raise ValueError("it is damaged")
    if not all(member.endswith(".npy") for member in members):
        return torch_inputs.read(path, name)
    if name and len(members) > 1:
        raise ValueError(f"it holds {len(members)} arrays, so it cannot be input '{name}'")
    with np.load(path, allow_pickle=False) as loaded:
        # np.savez calls the arrays that were given without names arr_0, arr_1 and so on.
        return [(None if re.fullmatch(r"arr_\d+", k) else k, v) for k, v in loaded.items()]


def check_output_path(path: str, count: int) -> None:
    """Refuses a file name whose format cannot hold that many arrays."""
    suffixes = (".npy", ".npz") if count == 1 else (".npz",)
    if Path(path).suffix.lower() not in suffixes:
        raise OptionError(
            f"cannot save {count} output{'s' * (count != 1)} as {path}",
            hints=f"end the name with {' or '.join(suffixes)}",
            phase="run",
        )


def write_arrays(path: str, arrays: Mapping[str, np.ndarray]) -> None:
    """Saves the arrays. Those whose dtype NumPy's files cannot hold are widened to float32."""
    plain = {k: v.astype(np.float32) if v.dtype.isbuiltin == 2 else v for k, v in arrays.items()}
    with atomic_write(path) as file:
        if Path(path).suffix.lower() == ".npy":
            np.save(file, next(iter(plain.values())))
            return
        # np.savez would take an output named "file" for its own argument.
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in plain.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
