"""Lists every kernel of a model as a task, and says why one cannot be tuned."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tvm import ir, tirx

from tessera_tvm.base.tuning_records import Key
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.graph import Graph, callee, graph_functions
from tessera_tvm.ir.plan import plan_fields
from tessera_tvm.ir.types import symbols_in
from tessera_tvm.passes.schedule.plans import ASKED_FOR
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.schedules.dispatch import subject_of
from tessera_tvm.schedules.keys import key_of
from tessera_tvm.schedules.plan import TYPICAL_SIZE
from tessera_tvm.tuning.tasks import Sizes, Task

FIXED = "fixed"  # as a key's policy, this keeps kernels apart from equal ones that can be tuned

# The seconds that one call of the model spends in each task, and under None in host code.
Times = Mapping[Key | None, float]


def find_tasks(lowering: Lowering, sizes: list[Sizes], policy: str) -> list[Task]:
    """Returns a task for each workload. Every kernel that the model calls is in one of them."""
    module = lowering.module("schedule")
    tasks: dict[object, Task] = {}
    known: dict[ir.GlobalVar, Task] = {}
    for _, function in graph_functions(module):
        graph = Graph(function)
        for call in graph.values.values():
            if (name := callee(call)) is None:
                continue
            if name not in known:
                task = _task(lowering, module[name], call, set(graph.weights), sizes, policy)
                known[name] = tasks.setdefault(task.key, task)
            known[name].kernels.append(name.name_hint)
    return list(tasks.values())


def _task(
    lowering: Lowering,
    kernel: ir.BaseFunc,
    call: ir.Call,
    weights: set[ir.Var],
    sizes: list[Sizes],
    policy: str,
) -> Task:
    target = lowering.options.target
    family, subject = subject_of(kernel, target)
    is_fixed = plan_fields(kernel)["reason"].endswith(ASKED_FOR)
    key = key_of(kernel, family, subject, target)
    key = dataclasses.replace(key, policy=FIXED if is_fixed else policy)
    space = family.space(subject, target, policy)
    task = Task(key, family, space, kernel, call, weights, lowering.options, sizes)
    assumed = dict.fromkeys(sizes_from_data(task, sizes[0]), TYPICAL_SIZE)
    task.sizes = [x | assumed for x in sizes]
    return task


def times_by_task(tasks: Sequence[Task], artifact: Artifact, sites: Sequence[float]) -> Times:
    """Sums the seconds that were measured at each of an artifact's call sites."""
    keys = {kernel: task.key for task in tasks for kernel in task.kernels}
    totals = defaultdict[Key | None, float](float)
    for site, seconds in zip(artifact.sites, sites, strict=True):
        totals[keys.get(site.kernel)] += seconds
    return totals


def sizes_from_data(task: Task, given: Sizes) -> list[str]:
    """Names a kernel's symbolic sizes that the shapes of the model's inputs do not decide."""
    return [symbol.name for symbol in task.symbols if symbol.name not in given]


def obstacle(task: Task, given: Sizes) -> str:
    """Says why a task cannot be tuned at the `given` sizes. The text is empty if it can be."""
    is_tir = isinstance(task.function, tirx.PrimFunc)
    if (choice := f"plan_{task.family.name}") in task.options.disabled:
        return f"{choice} is disabled"
    if task.key.policy == FIXED:
        return str(plan_fields(task.function)["reason"])
    if task.space.size == 1 and not task.space.takes_traces:
        if task.family.space(task.anchor, task.options.target, "fast").size > 1:
            return "its other plans round differently; reorder=True allows them"
        if task.family.name != "fallback":
            return f"the {task.family.name} family has only one plan for it"
        if not task.function.attrs.get("s_tir", False):
            return "it is written as plain loops, and MetaSchedule needs blocks, as TE gives them"
        return f"MetaSchedule cannot schedule it ({task.space.default.reason})"
    # A family's plan serves every size, so a typical one will do, if no data has to match it.
    free = {x.name for x in symbols_in([x.ty for x in task.tensors])}
    if any(is_tir or name not in free for name in sizes_from_data(task, given)):
        return "its sizes depend on the data, so it cannot be timed by itself"
    return ""
