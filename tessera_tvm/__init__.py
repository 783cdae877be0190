"""Tessera compiles PyTorch and ONNX models, on Apache TVM.

Importing this package, and loading a compiled model, imports neither torch nor TVM.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from tessera_tvm import errors, logging
from tessera_tvm.base.modes import policy
from tessera_tvm.runtime.model import CompiledModel, load

if TYPE_CHECKING:
    from tessera_tvm import autotune, dist, graph, numerics, op, profile, profiler, schedule, tensor
    from tessera_tvm.compiler.program import Program, import_model
    from tessera_tvm.debug.batch import triage_components, triage_folder
    from tessera_tvm.debug.bisection import bisect
    from tessera_tvm.debug.lint import find_risks
    from tessera_tvm.debug.minimize import minimize
    from tessera_tvm.debug.report import Report
    from tessera_tvm.debug.triage import scan_opt_levels, triage
    from tessera_tvm.driver.api import compile
    from tessera_tvm.explorer.comparison import compare
    from tessera_tvm.explorer.view import explore
    from tessera_tvm.frontends.extend import Unsupported, converts
    from tessera_tvm.generation.compile import compile_generator
    from tessera_tvm.generation.generator import Generator
    from tessera_tvm.integrations.huggingface.api import accelerate
    from tessera_tvm.integrations.inference_session import InferenceSession
    from tessera_tvm.quantization.search import mix_precision
    from tessera_tvm.tuning.api import tune

__all__ = [
    "CompiledModel",
    "Generator",
    "InferenceSession",
    "Program",
    "Report",
    "Unsupported",
    "accelerate",
    "autotune",
    "bisect",
    "compare",
    "compile",
    "compile_generator",
    "converts",
    "dist",
    "errors",
    "explore",
    "find_risks",
    "graph",
    "import_model",
    "load",
    "logging",
    "minimize",
    "mix_precision",
    "numerics",
    "op",
    "policy",
    "profile",
    "profiler",
    "scan_opt_levels",
    "schedule",
    "tensor",
    "triage",
    "triage_components",
    "triage_folder",
    "tune",
]

_MODULES = {
    "driver.api": ("compile",),
    "generation.compile": ("compile_generator",),
    "generation.generator": ("Generator",),
    "quantization.search": ("mix_precision",),
    "compiler.program": ("Program", "import_model"),
    "explorer.comparison": ("compare",),
    "explorer.view": ("explore",),
    "frontends.extend": ("Unsupported", "converts"),
    "debug.bisection": ("bisect",),
    "debug.minimize": ("minimize",),
    "debug.report": ("Report",),
    "debug.lint": ("find_risks",),
    "debug.batch": ("triage_components", "triage_folder"),
    "debug.triage": ("scan_opt_levels", "triage"),
    "integrations.huggingface.api": ("accelerate",),
    "integrations.inference_session": ("InferenceSession",),
    "tuning.api": ("tune",),
}
_PUBLIC_MODULES = (
    "autotune",
    "dist",
    "graph",
    "numerics",
    "op",
    "profile",
    "profiler",
    "schedule",
    "tensor",
)
_LAZY = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("tessera-tvm")
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
