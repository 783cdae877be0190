"""Takes an imported model down through the four levels."""

from __future__ import annotations

import time
from collections import Counter
from typing import Any

from tessera_tvm.base import progress
from tessera_tvm.base.errors import NumericsError
from tessera_tvm.base.logging import LOG
from tessera_tvm.codegen import generate
from tessera_tvm.compiler.ir_dumper import IRDumper
from tessera_tvm.compiler.options import Options
from tessera_tvm.compiler.pass_trace import PassRun, PassTrace
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes import pipeline


class Lowering:
    """One compilation. Each level is computed when it is first asked for, and kept."""

    def __init__(self, imported: ImportedModel, options: Options) -> None:
        self.imported, self.options = imported, options
        self.context = options.context()
        self.context.sizes_checked, self.context.hints = imported.sizes_checked, imported.hints
        if imported.random_op_location and options.numerics != "fast":
            raise NumericsError(
                f"{imported.random_op_location.node} draws other random numbers at each call,"
                f" and the numerics profile is {options.numerics}",
                code="E_NONDETERMINISTIC",
                phase="compile",
                where=imported.random_op_location,
                hints="pass the numbers in, or call .eval() if this is dropout",
            )
        self.weights = Weights(imported.weights)
        self.trace = PassTrace(options.target)
        self.modules = self.trace.modules
        self._code: generate.Code | None = None
        self.dumper, self._started = IRDumper(imported.name), 0.0
        self._rewrites_seen = 0

    def starting(self, name: str) -> None:
        progress.report("compile", name)
        self._started = time.perf_counter()

    def finished(self, name: str, module: Any) -> None:
        seconds, made = time.perf_counter() - self._started, self.context.rewrites
        LOG.debug("%s took %.3f s", name, seconds)
        rules = Counter(x.rule for x in made[self._rewrites_seen :] if x.rule)
        self._rewrites_seen = len(made)
        self.trace.runs.append(PassRun(name, seconds, dict(rules), module))
        if module is not None:
            self.dumper.module(name, module)

    def module(self, level: str) -> Any:
        """The IRModule at "graph", "schedule" or "tile"."""
        module = self.imported.module
        if not self.modules:
            self.dumper.module("import", module)
        for name in pipeline.LEVELS:
            if name not in self.modules:
                with self.weights.active(), self.context.active():
                    extra = self.options.extra_passes
                    self.modules[name] = pipeline.lower(module, name, extra, self)
            module = self.modules[name]
            if name == level:
                break
        return module

    def code(self) -> generate.Code:
        if self._code is None:
            module, symbols = self.module("tile"), self.imported.signature.symbols
            self.starting("generate_code")
            names = [symbol.name for symbol in symbols]
            with pipeline.blaming("generate_code"):
                self._code = generate.generate(
                    module, self.weights, names, self.options.target, self.options.cached
                )
            self.trace.units, self.trace.device = self._code.units, self._code.device
            self.finished("generate_code", None)
            self.dumper.code(self._code)
        return self._code

    def text(self, level: str) -> str:
        if level == "target":
            self.code()
        else:
            self.module(level)
        return self.trace(level)
