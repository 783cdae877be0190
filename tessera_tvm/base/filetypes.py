"""Recognizes the files that people pass by mistake, so that an error can say what one is."""

import os
import re
from dataclasses import dataclass

START_BYTES = 512  # how much of a file `identify` needs


@dataclass(frozen=True)
class FileType:
    """A kind of file. `description` completes "it is ...", and `pattern` matches its start.

    A placeholder, such as a Git LFS pointer, stands where the real file should be, so its hint
    applies whatever was to be read. The other hints say how to get a model that can be compiled.
    """

    description: str
    pattern: bytes
    hint: str
    is_placeholder: bool = False


_BLANK = rb"(\xef\xbb\xbf)?\s*"
_DOWNLOAD = "download the file again, from its raw address and with any login that it needs"
_UNPACK = "unpack it, and give the file inside"
_ORIGINAL = "give the PyTorch or ONNX model that it was converted from"
_WEIGHTS_ONLY = "build the model in PyTorch, load these weights into it, and give the module"

LFS_POINTER = FileType(
    "a Git LFS pointer",
    _BLANK + rb"version https://(git-lfs|hawser)\.github\.com/spec/",
    "run `git lfs install && git lfs pull` in its repository to fetch the real file",
    True,
)
ARTIFACT = FileType("a Tessera artifact", rb"\x89TESSERA", "open it with tessera_tvm.load")
NUMPY = FileType("a NumPy array", rb"\x93NUMPY", "give it as an input, and a model as the model")
ZIP = FileType("a zip archive, such as torch.save writes", rb"PK\x03\x04", _WEIGHTS_ONLY)
PICKLE = FileType("a Python pickle, such as torch.save wrote", rb"\x80[\x02-\x05]", _WEIGHTS_ONLY)

# The first match wins. A safetensors file starts with a length, which can look like any magic.
_FILE_TYPES = (
    FileType("empty", rb"\Z", "write or download it again", True),
    LFS_POINTER,
    FileType(
        "a git-annex pointer", rb"(\.\./)*(\.git)?/annex/objects/", "run `git annex get`", True
    ),
    FileType(
        "an HTML page, as a failed download leaves",
        _BLANK + rb"(?i:<!doctype html|<html[\s>]|<head>)",
        _DOWNLOAD,
        True,
    ),
    FileType(
        "a server's error message, as a failed download leaves",
        rb'(<\?xml[^>]*>\s*)?<Error>|\{\s*"error"\s*:|(Entry|Repository) not found'
        rb"|(404: )?Not Found|Invalid username or password|Access to model \S+ is restricted",
        _DOWNLOAD,
        True,
    ),
    FileType(
        "a safetensors file, which has weights but no graph", rb'.{4}\0{4}\{\s*["}]', _WEIGHTS_ONLY
    ),
    FileType(
        "an ONNX Runtime .ort file",
        rb"..\0\0ORTM",
        "give the .onnx file that it was converted from",
    ),
    FileType("a TensorFlow Lite model", rb"..\0\0TFL3", "convert it to ONNX, as tf2onnx does"),
    FileType("an ExecuTorch program", rb"..\0\0ET\d\d", _ORIGINAL),
    FileType("a GGUF file, which has weights but no graph", rb"GGUF", _ORIGINAL),
    FileType("a TensorRT engine", rb"ftrt", _ORIGINAL),
    FileType("an OpenVINO model", _BLANK + rb"(<\?xml[^>]*>\s*)?<net\s", _ORIGINAL),
    FileType("an HDF5 file, such as Keras writes", rb"\x89HDF", "export the model to ONNX"),
    NUMPY,
    ARTIFACT,
    FileType("a gzip archive", rb"\x1f\x8b", _UNPACK),
    FileType("a compressed archive", rb"\xfd7zXZ|BZh\d1AY|\x28\xb5\x2f\xfd|7z\xbc\xaf", _UNPACK),
    FileType("a tar archive", rb".{257}ustar(\x0000|  \0)", _UNPACK),
    ZIP,
    PICKLE,
    FileType("XML text", _BLANK + rb"<[?!\w][ -~]{3}", _DOWNLOAD),
    FileType("JSON text", _BLANK + rb'\{\s*["}]', "give the model, not its configuration"),
)


def identify(start: bytes) -> FileType | None:
    """Returns the type of a file that starts with these bytes, if it is a known one."""
    return next((x for x in _FILE_TYPES if re.match(x.pattern, start, re.DOTALL)), None)


def identify_file(path: str | os.PathLike[str]) -> FileType | None:
    """Returns a regular file's type. An unreadable file has none: its reader reports that."""
    if not os.path.isfile(path):
        return None
    try:
        with open(path, "rb") as file:
            return identify(file.read(START_BYTES))
    except OSError:
        return None


def placeholder(path: str | os.PathLike[str]) -> FileType | None:
    """Returns the type of the file, if it only stands in for the real one."""
    found = identify_file(path)
    return found if found and found.is_placeholder else None


def refuse_placeholder(path: str | os.PathLike[str]) -> None:
    """Raises an OSError that says what the file is and what to do, if it is a placeholder."""
    if found := placeholder(path):
        raise OSError(f"it is {found.description}: {found.hint}")
