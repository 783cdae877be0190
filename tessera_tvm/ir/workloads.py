"""Gives a module's TIR kernels as MetaSchedule's workloads, also after they have been scheduled."""

import numpy as np
import tvm
from tvm import ir, tirx

_SOURCE = "tessera.schedule_ir"  # a module's attribute; a tensor, so that it prints as metadata


def own_attributes(function: ir.BaseFunc) -> list[str]:
    return [name for name in map(str, function.attrs.keys()) if name.startswith("tessera.")]


def workload_of(function: tirx.PrimFunc) -> tvm.IRModule:
    """Returns a kernel as stock `extract_tasks` would, without its plan or other marks of ours."""
    from tvm.s_tir.meta_schedule.tune_context import _normalize_mod

    for name in own_attributes(function):
        function = function.without_attr(name)
    return _normalize_mod(function)


def with_workloads(lowered: tvm.IRModule, schedule: tvm.IRModule) -> tvm.IRModule:
    """Attaches the Schedule IR that a module came from, if that has kernels for MetaSchedule."""
    functions = schedule.functions.values()
    if not any(isinstance(x, tirx.PrimFunc) and x.attrs.get("s_tir", False) for x in functions):
        return lowered
    data = np.frombuffer(bytearray(tvm.ir.save_json(schedule).encode()), np.uint8)
    return lowered.with_attr(_SOURCE, tvm.runtime.tensor(data))


def unscheduled(module: tvm.IRModule) -> tvm.IRModule:
    """Returns the module that `with_workloads` attached, or else the module itself."""
    if not module.attrs or _SOURCE not in module.attrs:
        return module
    return tvm.ir.load_json(module.attrs[_SOURCE].numpy().tobytes().decode())
