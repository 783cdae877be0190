"""Turns the records that stock MetaSchedule made of a TIR kernel into a plan for that kernel."""

import statistics

import tvm
from tvm import ir, s_tir, tirx
from tvm.s_tir.meta_schedule.trace_apply import schedule_using_anchor_trace
from tvm.target import codegen

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tuning_records import TrialResult
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.workloads import workload_of
from tessera_tvm.passes.database import OWN, DatabaseView, Record, is_of, summary, tvm_target
from tessera_tvm.passes.tile.limits import verify_kernel
from tessera_tvm.schedules.common import traces
from tessera_tvm.schedules.dispatch import lower_kernel, subject_of
from tessera_tvm.schedules.plan import fields_of, with_plan

_FAILED_SECONDS = 1e9  # MetaSchedule gives a candidate that failed a time above this
_MOST_TRIED = 8  # of a kernel's records, the fastest first


def stock_trial(
    view: DatabaseView, name: str, function: tirx.PrimFunc, target: Target
) -> TrialResult | None:
    """Returns the plan of a kernel's best record that applies, and warns of any better one."""
    records = [x for x in view.records(name, function, target) if not _is_own(x)]
    kind = tvm_target(target).kind.name
    suitable = [x for x in records if x.target is None or x.target.kind.name == kind]
    working = [x for x in suitable if _seconds(x) < _FAILED_SECONDS]
    if records and not working:
        kinds = sorted({x.target.kind.name for x in records if x.target is not None})
        why = f"they are for {' and '.join(kinds)}, and the target is {kind}"
        why = "all of them failed when they were tuned" if suitable else why
        view.warn(f"the MetaSchedule records of {name} are not applied: {why}")
    # Times on another model of device say little about this one, so such records come last.
    own = _device(tvm_target(target))
    working.sort(key=lambda x: (_device(x.target) not in ("", own), _seconds(x)))
    for record in working[:_MOST_TRIED]:
        try:
            return _as_trial(view, name, record, function, target)
        except (TesseraError, *traces.TVM_ERRORS) as error:
            why = error.message if isinstance(error, TesseraError) else summary(error)
            view.warn(f"a MetaSchedule record of {name} is not applied: {why}")
    return None


def _is_own(record: Record) -> bool:
    """Tells whether a record is a trial of `tune`, whose entry says if that trial was kept."""
    return record.target is not None and OWN in record.target.keys


def _seconds(record: Record) -> float:
    """Returns a record's mean time. One that was never timed ranks just above the failures."""
    return statistics.fmean([x.value for x in record.run_secs or ()] or [_FAILED_SECONDS / 2])


def _device(target: tvm.target.Target | None) -> str:
    return "" if target is None else str(target.attrs.get("mcpu", target.attrs.get("arch", "")))


def _as_trial(
    view: DatabaseView, name: str, record: Record, function: tirx.PrimFunc, target: Target
) -> TrialResult:
    """Replays a record and lowers the result. Raises an error that says why, if either fails."""
    family, subject = subject_of(function, target)
    space = family.space(subject, target, "fast")
    if not space.takes_traces:
        raise ValueError(f"its {family.name} kernel takes no schedule trace")
    # A schedule that holds the only reference to a copy edits the body that the copy shares.
    workload = workload_of(function)
    schedule = s_tir.Schedule(workload)
    if is_of(record, function):
        record.trace.apply_to_schedule(schedule, remove_postproc=False)
    else:  # the database's module equality is "anchor-block"
        schedule_using_anchor_trace(schedule, record.trace, tvm_target(target))
    _check_schedule(schedule, function, target)
    _check_steps(record, target)
    trace = traces.as_json(schedule.trace)
    fields = fields_of(space.default) | {"trace": trace}
    if (plan := space.plan(fields)) is None:
        raise ValueError("its trace does not fit the kernel")
    kernel, _ = lower_kernel(with_plan(function, family.name, plan), target)
    verify_kernel(kernel, target)
    if any("allreduce" in getattr(x.op, "name", "") for x in nodes_in(kernel.body, ir.Call)):
        raise ValueError("it reduces across a GPU's threads, which Tessera cannot lower")
    blocks = nodes_in(schedule.mod["main"].body, s_tir.SBlock)
    if any("meta_schedule.layout_rewrite_preproc" in x.annotations for x in blocks):
        view.warn(
            f"the MetaSchedule record of {name} repacks an operand, which it was timed without: "
            "that now happens at each call; tune it without `layout_free_buffers` to count that"
        )
    device = _device(record.target)
    origin = f", tuned for {device}" * (device not in ("", _device(tvm_target(target))))
    return TrialResult(fields, note=f"tuned: from a MetaSchedule database{origin}")


def _check_schedule(schedule: s_tir.Schedule, function: tirx.PrimFunc, target: Target) -> None:
    scheduled = schedule.mod["main"]
    if not all(a.same_as(b) for a, b in zip(scheduled.params, function.params, strict=True)):
        raise ValueError("it changes the layout of an operand or a result, which callers keep")
    loops = nodes_in(scheduled.body, tirx.For)
    if isinstance(target, CpuTarget) and any(x.thread_binding is not None for x in loops):
        raise ValueError("it binds loops to a GPU's threads, and the target is a CPU")


def _check_steps(record: Record, target: Target) -> None:
    for step in record.trace.insts:
        if step.kind.name.startswith("Unsafe"):
            raise ValueError(f"its step {step.kind.name} can change the kernel's results")
        if step.kind.name != "Tensorize":
            continue
        if not isinstance(target, CpuTarget):
            raise ValueError(f"Tessera's GPU code cannot use the tensor intrinsic {step.attrs[0]}")
        if record.target is not None and (lacking := _lacking(target, record.target)):
            raise ValueError(
                f"its tensor intrinsic {step.attrs[0]} may need {lacking}, which the target lacks"
            )


def _lacking(target: CpuTarget, tuned_for: tvm.target.Target) -> str:
    """Names the vector instruction sets that one CPU has and the target does not."""
    had, has = (set(map(str, codegen.llvm_get_cpu_features(x))) for x in (tuned_for, target.llvm))
    vectors = ("sse", "ssse", "avx", "amx", "fma", "neon", "dotprod", "i8mm", "sve", "sme", "bf16")
    return ", ".join(sorted(x for x in had - has if x.startswith(vectors)))
