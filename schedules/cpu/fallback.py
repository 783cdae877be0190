"""Kernels that arrive as TIR: TVM's own definitions, and the front ends' sorts and scatters.

Their outer spatial loops go to the thread pool, and LLVM vectorizes the innermost.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import tirx

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.types import as_dim, numel
from tessera_tvm.schedules.common.blocks import parallelized, replayed
from tessera_tvm.schedules.cpu.pointwise import task_grain
from tessera_tvm.schedules.family import Family, Plan


@dataclass(frozen=True)
class FallbackPlan(Plan):
    parallel: bool
    trace: str = ""  # of MetaSchedule's rules, in place of our own schedule

    PLAIN: ClassVar = {"parallel": False, "trace": ""}


def choose(function: Any, target: CpuTarget) -> FallbackPlan:
    if not function.attrs.get("s_tir", False):
        return FallbackPlan("its loops were written by hand", False)
    sizes = [numel(map(as_dim, p.shape)) for p in function.params if tirx.is_buffer_var(p)]
    if all(isinstance(size, int) and size <= task_grain(target) for size in sizes):
        return FallbackPlan("too small to share between threads", False)
    return FallbackPlan("outer spatial loops are shared between threads", True)


def emit(function: Any, plan: FallbackPlan, target: CpuTarget) -> Any:
    if plan.trace:
        return replayed(function, plan.trace)
    return parallelized(function, keep_innermost=True) if plan.parallel else function


FALLBACK = Family("fallback", (), FallbackPlan, choose, emit)
