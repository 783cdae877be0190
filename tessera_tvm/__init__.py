"""Tessera compiles PyTorch and ONNX models, on Apache TVM.

Importing this package, and loading a compiled model, imports neither torch nor TVM.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tessera_tvm import errors, logging
from tessera_tvm.runtime.model import CompiledModel, load

if TYPE_CHECKING:
    from tessera_tvm.compiler.api import compile, import_model
    from tessera_tvm.compiler.program import Program
    from tessera_tvm.frontends.extend import Unsupported, converts

__all__ = [
    "CompiledModel",
    "Program",
    "Unsupported",
    "compile",
    "converts",
    "errors",
    "import_model",
    "load",
    "logging",
]

_LAZY = {
    "compile": "compiler.api",
    "import_model": "compiler.api",
    "Program": "compiler.program",
    "converts": "frontends.extend",
    "Unsupported": "frontends.extend",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tessera-tvm")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
