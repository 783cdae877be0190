"""Makes stock `extract_tasks` and `tune_relax` see only the kernels that Tessera leaves to them.

Alone, TVM would find no task in a module that is lowered for its VM, and in Tile IR it would take
Tessera's own kernels for tasks, and then fail on them. Other modules get TVM's own answer.
"""

from collections.abc import Callable, Sequence

import tvm
from tvm import tirx
from tvm.s_tir.meta_schedule import ExtractedTask

from tessera_tvm.base.logging import LOG
from tessera_tvm.ir.plan import PLAN
from tessera_tvm.ir.types import symbols_in
from tessera_tvm.ir.workloads import own_attributes, unscheduled, workload_of

Extractor = Callable[[tvm.IRModule, tvm.target.Target, str], Sequence[ExtractedTask]]


def extract_tasks(
    stock: Extractor, module: tvm.IRModule, target: tvm.target.Target, equality: str
) -> Sequence[ExtractedTask]:
    module = unscheduled(module)
    found, tasks = stock(module, target, equality), []
    is_planned = any(PLAN in function.attrs for function in module.functions.values())
    if not is_planned and not any("num_input" in x.attrs for x in module.functions.values()):
        return found
    for task in found:
        function = task.mod["main"]
        if not function.attrs.get("s_tir", False):
            LOG.info("%s is no task for MetaSchedule, since it has no blocks", task.task_name)
        elif not own_attributes(function):
            tasks.append(task)
        elif symbols_in([x.shape if tirx.is_buffer_var(x) else x for x in function.params]):
            message = "%s is no task for MetaSchedule, as its sizes are symbolic: use tessera.tune"
            LOG.warning(message, task.task_name)
        else:
            workload = workload_of(function)
            tasks.append(ExtractedTask(task.task_name, workload, target, [workload], task.weight))
    if is_planned and not tasks:
        LOG.warning("no kernel is left to MetaSchedule; tessera.tune tunes Tessera's own")
    return tasks
