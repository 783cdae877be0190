"""Reads the inputs that the command line names, and writes outputs."""

import os
import pickle
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tessera_tvm.base import filetypes
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.files import atomic_write
from tessera_tvm.base.tensors import is_torch, to_numpy
from tessera_tvm.verify.inputs import GivenInput

_Named = tuple[str | None, np.ndarray]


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


def _read_arrays(path: str, name: str | None) -> list[_Named]:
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


def _read(path: str, name: str | None, found: filetypes.FileType | None) -> list[_Named]:
    if found is filetypes.NUMPY:
        return [(None, np.load(path, allow_pickle=False))]
    if found is filetypes.PICKLE:
        return _read_torch(path, name)
    if found is not filetypes.ZIP:
        with open(path, "rb"):  # this raises the right error for a missing file or a folder
            kind = f"{found.description}, and " if found else ""
            raise ValueError(f"it is {kind}not a .npy, .npz or .pt file")
    with zipfile.ZipFile(path) as archive:
        members, damaged = archive.namelist(), archive.testzip()
    if damaged:  # PyTorch's reader does not compare checksums
        raise ValueError("it is damaged")
    if not all(member.endswith(".npy") for member in members):
        return _read_torch(path, name)
    if name and len(members) > 1:
        raise ValueError(f"it holds {len(members)} arrays, so it cannot be input '{name}'")
    with np.load(path, allow_pickle=False) as loaded:
        # np.savez calls the arrays that were given without names arr_0, arr_1 and so on.
        return [(None if re.fullmatch(r"arr_\d+", k) else k, v) for k, v in loaded.items()]


def _read_torch(path: str, name: str | None) -> list[_Named]:
    """Reads what `torch.save` wrote, without running any code that the file holds."""
    try:
        import torch
    except ImportError:
        raise ValueError("torch.save wrote it, and PyTorch is not installed") from None
    try:
        with open(path, "rb") as file:
            value = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        problem = "it holds more than tensors in dicts, tuples and lists, so loading could run code"
        raise ValueError(problem) from error
    except Exception as error:  # unpickling damaged data may raise anything
        raise ValueError("it is damaged, or torch.save did not write it") from error
    return list(_leaves(value, name))


def _leaves(value: object, name: str | None) -> Iterator[_Named]:
    """Flattens nested tensors, named as torch.export names them: `batch_ids`, or `images_0`."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _leaves(item, f"{name}_{key}".lower() if name else str(key))
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _leaves(item, name and f"{name}_{index}".lower())
    elif is_torch(value) or isinstance(value, int | float):
        try:
            yield name, to_numpy(value)
        except (TypeError, AttributeError, RuntimeError) as error:
            problem = "it holds a tensor that is sparse, quantized or without data"
            raise ValueError(problem) from error
    else:
        raise ValueError(f"{name or 'an item'} is a {type(value).__name__}, not a tensor")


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
