"""Kernels that arrive as TIR: TVM's own definitions, and the front ends' sorts and scatters.

Their outer spatial loops go to the thread pool, and LLVM vectorizes the innermost.
"""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any, ClassVar

from tvm import s_tir, tirx

from tessera_tvm.ir.types import as_dim, numel
from tessera_tvm.schedules.cpu.pointwise import task_grain
from tessera_tvm.schedules.family import Plan
from tessera_tvm.target import CpuTarget

NAME = "fallback"


@dataclass(frozen=True)
class FallbackPlan(Plan):
    parallel: bool

    PLAIN: ClassVar = {"parallel": False}


def choose(function: Any, target: CpuTarget) -> FallbackPlan:
    if not function.attrs.get("s_tir", False):
        return FallbackPlan("its loops were written by hand", False)
    sizes = [numel(map(as_dim, p.shape)) for p in function.params if tirx.is_buffer_var(p)]
    if all(isinstance(size, int) and size <= task_grain(target) for size in sizes):
        return FallbackPlan("too small to share between threads", False)
    return FallbackPlan("outer spatial loops are shared between threads", True)


def emit(function: Any, plan: FallbackPlan) -> Any:
    if not plan.parallel:
        return function
    schedule = s_tir.Schedule(function)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        kinds = [axis.iter_type for axis in schedule.get(block).iter_vars]
        spatial = next((n for n, kind in enumerate(kinds) if kind != tirx.IterVar.DataPar), None)
        loops = schedule.get_loops(block)
        outer = loops[: max(len(loops) - 1, 1) if spatial is None else spatial]
        if outer:
            # A block that TVM cannot prove independent stays on one thread.
            with contextlib.suppress(s_tir.ScheduleError):
                schedule.parallel(schedule.fuse(*outer))
    return schedule.mod["main"]
