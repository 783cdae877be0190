"""Schedules TIR functions that are written with TVM's schedulable blocks (S-TIR)."""

import contextlib
import json

import tvm
from tvm import s_tir, tirx

from tessera_tvm.base.logging import LOG
from tessera_tvm.ir.types import symbols_in


def apply(function: tirx.PrimFunc, *passes: tvm.transform.Pass) -> tirx.PrimFunc:
    return tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"]


def parallelize(function: tirx.PrimFunc, keep_innermost: bool) -> tirx.PrimFunc:
    """Fuses the leading spatial loops of each block into one parallel loop."""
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


def accepts_traces(function: tirx.PrimFunc) -> bool:
    """Tells whether MetaSchedule can schedule a function, which needs blocks and static sizes."""
    shapes = [x.shape if tirx.is_buffer_var(x) else x for x in function.params]
    return bool(function.attrs.get("s_tir", False)) and not symbols_in(shapes)


def apply_trace(function: tirx.PrimFunc, trace: str) -> tirx.PrimFunc:
    """Schedules a function by a MetaSchedule trace in JSON."""
    schedule = s_tir.Schedule(function)
    s_tir.Trace.apply_json_to_schedule(json.loads(trace), schedule)
    return schedule.mod["main"]


def trace_applies(function: tirx.PrimFunc, trace: str) -> bool:
    """Tells whether a trace, which may come from a stale or damaged record, fits a function."""
    try:
        return not trace or apply_trace(function, trace) is not None
    except (RuntimeError, ValueError, TypeError, LookupError) as error:  # as TVM's errors arrive
        LOG.debug("a MetaSchedule trace does not apply: %s", error)
        return False
