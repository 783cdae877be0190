"""Generates the code of a Tile IR module: its CPU or GPU kernels, and its host function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import tvm
from tvm import ir, tirx

from tessera_tvm.base import progress
from tessera_tvm.base.parallel import parallel_map
from tessera_tvm.base.target import CpuTarget, GpuTarget, Target
from tessera_tvm.codegen.abi import symbol_of
from tessera_tvm.codegen.cpu.units import (
    CpuKernel,
    SerializedKernels,
    batches,
    compile_batch,
    kernel_unit,
    name_kernels,
)
from tessera_tvm.codegen.failure import attribute_errors_to
from tessera_tvm.codegen.host.emitter import MemoryLayout
from tessera_tvm.codegen.host.entry_points import host_functions, needs_optimization
from tessera_tvm.codegen.llvm_unit import LlvmUnit, object_key, serialized
from tessera_tvm.ir.graph import kernel_calls
from tessera_tvm.ir.loops import routines_of
from tessera_tvm.ir.weight_layout import WeightLayout

if TYPE_CHECKING:
    from tessera_tvm.codegen.gpu.device_code import GpuCode

# For a CPU: its distinct kernels with their names, and its host functions.
CpuTir = tuple[Sequence[tuple[ir.GlobalVar, tirx.PrimFunc]], Sequence[tirx.PrimFunc]]


@dataclass(frozen=True)
class GeneratedCode:
    objects: list[bytes]  # the last one holds the host function
    units: list[LlvmUnit]  # for listings of a CPU's code, with each kernel on its own
    layout: MemoryLayout
    device: GpuCode | None
    symbols: dict[str, list[str]]  # the names of each kernel's functions in the generated code
    cpu_tir: CpuTir  # lets `cpu_units` recreate the units of a cached model
    serialized: SerializedKernels

    def write_objects(self, folder: Path) -> list[Path]:
        paths = [folder / f"unit{n}.o" for n in range(len(self.objects))]
        for contents, path in zip(self.objects, paths, strict=True):
            path.write_bytes(contents)
        return paths


@dataclass(frozen=True)
class _Host:
    functions: list[tirx.PrimFunc]
    layout: MemoryLayout
    object_file: bytes


def generate(
    module: ir.IRModule,
    weights: WeightLayout,
    size_names: Sequence[str],
    target: Target,
    cached: bool,
) -> GeneratedCode:
    """Compiles a module. `size_names` lists its symbolic sizes in the runtime's order."""

    def compile_host(module: ir.IRModule) -> _Host:
        with attribute_errors_to("the host function", None):
            functions, layout = host_functions(module, weights, size_names, target)
            key = object_key(serialized(functions), target.llvm) if cached else None
            return _Host(functions, layout, _host_unit(functions, target.llvm, key).object_file())

    if isinstance(target, GpuTarget):
        return _generate_for_gpu(module, target, compile_host)
    return _generate_for_cpu(module, target, compile_host, cached)


def cpu_units(tir: CpuTir, llvm: tvm.target.Target) -> list[LlvmUnit]:
    kernels, host = tir
    return [*(kernel_unit([kernel], llvm) for kernel in kernels), _host_unit(host, llvm)]


def _host_unit(
    functions: Sequence[tirx.PrimFunc], llvm: tvm.target.Target, key: str | None = None
) -> LlvmUnit:
    if not needs_optimization(functions):
        llvm = tvm.target.Target({**llvm.export(), "opt-level": 0})
    return LlvmUnit(lambda: functions, llvm, key)


def _generate_for_cpu(
    module: ir.IRModule,
    target: CpuTarget,
    compile_host: Callable[[ir.IRModule], _Host],
    cached: bool,
) -> GeneratedCode:
    """Uses threads, which suffice since LLVM releases the GIL and its modules share no context."""
    llvm = target.llvm
    module, kernels, texts = name_kernels(module, llvm)
    advance = progress.counter(len(kernels), "kernels")

    def compile_kernels(batch: Sequence[CpuKernel]) -> bytes:
        contents = compile_batch(batch, llvm, cached)
        advance(len(batch))
        return contents

    # The host function is emitted in Python, so it starts first, beside LLVM's largest unit.
    jobs: list[Callable[[], _Host | bytes]] = [partial(compile_host, module)]
    jobs += [partial(compile_kernels, batch) for batch in batches(kernels)]
    results = parallel_map(lambda job: job(), jobs)
    host, objects = cast(_Host, results[0]), cast(list[bytes], results[1:])
    tir = [(kernel.name, kernel.function) for kernel in kernels], host.functions
    symbols = {
        name.name_hint: [symbol_of(name, module[name]), *routines_of(module[name])]
        for name in kernel_calls(module)
    }
    objects, units = [*objects, host.object_file], cpu_units(tir, llvm)
    return GeneratedCode(objects, units, host.layout, None, symbols, tir, texts)


def _generate_for_gpu(
    module: ir.IRModule, target: GpuTarget, compile_host: Callable[[ir.IRModule], _Host]
) -> GeneratedCode:
    from tessera_tvm.codegen.gpu.units import compile_kernels

    launchers, device, symbols = compile_kernels(module, target)
    host = compile_host(module)
    with attribute_errors_to("the host function", None):
        objects = [LlvmUnit(lambda: launchers, target.llvm).object_file()] if launchers else []
    tir: CpuTir = [], host.functions
    return GeneratedCode([*objects, host.object_file], [], host.layout, device, symbols, tir, {})
