"""TIR functions that are written with TVM's schedulable blocks."""

from __future__ import annotations

import contextlib
from typing import Any

import tvm
from tvm import s_tir, tirx


def apply(function: Any, *passes: Any) -> Any:
    return tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"]


def parallelized(function: Any, keep_innermost: bool) -> Any:
    """Each block's leading spatial loops as one parallel loop."""
    schedule = s_tir.Schedule(function)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        kinds = [axis.iter_type for axis in schedule.get(block).iter_vars]
        spatial = next((n for n, kind in enumerate(kinds) if kind != tirx.IterVar.DataPar), None)
        loops = schedule.get_loops(block)
        outer = loops[: max(len(loops) - keep_innermost, 1) if spatial is None else spatial]
        if outer:
            # A block that TVM cannot prove independent stays on one thread.
            with contextlib.suppress(s_tir.ScheduleError):
                schedule.parallel(schedule.fuse(*outer))
    return schedule.mod["main"]
