"""Takes an imported model down through the four levels."""

from __future__ import annotations

from functools import partial
from typing import Any

from tessera_tvm.compiler import progress, text
from tessera_tvm.compiler.options import Options
from tessera_tvm.ir.imported import Imported
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes import pipeline
from tessera_tvm.passes.target import codegen
from tessera_tvm.runtime.listing import Listing


class Lowering:
    """One compilation. Each level is computed when it is first asked for, and kept."""

    def __init__(self, imported: Imported, options: Options) -> None:
        self.imported, self.options = imported, options
        self.context = options.context()
        self.weights = Weights(imported.weights)
        self.modules: dict[str, Any] = {}
        self._code: codegen.Code | None = None

    def module(self, level: str) -> Any:
        """The IRModule at "graph", "schedule" or "tile"."""
        module, announce = self.imported.module, partial(progress.announce, "compile")
        for name in pipeline.LEVELS:
            if name not in self.modules:
                with self.weights.active(), self.context.active():
                    extra = self.options.extra_passes
                    self.modules[name] = pipeline.lower(module, name, extra, announce)
            module = self.modules[name]
            if name == level:
                break
        return module

    def code(self) -> codegen.Code:
        if self._code is None:
            module, symbols = self.module("tile"), self.imported.signature.symbols
            progress.announce("compile", "generate code")
            names = [symbol.name for symbol in symbols]
            self._code = codegen.generate(module, self.weights, names, self.options.target)
        return self._code

    def listing(self, level: str) -> Listing:
        if level == "target":
            return Listing(level, text.target_text(self.code().units))
        return Listing(level, text.module_text(self.module(level)))
