"""Hands the kernels and the host function to LLVM."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tvm
from tvm import tirx

from tessera_tvm import config
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.weights import Weights
from tessera_tvm.passes.failure import internal_error
from tessera_tvm.passes.rewrite import graph_functions
from tessera_tvm.passes.schedule.plans import callee
from tessera_tvm.passes.target.calls import Layout
from tessera_tvm.passes.target.host import host_functions
from tessera_tvm.passes.target.kernels import lower_kernel
from tessera_tvm.target import CpuTarget

_CODE = "E_TARGET_CODEGEN"
_KERNELS_TO_A_UNIT = 4


@dataclass(frozen=True)
class Code:
    """Optimised LLVM modules; the last holds the host function."""

    units: list[Any]
    layout: Layout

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


def generate(module: Any, weights: Weights, symbols: Sequence[str], target: CpuTarget) -> Code:
    llvm = target.llvm
    calls = [v for _, function in graph_functions(module) for v in Graph(function).values.values()]
    spans = {callee(call): call.span for call in reversed(calls) if callee(call) is not None}

    def build(names: Sequence[Any]) -> Any:
        try:
            return _build([lower_kernel(name, module[name], llvm) for name in names], llvm)
        except Exception as error:
            if len(names) > 1:
                for name in names:  # to find the one that is to blame
                    build([name])
            what = f"code generation for {names[0].name_hint}"
            raise internal_error(what, error, spans[names[0]], code=_CODE) from error

    names = list(reversed(spans))
    step = _KERNELS_TO_A_UNIT
    units = _each(build, (names[n : n + step] for n in range(0, len(names), step)))
    try:
        host, layout = host_functions(module, weights, symbols, llvm)
        return Code([*units, _build(host, llvm)], layout)
    except Exception as error:
        raise internal_error("code generation for the host function", error, code=_CODE) from error
