"""The `sort` family on a GPU. It arrives as a `custom_kernel`, whose own loops run on a CPU."""

from tvm import tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.loops import arrays_of, load
from tessera_tvm.schedules.family import Family, Implementation
from tessera_tvm.schedules.gpu.emitter import GpuEmitter
from tessera_tvm.schedules.gpu.merge_sort import SortPlan, choose, merge_sort, space


def _emit_sort(function: tirx.PrimFunc, plan: SortPlan, target: GpuTarget) -> tirx.PrimFunc:
    e, (keys, order, spare) = GpuEmitter(target), arrays_of(function)
    merge_sort(e, plan, lambda row, i: load(keys, row, i), order, spare)
    return function.with_body(e.body())


SORT = Family(
    "sort",
    meanings=["argsort"],
    gpu=Implementation(SortPlan, choose, _emit_sort, space),
    scratch_results=1,
)
