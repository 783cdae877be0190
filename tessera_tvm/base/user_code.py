"""Tells the user's source files from those of Python, PyTorch, TVM and this package."""

import sysconfig
import traceback
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from types import FrameType

from tessera_tvm.base import PACKAGE
from tessera_tvm.base.errors import Location

_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_SPECS = map(find_spec, ("torch", "tvm", "tvm_ffi"))  # which does not import them
_FRAMEWORKS = (
    *(f"{Path(spec.origin).parent}/" for spec in _SPECS if spec and spec.origin),
    *(f"{PACKAGE}/", "<eval_with_key", "<frozen", "python/tvm_ffi"),
)
_TRACER = f"{PACKAGE}/frontends/torch/"


def is_user_code(file: str, line: int | None = None) -> bool:
    """Whether a file can hold a model's code. Installed packages, such as transformers, count."""
    if (file, line) == ("<string>", 1):  # a wrapper that PyTorch generates
        return False
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages" not in file
    return not (is_standard or file.startswith(_FRAMEWORKS))


def is_library(file: str) -> bool:
    """Whether a file belongs to Python or to any installed package."""
    return "-packages" in file or not is_user_code(file)


def raising_line(error: BaseException) -> Location | None:
    """Returns the user's innermost line in a traceback, and one in a package only for want of that.

    TVM adds frames of C++ to a traceback, which are passed over.
    """
    frames = traceback.extract_tb(error.__traceback__)
    native = (".cc", ".cpp", ".h", ".c", ".pxi", ".pyx", ".so", "<unknown>")
    own = [x for x in frames if x.lineno and not x.filename.endswith(native)]
    own = [x for x in own if is_user_code(x.filename, x.lineno)]
    own = [x for x in own if not is_library(x.filename)] or own
    return Location(own[-1].filename, own[-1].lineno or 0) if own else None


def traced_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """Yields a frame and its callers, as far as the tracer, whose caller is not the model."""
    while frame:
        code = frame.f_code
        if code.co_name in ("export", "import_program") and code.co_filename.startswith(_TRACER):
            return
        yield frame
        frame = frame.f_back
