"""Finds the family of an operator or a kernel, and runs its emitter."""

from collections.abc import Mapping
from typing import Any

from tvm import ir, tirx

from tessera_tvm.base.target import CpuTarget, GpuTarget, Target
from tessera_tvm.ir import ops
from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.loops import MEANING, ROUTINES
from tessera_tvm.ir.plan import plan_fields
from tessera_tvm.ir.types import Value, is_empty, type_shape
from tessera_tvm.schedules.common.kernel import Kernel, anchor_of, is_pointwise
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.cpu.loops import fill_border
from tessera_tvm.schedules.families import FAMILIES
from tessera_tvm.schedules.family import Family, Subject
from tessera_tvm.schedules.gpu.emitter import GpuEmitter
from tessera_tvm.schedules.plan import with_plan


def family_of_operator(name: str) -> Family | None:
    """Returns the family that has this anchor, whatever the target."""
    return next((family for family in FAMILIES.values() if name in family.anchors), None)


def family_of(call: Value, target: Target) -> Family | None:
    """Returns the family that has a kernel for this very call on this target, if there is one."""
    family = FAMILIES["pointwise"] if is_pointwise(call) else family_of_operator(op_name(call))
    return family if family and family.supports(target) and family.accepts(call, target) else None


def subject_of(function: ir.BaseFunc, target: Target) -> tuple[Family, Subject]:
    """Returns a kernel's family, and the call or function for which that chooses a plan."""
    if isinstance(function, tirx.PrimFunc):
        meaning = str(function.attrs.get(MEANING, ""))
        known = (x for x in FAMILIES.values() if meaning in x.meanings and x.supports(target))
        return next(known, FAMILIES["fallback"]), function
    graph = Graph(function)
    anchor = graph.values[anchor_of(graph)]
    family = family_of(anchor, target)
    assert family is not None
    return family, anchor


def lower_kernel(
    function: ir.BaseFunc, target: Target, calls_routines: bool = True
) -> tuple[tirx.PrimFunc, Mapping[str, tirx.PrimFunc]]:
    """Returns the Tile IR of a kernel that has a plan, and that of the routines which it calls."""
    fields = plan_fields(function)
    family = FAMILIES[fields.pop("family")]
    implementation = family.on(target)
    plan = implementation.plan(**fields)
    if isinstance(function, tirx.PrimFunc):
        return with_plan(implementation.emit(function, plan, target), family.name, plan), {}
    emitter = GpuEmitter(target) if isinstance(target, GpuTarget) else CpuEmitter(calls_routines)
    emitter.strict = target.strict
    has_fma = isinstance(target, GpuTarget) or not {"fma", "neon"}.isdisjoint(target.features)
    emitter.fma = has_fma and not target.strict
    kernel: Kernel[Any] = Kernel(function, emitter)
    if not all(is_empty(type_shape(ty)) for ty in ops.result_types(kernel.output)):
        implementation.emit(kernel, plan)
    if kernel.padding is not None and isinstance(target, CpuTarget):
        fill_border(kernel, target)
    routines = emitter.routines if isinstance(emitter, CpuEmitter) else {}
    if routines:
        kernel.attrs[ROUTINES] = list(routines)
    return with_plan(kernel.finish(), family.name, plan), routines
