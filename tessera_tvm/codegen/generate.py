"""Generates the code of a Tile IR module: its CPU or GPU kernels, and its host function."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import tvm
from tvm import ir, tirx

from tessera_tvm.base import affinity, config
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.codegen.abi import SYMBOL, symbol_of
from tessera_tvm.codegen.cpu.kernels import lower_kernel
from tessera_tvm.codegen.gpu.device_code import GpuCode, build_unit, check_tools
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.gpu.launcher import split_kernel
from tessera_tvm.codegen.gpu.toolchain import DeviceUnit
from tessera_tvm.codegen.host.emitter import MemoryLayout
from tessera_tvm.codegen.host.entry_points import host_functions
from tessera_tvm.codegen.llvm_unit import LlvmUnit, object_key
from tessera_tvm.ir.graph import kernel_calls
from tessera_tvm.ir.location import location
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes.failure import internal_error

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
# For a CPU: its distinct kernels with their names, and its host functions.
CpuTir = tuple[Sequence[tuple[ir.GlobalVar, tirx.PrimFunc]], Sequence[tirx.PrimFunc]]

_MAX_KERNELS_PER_GPU_UNIT = 16


@dataclass(frozen=True)
class GeneratedCode:
    units: list[LlvmUnit]  # the last one holds the host function
    layout: MemoryLayout
    device: GpuCode | None
    symbols: dict[str, list[str]]  # the names of each kernel's functions in the generated code
    cpu_tir: CpuTir  # lets `cpu_units` recreate the units of a cached model

    def write_objects(self, folder: Path) -> list[Path]:
        paths = [folder / f"unit{n}.o" for n in range(len(self.units))]
        for unit, path in zip(self.units, paths, strict=True):
            path.write_bytes(unit.object_file())
        return paths


def generate(
    module: ir.IRModule, weights: Weights, size_names: Sequence[str], target: Target, cached: bool
) -> GeneratedCode:
    """Compiles a module. `size_names` lists its symbolic sizes in the runtime's order."""
    llvm, device, kernels = target.llvm, None, []
    if isinstance(target, GpuTarget):
        units, device, symbols = _generate_gpu_kernels(module, target)
    else:
        module, distinct = _generate_cpu_kernels(module, llvm, cached)
        units, kernels = list(distinct.values()), [(name, module[name]) for name in distinct]
        symbols = {name.name_hint: [symbol_of(name, module[name])] for name in kernel_calls(module)}
    with _attribute_errors_to("the host function", None):
        host, layout = host_functions(module, weights, size_names, target)
        units.append(LlvmUnit(lambda: host, llvm, object_key(host, llvm) if cached else None))
        for unit in units:
            unit.object_file()
    return GeneratedCode(units, layout, device, symbols, (kernels, host))


def cpu_units(tir: CpuTir, llvm: tvm.target.Target) -> list[LlvmUnit]:
    kernels, host = tir
    return [*(_kernel_unit(*kernel, llvm) for kernel in kernels), LlvmUnit(lambda: host, llvm)]


def _kernel_unit(
    name: ir.GlobalVar, kernel: tirx.PrimFunc, llvm: tvm.target.Target, key: str | None = None
) -> LlvmUnit:
    return LlvmUnit(lambda: [lower_kernel(name, kernel, llvm)], llvm, key)


def _generate_cpu_kernels(
    module: ir.IRModule, llvm: tvm.target.Target, cached: bool
) -> tuple[ir.IRModule, dict[ir.GlobalVar, LlvmUnit]]:
    """Returns the module with a symbol on each kernel, and a unit for each distinct kernel.

    A kernel's symbol is derived from its contents, so that other models can share its object file.
    """
    functions, calls = dict(module.functions_items()), kernel_calls(module)
    units: dict[ir.GlobalVar, LlvmUnit] = {}
    first_with_key: dict[str, ir.GlobalVar] = {}
    for name in calls:
        stem = re.sub(r"_\d+$", "", symbol_of(name, functions[name]))
        key = object_key(functions[name].with_attr(SYMBOL, stem), llvm)
        functions[name] = functions[name].with_attr(SYMBOL, f"{stem}_{key[:8]}")
        if first_with_key.setdefault(key, name) is name:
            units[name] = _kernel_unit(name, functions[name], llvm, key if cached else None)

    def build(name: ir.GlobalVar) -> None:
        with _attribute_errors_to(name.name_hint, calls[name].span):
            units[name].object_file()

    _parallel_map(build, units)
    return ir.IRModule(functions), units


def _generate_gpu_kernels(
    module: ir.IRModule, target: GpuTarget
) -> tuple[list[LlvmUnit], GpuCode, dict[str, list[str]]]:
    """Returns the unit of the launchers, the device code, and each kernel's device symbols."""
    check_tools(target)
    kernels: list[DeviceKernel] = []
    launchers: list[tirx.PrimFunc] = []
    origins: dict[str, tuple[str, ir.Span | None]] = {}
    symbols: dict[str, list[str]] = {}
    for name, call in kernel_calls(module).items():
        origin, first = (name.name_hint, call.span), len(kernels)
        with _attribute_errors_to(*origin):
            launchers.append(split_kernel(name, module[name], kernels, target.llvm))
        symbols[name.name_hint] = [kernel.name for kernel in kernels[first:]]
        origins |= dict.fromkeys(symbols[name.name_hint], origin)

    def build(batch: list[DeviceKernel]) -> DeviceUnit:
        try:
            return build_unit(batch, target)
        except Exception:
            for kernel in batch if len(batch) > 1 else ():  # find the kernel that is at fault
                build([kernel])
            with _attribute_errors_to(*origins[batch[0].name]):
                raise

    size = min(-(-len(kernels) // config.usable_cores()), _MAX_KERNELS_PER_GPU_UNIT) or 1
    units = _parallel_map(build, (kernels[n : n + size] for n in range(0, len(kernels), size)))
    host_units = [LlvmUnit(lambda: launchers, target.llvm)] if launchers else []
    return host_units, GpuCode(target, units), symbols


def _parallel_map(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> list[_Result]:
    """Maps over threads, which suffice since LLVM releases the GIL and modules share no context."""
    with ThreadPoolExecutor(config.usable_cores()) as pool:
        return list(pool.map(affinity.unpinned(function), items))


@contextmanager
def _attribute_errors_to(name: str, span: ir.Span | None) -> Iterator[None]:
    try:
        yield
    except TesseraError as error:
        error.place(location(span))
        error.place(f"kernel {name}")
        raise
    except Exception as error:
        what = f"code generation for {name}"
        raise internal_error(what, error, span, code="E_TARGET_CODEGEN") from error
