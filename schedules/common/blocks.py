"""Schedules TIR functions that are written with TVM's schedulable blocks (S-TIR)."""

import contextlib
import json

import tvm
import tvm_ffi
from tvm import s_tir, tirx

from tessera_tvm.ir.tir_nodes import nodes_in


def apply(function: tirx.PrimFunc, *passes: tvm.transform.Pass) -> tirx.PrimFunc:
    """Runs TVM's passes in a context of their own, which the user's settings do not reach."""
    with tvm.transform.PassContext():
        return tvm.transform.Sequential(passes)(tvm.IRModule({"main": function}))["main"]


def has_blocks(function: tirx.PrimFunc) -> bool:
    """Tells whether blocks make all of a function's stores. TVM's checks see no other stores."""

    def only_blocks(statement: tirx.Stmt) -> bool:
        if isinstance(statement, tirx.SeqStmt):
            return all(map(only_blocks, statement.seq))
        if isinstance(statement, tirx.For):
            return only_blocks(statement.body)
        return isinstance(statement, s_tir.SBlockRealize)

    root = function.body
    is_root = isinstance(root, s_tir.SBlockRealize) and root.block.name_hint == "root"
    return bool(function.attrs.get("s_tir", False)) and is_root and only_blocks(root.block.body)


def parallelize(function: tirx.PrimFunc, keep_innermost: bool) -> tirx.PrimFunc:
    """Fuses the leading spatial loops of each block into one parallel loop."""
    if not has_blocks(function):
        return function
    schedule = s_tir.Schedule(function)
    for block in schedule.get_child_blocks(schedule.get_sblock("root")):
        kinds = [axis.iter_type for axis in schedule.get(block).iter_vars]
        spatial = next((n for n, kind in enumerate(kinds) if kind != tirx.IterVar.DataPar), None)
        loops = schedule.get_loops(block)
        outer = loops[: max(len(loops) - keep_innermost, 1) if spatial is None else spatial]
        if outer and all(schedule.get(x).kind == tirx.ForKind.SERIAL for x in outer):
            # A block that TVM cannot prove independent stays on one thread.
            with contextlib.suppress(s_tir.ScheduleError):
                schedule.parallel(schedule.fuse(*outer))
    return schedule.mod["main"]


def with_safe_vectors(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Makes a vectorized loop serial if it defines an array or a variable.

    TVM's vectorizer lets all lanes share such an array, and loses such a variable.
    """

    def visit(loop: tirx.For) -> tirx.Stmt:
        is_vector = loop.kind == tirx.ForKind.VECTORIZED
        if is_vector and (nodes_in(loop.body, tirx.AllocBuffer) or nodes_in(loop.body, tirx.Bind)):
            return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)
        return loop

    return function.with_body(tvm_ffi.structural_map(function.body, (tirx.For, visit)))


def accepts_traces(function: tirx.PrimFunc) -> bool:
    """Tells whether MetaSchedule can schedule a function: it has blocks, and no schedule yet."""
    loops = nodes_in(function.body, tirx.For) if has_blocks(function) else []
    return bool(loops) and all(loop.kind == tirx.ForKind.SERIAL for loop in loops)


def replay(function: tirx.PrimFunc, trace: str) -> s_tir.Schedule:
    """Returns the schedule that a MetaSchedule trace in JSON gives a function."""
    schedule = s_tir.Schedule(function)
    s_tir.Trace.apply_json_to_schedule(json.loads(trace), schedule)
    return schedule


def apply_trace(function: tirx.PrimFunc, trace: str) -> tirx.PrimFunc:
    return replay(function, trace).mod["main"]
