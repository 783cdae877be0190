"""The record of a compilation, for people to inspect. It holds IR, and never a weight."""

from __future__ import annotations

import io
import json
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.codegen.cpu.units import SerializedKernels
from tessera_tvm.codegen.generate import CpuTir, GeneratedCode, cpu_units
from tessera_tvm.codegen.listing import target_text
from tessera_tvm.codegen.llvm_unit import LlvmUnit
from tessera_tvm.compiler.levels import LevelIR
from tessera_tvm.ir.graph import graph_functions
from tessera_tvm.ir.printer import module_text
from tessera_tvm.ir.types import nbytes, type_shape
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.passes.pipeline import PassRun

if TYPE_CHECKING:
    from tessera_tvm.codegen.gpu.device_code import GpuCode

_STUB = "tessera.stub"  # marks a function that stands for a serialized kernel, and gives its index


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
    weight_offsets: dict[str, int] = field(default_factory=dict)  # by the names of parameters
    _kernels: SerializedKernels = field(default_factory=dict)
    _texts: dict[str, str] = field(default_factory=dict)

    def __call__(self, level: str) -> str:
        if level not in self._texts and level == "target":
            self._texts[level] = target_text(self.units, self.device)
        elif level not in self._texts:
            self._texts[level] = module_text(self.modules[level])
        return self._texts[level]

    def level(self, level: str, weights: Weights | None) -> LevelIR:
        schedule = self.modules["schedule"] if level == "tile" else None
        return LevelIR(level, self.modules[level], weights, schedule)

    def compiled_level(self, level: str, memory: np.ndarray) -> LevelIR:
        """Returns a level with the weights that the compiled model holds in `memory`."""

        def stored(var: ir.Var) -> Weight:
            shape, dtype = tuple(map(int, type_shape(var.ty))), str(var.ty.dtype)
            start = self.weight_offsets[var.name]
            data = memory[start : start + nbytes(shape, dtype)]
            return Weight.of(data.view(numpy_dtype(dtype)).reshape(shape))

        if level == "graph":
            return self.level(level, None)
        functions = (function for _, function in graph_functions(self.modules[level]))
        parameters = (x for f in functions for x in f.params[int(f.attrs["num_input"]) :])
        return self.level(level, Weights({var.name: stored(var) for var in parameters}))

    def add_code(self, code: GeneratedCode, weight_offsets: dict[str, int]) -> None:
        self.weight_offsets = weight_offsets
        self.units, self.device, self.cpu_tir = code.units, code.device, code.cpu_tir
        self._kernels = code.serialized
        self.weight_spans = [
            (at, nbytes(x.shape, x.dtype)) for x, at in code.layout.weights.items()
        ]

    def serialize(self) -> bytes:
        """Returns a CPU model's trace as bytes, far sooner than its IR could be printed.

        Most of a trace is kernels, which code generation has serialized already. They follow a line
        of facts and the rest of the IR, in which stubs stand for them.
        """
        indices = {body: n for n, body in enumerate(self._kernels)}

        def stub(kernel: tirx.PrimFunc) -> tirx.PrimFunc:
            if (index := indices.get(kernel.body)) is None:
                return kernel
            return tirx.PrimFunc([], tirx.Evaluate(0), attrs=kernel.attrs).with_attr(_STUB, index)

        nodes = _map_kernels(stub, [[run.module for run in self.runs], self.modules, self.cpu_tir])
        parts = [zlib.compress(ir.save_json(nodes).encode(), 1), *self._kernels.values()]
        runs = [run[:3] for run in self.runs]
        facts = asdict(self.target), runs, list(map(len, parts)), self.weight_offsets
        return b"".join([json.dumps(facts).encode(), b"\n", *parts])

    @staticmethod
    def deserialize(contents: bytes | bytearray) -> PassTrace:
        file = io.BytesIO(contents)
        fields, runs, sizes, offsets = json.loads(file.readline())
        nodes, *kernels = (ir.load_json(zlib.decompress(file.read(n)).decode()) for n in sizes)

        def restore(stub: tirx.PrimFunc) -> tirx.PrimFunc:
            if _STUB not in stub.attrs:
                return stub
            kernel, attrs = kernels[int(stub.attrs[_STUB])], stub.without_attr(_STUB).attrs
            return tirx.PrimFunc(kernel.params, kernel.body, kernel.ret_type, attrs, kernel.span)

        results, modules, tir = _map_kernels(restore, nodes)
        tuples = {name: tuple(x) for name, x in fields.items() if isinstance(x, list)}
        target = CpuTarget(**fields | tuples)
        passes = [PassRun._make((*run, result)) for run, result in zip(runs, results, strict=True)]
        units = cpu_units(tir, target.llvm)
        return PassTrace(target, passes, dict(modules.items()), units, weight_offsets=offsets)


def _map_kernels(change: Callable[[tirx.PrimFunc], tirx.PrimFunc], tree: object) -> tvm_ffi.Array:
    """Applies a change to each TIR function in nested arrays, maps and modules."""

    def visit(node: object) -> object:
        if isinstance(node, tirx.PrimFunc):
            return change(node)
        if isinstance(node, ir.IRModule):
            functions = {name: visit(function) for name, function in node.functions_items()}
            return ir.IRModule(functions, node.attrs, node.global_infos)
        if isinstance(node, tvm_ffi.Map):
            return {name: visit(x) for name, x in node.items()}
        return [*map(visit, node)] if isinstance(node, tvm_ffi.Array) else node

    return tvm_ffi.convert(visit(tvm_ffi.convert(tree)))
