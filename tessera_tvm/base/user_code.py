"""Tells the user's source files from those of Python, PyTorch, TVM and this package."""

import sysconfig
from importlib.util import find_spec
from pathlib import Path

from tessera_tvm.base import PACKAGE

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_SPECS = map(find_spec, ("torch", "tvm", "tvm_ffi"))  # which does not import them
_FRAMEWORKS = (
    *(f"{Path(spec.origin).parent}/" for spec in _SPECS if spec and spec.origin),
    *(f"{PACKAGE}/", "<eval_with_key", "<frozen", "python/tvm_ffi"),
)


def is_user_code(file: str, line: int | None = None) -> bool:
    """Whether a file can hold a model's code. Installed packages, such as transformers, count."""
    if (file, line) == ("<string>", 1):  # a wrapper that PyTorch generates
        return False
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not (is_standard or file.startswith(_FRAMEWORKS))


def is_library(file: str) -> bool:
    """Whether a file belongs to Python or to any installed package."""
    return "-packages" in file or not is_user_code(file)
