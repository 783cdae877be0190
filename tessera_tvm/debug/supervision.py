"""Does once, before a series of trials, the work that each of them would repeat."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Literal, TypeVar

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.codegen.link import compile_runtime
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug import plugins
from tessera_tvm.debug.cases import DebugCase
from tessera_tvm.debug.crash_context import run_tracked
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.trial import Tracker, Trial
from tessera_tvm.frontends.sources import export_source
from tessera_tvm.verify.user_errors import result_or_error, wrap_errors

T = TypeVar("T")


def supervise(
    case: DebugCase,
    work: Callable[[], T],
    prepare: Literal["source", "export", "import"] = "import",
) -> T | Report:
    """Runs `work`, which starts trials, in a child that first takes the model as far as `prepare`.

    The trials inherit those stages instead of repeating them. If the child dies, as a trial would
    in the same stage, the result is a report of that.
    """

    def prepared() -> T:
        tracker = Tracker()
        with contextlib.suppress(TesseraError):  # the first trial hits it again, and reports it
            compile_runtime(check_options(**case.options).target.triple)
            with tracker.phase("export"):
                plugins.activate(case.plugins)
                _ = case.model.source if prepare == "source" else case.model.exported
            with tracker.phase("import"):
                _ = prepare == "import" and case.model.signature
        with wrap_errors("the search", "compile", "E_UNKNOWN"):
            return work()

    preload(case)
    outcome, context = run_tracked(lambda: result_or_error(prepared), case.limits)
    if isinstance(outcome.value, TesseraError):
        raise outcome.value
    return Trial.of(case, outcome, context).report if outcome.death else outcome.value


def preload(case: DebugCase) -> None:
    """Imports once, in the parent, the front end that every child would import for itself."""
    with contextlib.suppress(ImportError, TesseraError):  # a child hits it again, and reports it
        if "onnx" in sys.modules:
            importlib.import_module("tessera_tvm.frontends.onnx.importer")
        if case.may_be_torch and "torch" in sys.modules:
            warm_up_export()


@functools.cache
def warm_up_export() -> None:
    """Exports a tiny model, since PyTorch imports most of its tracer only at the first export."""
    import torch

    export_source(torch.nn.ReLU().eval(), (torch.ones(1),), None).convert()
