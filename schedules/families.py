"""Which family computes an operator on a target, and carrying a plan out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import relax, tirx

from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.ir.graph import Graph, dims, op_name
from tessera_tvm.ir.loops import MEANING
from tessera_tvm.ir.types import is_empty, type_shape
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window
from tessera_tvm.schedules.common.kernel import Kernel, anchor_of, is_pointwise
from tessera_tvm.schedules.cpu import families as cpu
from tessera_tvm.schedules.cpu.emitter import CpuEmitter
from tessera_tvm.schedules.cpu.pointwise import fill_border
from tessera_tvm.schedules.family import FAILURE, Family, Plan, with_plan
from tessera_tvm.schedules.gpu import families as gpu
from tessera_tvm.schedules.gpu.emitter import GpuEmitter

NAMES = tuple({**cpu.FAMILIES, **gpu.FAMILIES})


def families(target: Target) -> dict[str, Family]:
    return gpu.FAMILIES if isinstance(target, GpuTarget) else cpu.FAMILIES


def _plain_window(call: Any) -> bool:
    attrs, window = call.attrs, Window.of(call)
    if not window.layout.isalpha() or attrs.out_layout != window.layout:
        return False
    if op_name(call) in CONVOLUTIONS:
        return bool(attrs.kernel_layout.isalpha())
    counts_all = "max" in op_name(call) or attrs.count_include_pad
    return not attrs.ceil_mode and (counts_all or not any(window.before + window.after))


def _forward_slice(call: Any) -> bool:
    steps = dims(call.args[4]) if len(call.args) > 4 else ()
    return call.attrs.assume_inbound and not any(isinstance(n, int) and n < 0 for n in steps)


# Operators of which our kernels take only some variants.
_CONDITIONS: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys((*CONVOLUTIONS, *POOLS), _plain_window),
    "strided_slice": _forward_slice,
    "take": lambda call: call.attrs.mode == "clip",
    "nn.pad": lambda call: call.attrs.pad_mode == "constant",
    "shape_to_tensor": lambda call: isinstance(call.args[0], relax.ShapeExpr),
}


def family_of(call: Any, target: Target) -> Family | None:
    """The family whose kernel computes this call; None if no family does."""
    name = op_name(call)
    if name in _CONDITIONS and not _CONDITIONS[name](call):
        return None
    if is_pointwise(call):
        return families(target)["pointwise"]
    family = _with_anchor(name, target)
    return family if family and family.takes(call, target) else None


def _with_anchor(name: str, target: Target) -> Family | None:
    return next((family for family in families(target).values() if name in family.anchors), None)


def subject_of(function: Any, target: Target) -> tuple[Family, Any]:
    """A kernel's family, and what that chooses a plan by: the anchor, or all of a TIR function."""
    if isinstance(function, tirx.PrimFunc):
        meaning = str(function.attrs.get(MEANING, ""))
        return _with_anchor(meaning, target) or families(target)["fallback"], function
    graph = Graph(function)
    anchor = graph.values[anchor_of(graph)]
    family = family_of(anchor, target)
    assert family is not None
    return family, anchor


def lower_kernel(function: Any, family: Family, plan: Plan, target: Target) -> Any:
    """The Tile IR of a kernel."""
    if isinstance(function, tirx.PrimFunc):
        return with_plan(family.emit(function, plan, target), family.name, plan)
    emitter = GpuEmitter(target) if isinstance(target, GpuTarget) else CpuEmitter()
    emitter.strict = target.strict
    kernel: Kernel[Any] = Kernel(function, emitter)
    if kernel.padding is not None and not isinstance(target, GpuTarget):
        fill_border(kernel, target)
    if not is_empty(type_shape(kernel.output.ty)):
        family.emit(kernel, plan)
    function = with_plan(kernel.finish(), family.name, plan)
    if op_name(kernel.call) == "tessera.check":
        return function.with_attr(FAILURE, dict(kernel.call.attrs.items()))
    return function
