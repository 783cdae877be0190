"""Hands the kernels and the host function to LLVM, or a GPU's kernels to its tool chain."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tvm

from tessera_tvm.base import affinity, config
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.codegen import object_cache
from tessera_tvm.codegen.cpu.kernels import SYMBOL, lower_kernel, symbol_of
from tessera_tvm.codegen.gpu.device_code import GpuCode, build_unit, check_tools
from tessera_tvm.codegen.gpu.kernel_printer import DeviceKernel
from tessera_tvm.codegen.gpu.launcher import split_kernel
from tessera_tvm.codegen.host.entry_points import host_functions
from tessera_tvm.codegen.host.functions import Layout
from tessera_tvm.codegen.llvm_unit import Unit
from tessera_tvm.ir.graph import Graph, callee, graph_functions
from tessera_tvm.ir.location import location
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes.failure import internal_error

_CODE = "E_TARGET_CODEGEN"
_MOST_GPU_KERNELS = 16  # to a unit


@dataclass(frozen=True)
class Code:
    """The last unit holds the host function."""

    units: list[Unit]
    layout: Layout
    device: GpuCode | None
    symbols: dict[str, list[str]]  # by kernel, the names of its functions in the generated code
    sources: Any  # for a CPU, the TIR from which `units_of` makes the units again

    def write_objects(self, folder: Path) -> list[Path]:
        paths = [folder / f"unit{n}.o" for n in range(len(self.units))]
        for unit, path in zip(self.units, paths, strict=True):
            path.write_bytes(unit.object_file())
        return paths


def _each(function: Any, items: Any) -> list[Any]:
    """LLVM runs without the interpreter's lock, and each module has its own context."""
    with ThreadPoolExecutor(config.usable_cores()) as pool:
        return list(pool.map(affinity.unpinned(function), items))


@contextmanager
def _blaming(name: str, span: Any) -> Iterator[None]:
    try:
        yield
    except TesseraError as error:
        error.place(location(span))
        error.place(f"kernel {name}")
        raise
    except Exception as error:
        raise internal_error(f"code generation for {name}", error, span, code=_CODE) from error


def _in_units(build: Any, items: Sequence[Any], size: int, blame: Any) -> list[Any]:
    """`build` on a few items at a time. `blame(item)` gives its name and its span."""

    def unit(some: Sequence[Any]) -> Any:
        try:
            return build(some)
        except Exception:
            for item in some if len(some) > 1 else ():  # to find the one that is to blame
                unit([item])
            with _blaming(*blame(some[0])):
                raise

    return _each(unit, (items[n : n + size] for n in range(0, len(items), size)))


def _for_cpu(module: Any, spans: dict[Any, Any], llvm: Any, cached: bool) -> tuple[Any, Any]:
    """A name and a unit for each kernel, and the module with each kernel's symbol.

    A symbol comes from the kernel's contents, so that other models can use its object file.
    """
    functions = dict(module.functions_items())
    units: dict[str, tuple[Any, Unit]] = {}
    for name in spans:
        stem = re.sub(r"_\d+$", "", symbol_of(name, functions[name]))
        key = object_cache.digest(functions[name].with_attr(SYMBOL, stem), llvm)
        functions[name] = function = functions[name].with_attr(SYMBOL, f"{stem}_{key[:8]}")
        lower = partial(_lowered, name, function, llvm)
        units.setdefault(key, (name, Unit(lower, llvm, key if cached else None)))

    def build(pair: tuple[Any, Unit]) -> tuple[Any, Unit]:
        with _blaming(pair[0].name_hint, spans[pair[0]]):
            pair[1].object_file()
        return pair

    return _each(build, units.values()), tvm.IRModule(functions)


def _lowered(name: Any, function: Any, llvm: Any) -> list[Any]:
    return [lower_kernel(name, function, llvm)]


def units_of(sources: Any, llvm: Any) -> list[Unit]:
    kernels, host = sources
    units = [Unit(partial(_lowered, name, tir, llvm), llvm, None) for name, tir in kernels]
    return [*units, Unit(lambda: host, llvm, None)]


def _for_gpu(module: Any, spans: dict[Any, Any], target: GpuTarget) -> tuple[Any, GpuCode, Any]:
    """The host functions that launch kernels, the kernels, and their symbols."""
    check_tools(target)
    kernels: list[DeviceKernel] = []
    stubs: list[Any] = []
    origins: dict[str, tuple[str, Any]] = {}
    symbols: dict[str, list[str]] = {}
    for name, span in spans.items():
        origin, first = (name.name_hint, span), len(kernels)
        with _blaming(*origin):
            stubs.append(split_kernel(name, module[name], kernels, target.llvm))
        origins |= {kernel.name: origin for kernel in kernels[first:]}
        symbols[name.name_hint] = [kernel.name for kernel in kernels[first:]]
    size = min(-(-len(kernels) // config.usable_cores()), _MOST_GPU_KERNELS) or 1
    units = _in_units(partial(build_unit, target=target), kernels, size, lambda x: origins[x.name])
    launchers = [Unit(lambda: stubs, target.llvm, None)] if stubs else []
    return launchers, GpuCode(target, units), symbols


def generate(
    module: Any, weights: Weights, symbols: Sequence[str], target: Target, cached: bool
) -> Code:
    calls = [v for _, function in graph_functions(module) for v in Graph(function).values.values()]
    spans: dict[Any, Any] = {}
    for call in (call for call in calls if callee(call) is not None):
        spans.setdefault(callee(call), call.span)
    device, kernels = None, []
    if isinstance(target, GpuTarget):
        units, device, linked = _for_gpu(module, spans, target)
    else:
        named, module = _for_cpu(module, spans, target.llvm, cached)
        units, kernels = [unit for _, unit in named], [(name, module[name]) for name, _ in named]
        linked = {name.name_hint: [symbol_of(name, module[name])] for name in spans}
    with _blaming("the host function", None):
        host, layout = host_functions(module, weights, symbols, target)
        units.append(
            Unit(
                lambda: host,
                target.llvm,
                object_cache.digest(host, target.llvm) if cached else None,
            )
        )
        for unit in units:
            unit.object_file()
    return Code(units, layout, device, linked, (kernels, host))
