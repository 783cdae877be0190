"""Hands the kernels and the host function to LLVM, or a GPU's kernels to its tool chain."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tessera_tvm import config
from tessera_tvm.errors import TesseraError
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.location import location
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes.failure import internal_error
from tessera_tvm.passes.rewrite import graph_functions
from tessera_tvm.passes.schedule.plans import callee
from tessera_tvm.passes.target.calls import Layout
from tessera_tvm.passes.target.gpu.code import GpuCode, build_unit, check_tools
from tessera_tvm.passes.target.gpu.source import DeviceKernel
from tessera_tvm.passes.target.gpu.stubs import split_kernel
from tessera_tvm.passes.target.host import host_functions
from tessera_tvm.passes.target.kernels import lower_kernel
from tessera_tvm.target import GpuTarget, Target

_CODE = "E_TARGET_CODEGEN"
_KERNELS_TO_A_UNIT = 4


@dataclass(frozen=True)
class Code:
    """Optimised LLVM modules; the last holds the host function."""

    units: list[Any]
    layout: Layout
    device: GpuCode | None

    def write_objects(self, folder: Path) -> list[Path]:
        paths = [folder / f"unit{n}.o" for n in range(len(self.units))]
        _each(lambda pair: pair[0].write_to_file(str(pair[1])), zip(self.units, paths, strict=True))
        return paths


def _each(function: Any, items: Any) -> list[Any]:
    """LLVM runs without the interpreter's lock, and each module has its own context."""
    with ThreadPoolExecutor(config.usable_cores()) as pool:
        return list(pool.map(function, items))


def _build(functions: Sequence[Any], target: Any) -> Any:
    module = tvm.IRModule({str(f.attrs["global_symbol"]): f for f in functions})
    return tvm.get_global_func("target.build.llvm")(tirx.transform.LowerIntrin()(module), target)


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


def _for_cpu(module: Any, spans: dict[Any, Any], llvm: Any) -> list[Any]:
    def build(names: Sequence[Any]) -> Any:
        return _build([lower_kernel(name, module[name], llvm) for name in names], llvm)

    return _in_units(build, list(spans), _KERNELS_TO_A_UNIT, lambda x: (x.name_hint, spans[x]))


def _for_gpu(module: Any, spans: dict[Any, Any], target: GpuTarget) -> tuple[list[Any], GpuCode]:
    """The host functions that launch kernels, and the kernels."""
    check_tools(target)
    kernels: list[DeviceKernel] = []
    stubs: list[Any] = []
    origins: dict[str, tuple[str, Any]] = {}
    for name, span in spans.items():
        origin, first = (name.name_hint, span), len(kernels)
        with _blaming(*origin):
            stubs.append(split_kernel(name, module[name], kernels, target.llvm))
        origins |= {kernel.name: origin for kernel in kernels[first:]}
    size = min(-(-len(kernels) // config.usable_cores()), 4 * _KERNELS_TO_A_UNIT) or 1
    units = _in_units(partial(build_unit, target=target), kernels, size, lambda x: origins[x.name])
    return [_build(stubs, target.llvm)] if stubs else [], GpuCode(target, units)


def generate(module: Any, weights: Weights, symbols: Sequence[str], target: Target) -> Code:
    calls = [v for _, function in graph_functions(module) for v in Graph(function).values.values()]
    spans: dict[Any, Any] = {}
    for call in (call for call in calls if callee(call) is not None):
        spans.setdefault(callee(call), call.span)
    if isinstance(target, GpuTarget):
        units, device = _for_gpu(module, spans, target)
    else:
        units, device = _for_cpu(module, spans, target.llvm), None
    try:
        host, layout = host_functions(module, weights, symbols, target)
        return Code([*units, _build(host, target.llvm)], layout, device)
    except Exception as error:
        raise internal_error("code generation for the host function", error, code=_CODE) from error
