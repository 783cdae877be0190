"""Imports TVM without the detours that would take most of the import's time.

`tvm_ffi` imports PyTorch and CUDA's bindings if they are installed, though only so that their
dtypes and streams can be passed to its functions. `tvm.runtime` tries its optional `disco` package,
which fails in the wheel with a C++ exception, and the first of those loads the debug information
of every library.
"""

import importlib
import sys
import threading
from importlib.abc import MetaPathFinder

_SKIPPED = ("torch", "cuda", "tvm.runtime.disco")


class _Hider(MetaPathFinder):
    """Makes the skipped modules look absent, but only to the thread that created it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name in _SKIPPED and threading.get_ident() == self._thread:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)


def import_tvm() -> None:
    """Imports TVM, unless that has happened. It still finds what is imported already."""
    if "tvm" in sys.modules:
        return
    # The list is replaced rather than edited, since another thread may be walking it.
    sys.meta_path = [hider := _Hider(), *sys.meta_path]
    try:
        importlib.import_module("tvm")
    finally:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not hider]
