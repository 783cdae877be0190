"""What a compilation leaves behind for people to read. It holds IR, and never a weight."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import tvm
import tvm_ffi

from tessera_tvm.base.target import Target
from tessera_tvm.codegen.generate import units_of
from tessera_tvm.codegen.listing import target_text
from tessera_tvm.ir import printer


@dataclass(frozen=True)
class PassRun:
    """One run of a pass."""

    name: str
    seconds: float
    rules: dict[str, int]  # how often each was applied
    module: Any  # what it gave; None if that is not IR


@dataclass
class PassTrace:
    """Calling it gives the text of a level, so it serves as an artifact's `ir`."""

    target: Target
    runs: list[PassRun] = field(default_factory=list)
    modules: dict[str, Any] = field(default_factory=dict)  # by level
    units: list[Any] = field(default_factory=list)
    device: Any = None
    stored: str = ""  # what `serialized` gave, until it is needed
    _texts: dict[str, str] = field(default_factory=dict)

    def __call__(self, level: str) -> str:
        if level not in self._texts and level == "target":
            self._texts[level] = target_text(self.load().units, self.device)
        elif level not in self._texts:
            self._texts[level] = printer.module_text(self.load().modules[level])
        return self._texts[level]

    def serialized(self, sources: Any) -> str:
        """For a CPU. `sources` are those of its `Code`."""
        stages = [list(vars(stage).values()) for stage in self.runs]
        return str(tvm.ir.save_json(tvm_ffi.convert([stages, self.modules, sources])))

    def load(self) -> PassTrace:
        if stored := self.stored:
            stages, modules, sources = tvm.ir.load_json(stored)
            self.runs = [PassRun(str(a), b, dict(c.items()), d) for a, b, c, d in stages]
            self.modules, self.units = dict(modules.items()), units_of(sources, self.target.llvm)
            self.stored = ""
        return self
