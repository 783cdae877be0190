"""TIR functions that are written with TVM's schedulable blocks."""

from __future__ import annotations

import contextlib
import json
from typing import Any

import tvm
from tvm import s_tir, tirx

from tessera_tvm.ir.types import symbols_in


def apply(function: Any, *passes: Any) -> Any:
    return tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"]


def parallelize(function: Any, keep_innermost: bool) -> Any:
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


def accepts_traces(function: Any) -> bool:
    """Whether MetaSchedule's generic rules can schedule it: it has blocks, and no symbolic size."""
    shapes = [x.shape if tirx.is_buffer_var(x) else x for x in function.params]
    return bool(function.attrs.get("s_tir", False)) and not symbols_in(shapes)


def apply_trace(function: Any, trace: str) -> Any:
    """The function as a trace of those rules, in JSON, schedules it."""
    schedule = s_tir.Schedule(function)
    s_tir.Trace.apply_json_to_schedule(json.loads(trace), schedule)
    return schedule.mod["main"]


def trace_applies(function: Any, trace: str) -> bool:
    try:
        return not trace or apply_trace(function, trace) is not None
    except Exception:  # TVM refuses with whichever class is nearest
        return False
