"""Imports TVM without the detours that would take most of the import's time.

`tvm_ffi` imports PyTorch and CUDA's bindings if they are installed, though only so that their
dtypes and streams can be passed to its functions.

TVM also probes for optional parts by catching C++ exceptions, and the first of those loads the
debug information of every library. The earliest probe, for the `disco` package that the wheel
lacks, is skipped. Another thread then loads that information before the next probe needs it.
"""

import contextlib
import importlib
import sys
import threading

_SKIPPED = ("torch", "cuda", "tvm.runtime.disco")


def _load_debug_information() -> None:
    sys.modules["tvm_ffi"].LIB.TVMFFIBacktrace(None, 0, None, 0)  # ctypes releases the GIL


class _Hider:
    """Makes the skipped modules look absent, but only to the thread that created it."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self.loader = threading.Thread(target=_load_debug_information, name="tessera-import")

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if threading.get_ident() != self._thread:
            return
        if name == "tvm.runtime":  # by now, TVM has opened its libraries
            with contextlib.suppress(RuntimeError):  # there may be no thread to spare
                self.loader.start()
        if name in _SKIPPED:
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
        if hider.loader.is_alive():
            hider.loader.join()
