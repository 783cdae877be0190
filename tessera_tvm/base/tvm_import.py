"""Imports TVM without the detours that would take most of the import's time.

- `tvm_ffi` imports PyTorch and CUDA's bindings if they are installed, though only so that their
  dtypes and streams can be passed to its functions.
- TVM probes for its `disco` package, which the wheel lacks, and for a hundred operators and their
  names, by catching C++ exceptions. The first of those loads every library's debug information.
- Each of fifty modules lists all of TVM's global functions, one call at a time.

Whatever is replaced here is put back once TVM is imported.
"""

import importlib
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import TypeVar

from tessera_tvm.base import legalizations

_SKIPPED = ("torch", "cuda", "tvm.runtime.disco")
_Result = TypeVar("_Result")


def _listing_once(list_names: Callable[[], list[str]]) -> Callable[[], list[str]]:
    """Lists the global functions again only when their number has changed."""
    new_reader = sys.modules["tvm_ffi"].get_global_func("ffi.FunctionListGlobalNamesFunctor")
    names: list[str] = []

    def listed() -> list[str]:
        if new_reader()(-1) != len(names):
            names[:] = list_names()
        return list(names)

    return listed


def _failing_in_python(get_operator: Callable[[str], _Result]) -> Callable[[str], _Result]:
    """Refuses an unknown operator before C++ does."""
    known: set[str] = set()

    def get(name: str) -> _Result:
        if name not in known:
            names = sys.modules["tvm.ir"].Op.list_op_names()
            known.update(names[:] if len(names) != len(known) else ())
        if name not in known:
            raise AttributeError(f"Operator {name} is not registered")
        return get_operator(name)

    return get


def _naming_once(register: Callable[..., None]) -> Callable[..., None]:
    """Skips giving an operator the printed name that it has already, which C++ would refuse."""

    def register_new(name: str, key: str, value: object, level: int) -> None:
        if key == "TScriptPrinterName":
            with suppress(AttributeError):
                if sys.modules["tvm.ir"].Op.get(name).get_attr(key) == value:
                    return
        register(name, key, value, level)

    return register_new


# By the module whose import shows that it is time: a module, and a wrapper for its functions.
_WRAPPERS: dict[str, tuple[str, dict[str, Callable[..., object]]]] = {
    "tvm.base": ("tvm_ffi.registry", {"list_global_func_names": _listing_once}),
    "tvm.backend.cuda": (
        "tvm.ir._ffi_api",
        {"GetOp": _failing_in_python, "RegisterOpAttr": _naming_once},
    ),
}


class _Shortcuts(ExitStack):
    """A finder that hides modules, and replaces functions, for the thread that created it."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = threading.get_ident()
        self._waiting = dict(_WRAPPERS)

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if threading.get_ident() != self._thread:
            return
        if name in _SKIPPED:
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        if name in self._waiting:
            module, wrappers = self._waiting.pop(name)
            names = vars(sys.modules[module])
            self.callback(names.update, {x: names[x] for x in wrappers})
            names |= {x: wrap(names[x]) for x, wrap in wrappers.items()}


def import_tvm() -> None:
    """Imports TVM, or waits for the thread that is importing it.

    Importing one of TVM's submodules does not wait, and can break the other thread's import.
    """
    if "tvm" in sys.modules:
        importlib.import_module("tvm")
        return
    with _Shortcuts() as shortcuts:
        # The list is replaced rather than edited, since another thread may be walking it.
        sys.meta_path = [shortcuts, *sys.meta_path]
        try:
            importlib.import_module("tvm")
        finally:
            sys.meta_path = [finder for finder in sys.meta_path if finder is not shortcuts]
    legalizations.remember_stock()  # TVM's entry point does this too, unless it is turned off


def is_tvm_imported() -> bool:
    """Tells whether TVM can be used at no cost. It waits for an import that has begun."""
    if "tvm" not in sys.modules:
        return False
    import_tvm()
    return True
