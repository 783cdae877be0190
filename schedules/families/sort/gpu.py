"""Runs the merge sort of the references on a GPU, in place of its own loops."""

from tvm import tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.loops import arrays_of, load
from tessera_tvm.schedules.family import Implementation
from tessera_tvm.schedules.gpu.emitter import GpuEmitter
from tessera_tvm.schedules.gpu.merge_sort import SortPlan, choose, merge_sort, space


def _emit_sort(function: tirx.PrimFunc, plan: SortPlan, target: GpuTarget) -> tirx.PrimFunc:
    e, (keys, order, spare) = GpuEmitter(target), arrays_of(function)
    merge_sort(e, plan, lambda row, i: load(keys, row, i), order, spare)
    return function.with_body(e.body())


IMPLEMENTATION = Implementation(SortPlan, choose, _emit_sort, space)
