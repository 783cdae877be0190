"""The record of a compilation, for people to inspect. It holds IR, and never a weight."""

from __future__ import annotations

from dataclasses import dataclass, field

import tvm_ffi
from tvm import ir

from tessera_tvm.base.target import Target
from tessera_tvm.codegen.generate import CpuTir, cpu_units
from tessera_tvm.codegen.gpu.device_code import GpuCode
from tessera_tvm.codegen.listing import target_text
from tessera_tvm.codegen.llvm_unit import LlvmUnit
from tessera_tvm.ir.printer import module_text
from tessera_tvm.passes.pipeline import PassRun


@dataclass
class PassTrace:
    """Each pass's result and each level's IR.

    Calling a trace with the name of a level returns its text, so it serves as an artifact's `ir`.
    """

    target: Target
    runs: list[PassRun] = field(default_factory=list)
    modules: dict[str, ir.IRModule] = field(default_factory=dict)  # by level
    units: list[LlvmUnit] = field(default_factory=list)
    device: GpuCode | None = None
    serialized: str = ""  # for a cached model, holds the fields above until `load` is called
    _texts: dict[str, str] = field(default_factory=dict)

    def __call__(self, level: str) -> str:
        if level not in self._texts and level == "target":
            self._texts[level] = target_text(self.load().units, self.device)
        elif level not in self._texts:
            self._texts[level] = module_text(self.load().modules[level])
        return self._texts[level]

    def serialize(self, tir: CpuTir) -> str:
        return str(ir.save_json(tvm_ffi.convert([list(map(list, self.runs)), self.modules, tir])))

    def load(self) -> PassTrace:
        """Deserializes the trace if it came from the cache, and returns it."""
        if serialized := self.serialized:
            runs, modules, tir = ir.load_json(serialized)
            self.runs = [PassRun(str(name), t, dict(x.items()), m) for name, t, x, m in runs]
            self.modules, self.units = dict(modules.items()), cpu_units(tir, self.target.llvm)
            self.serialized = ""
        return self
