"""The record of a compilation, for people to inspect. It holds IR, and never a weight."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field

import tvm_ffi
from tvm import ir

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.codegen.generate import CpuTir, GeneratedCode, cpu_units
from tessera_tvm.codegen.gpu.device_code import GpuCode
from tessera_tvm.codegen.listing import target_text
from tessera_tvm.codegen.llvm_unit import LlvmUnit
from tessera_tvm.ir.printer import module_text
from tessera_tvm.ir.types import nbytes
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
    cpu_tir: CpuTir = ((), ())  # lets `deserialize` recreate the units
    weight_spans: list[tuple[int, int]] = field(default_factory=list)  # offsets and sizes
    _texts: dict[str, str] = field(default_factory=dict)

    def __call__(self, level: str) -> str:
        if level not in self._texts and level == "target":
            self._texts[level] = target_text(self.units, self.device)
        elif level not in self._texts:
            self._texts[level] = module_text(self.modules[level])
        return self._texts[level]

    def add_code(self, code: GeneratedCode) -> None:
        self.units, self.device, self.cpu_tir = code.units, code.device, code.cpu_tir
        self.weight_spans = [
            (at, nbytes(x.shape, x.dtype)) for x, at in code.layout.weights.items()
        ]

    def serialize(self) -> str:
        """Returns a CPU model's trace as text, far sooner than its IR could be printed."""
        nodes = tvm_ffi.convert([[run.module for run in self.runs], self.modules, self.cpu_tir])
        facts = asdict(self.target), [run[:3] for run in self.runs]
        return f"{json.dumps(facts)}\n{ir.save_json(nodes)}"

    @staticmethod
    def deserialize(text: str) -> PassTrace:
        facts, _, nodes = text.partition("\n")
        fields, runs = json.loads(facts)
        results, modules, tir = ir.load_json(nodes)
        tuples = {name: tuple(x) for name, x in fields.items() if isinstance(x, list)}
        target = CpuTarget(**fields | tuples)
        passes = [PassRun._make((*run, result)) for run, result in zip(runs, results, strict=True)]
        return PassTrace(target, passes, dict(modules.items()), cpu_units(tir, target.llvm))
