"""The kernel families of a CPU, and which operators they take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tvm import relax

from tessera_tvm.ir.graph import dims, op_name
from tessera_tvm.ir.windows import CONVOLUTIONS, POOLS, Window
from tessera_tvm.schedules.cpu import attention, gemm, pointwise, reduction, rows
from tessera_tvm.schedules.cpu.kernel import is_pointwise
from tessera_tvm.schedules.family import Family

FAMILIES = {
    family.name: family
    for family in (
        gemm.MATMUL,
        gemm.CONVOLUTION,
        attention.ATTENTION,
        rows.ROWS,
        reduction.WINDOW,
        reduction.REDUCTION,
        pointwise.CONCAT,
        pointwise.CHECK,
        pointwise.MAP,
    )
}

_BY_ANCHOR = {name: family for family in FAMILIES.values() for name in family.anchors}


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


def family_of(call: Any) -> Family | None:
    """The family whose kernel computes this call; None if no family does."""
    name = op_name(call)
    if name in _CONDITIONS and not _CONDITIONS[name](call):
        return None
    return pointwise.MAP if is_pointwise(call) else _BY_ANCHOR.get(name)
