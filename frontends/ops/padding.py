"""Padding with a constant, a reflection, the edge or a wrap-around, cropping, and rolling."""

from collections.abc import Sequence
from typing import Literal

from tvm.relax import op as R

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.indexing import lookup
from tessera_tvm.frontends.ops.positions import within
from tessera_tvm.frontends.ops.shapes import (
    iota,
    max_dim,
    narrow,
    replaced,
    reshape,
)
from tessera_tvm.ir.builder import dtype, emit, rank, shape
from tessera_tvm.ir.evaluate import constant_value
from tessera_tvm.ir.ops import shape_operand
from tessera_tvm.ir.types import Dim, Value, is_empty, is_static, simplify
from tessera_tvm.schedules.common.movement import SHIFT

Mode = Literal["constant", "reflect", "edge", "wrap"]

_RELAX_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def pad(
    x: Value, widths: Sequence[tuple[Dim, Dim]], mode: Mode = "constant", value: P.Operand = 0
) -> Value:
    """Pads the last `len(widths)` axes by (before, after) each. A negative width crops."""
    x = emit(x)
    given = [(simplify(before), simplify(after)) for before, after in widths]
    widths = [*[(0, 0)] * (len(shape(x)) - len(widths)), *given]
    flat = [width for pair in widths for width in pair]
    for size, (before, after) in zip(shape(x), widths, strict=True):
        if is_static((size, before, after)) and size + before + after < 0:
            raise ModelImportError(f"padding by ({before}, {after}) removes over {size} elements")
    grows = is_static(flat) and min(flat, default=0) >= 0
    if mode == "constant":
        value = P.cast(value, dtype(x))
        number = _as_double(value)
        if number is not None and grows:
            return emit(R.nn.pad(x, flat, "constant", number)) if any(flat) else x
    elif grows and any(flat) and not is_empty(shape(x)):
        return emit(R.nn.pad(x, flat, _RELAX_MODES[mode]))
    for axis, (before, after) in enumerate(widths):
        if is_static((before, after)) and before <= 0 and after <= 0:
            x = narrow(x, axis, -before, simplify(shape(x)[axis] + before + after))
        elif mode == "constant":
            x = _pad_constant(x, axis, before, after, value)
        else:
            x = _pad_from_input(x, axis, before, after, mode)
    return x


def roll(x: Value, axis: int, shift: Dim) -> Value:
    """Shifts elements along an axis. Those that leave at one end enter at the other."""
    x = emit(x)
    size = shape(x)[axis]
    if not isinstance(shift, int):
        return lookup(x, P.floor_mod(P.sub(iota(size), shift), max_dim(size, 1)), axis)
    if is_empty(shape(x)) or not (shift := shift % size if isinstance(size, int) else shift):
        return x
    widths = [0] * 2 * rank(x)
    widths[2 * axis : 2 * axis + 2] = shift, -shift
    return emit(R.nn.pad(x, widths, "circular"))


def _as_double(value: Value) -> float | None:
    """Returns a constant scalar as a Python float, or None unless a float holds it exactly."""
    known = constant_value(value)
    if known is None:
        return None
    number = known.reshape(()).item()
    return float(number) if float(number) == number else None


def _pad_constant(x: Value, axis: int, before: Dim, after: Dim, value: Value) -> Value:
    """Pads or crops one axis, by widths that may be symbolic and with a value that may vary."""
    size, number = shape(x)[axis], _as_double(value)
    total = simplify(size + before + after)
    if number is not None and is_static((before, after)) and not is_empty(shape(x)):
        widths = [(0, 0)] * rank(x)
        widths[axis] = max(before, 0), max(after, 0)
        return narrow(pad(x, widths, value=value), axis, max(-before, 0), total)
    operands = replaced(shape(x), axis, total), replaced([0] * rank(x), axis, before)
    shifted = emit(SHIFT(x, *map(shape_operand, operands), fill=0.0 if number is None else number))
    if number is not None:
        return shifted
    is_kept = within(iota(total, rank(x) - 1 - axis), before, before + size)
    return P.where(is_kept, shifted, reshape(value, ()))


def _pad_from_input(x: Value, axis: int, before: Dim, after: Dim, mode: Mode) -> Value:
    size = shape(x)[axis]
    if isinstance(size, int) and size == 0:
        raise ModelImportError(f"an empty axis cannot be padded in {mode} mode")
    source = P.sub(iota(simplify(size + before + after)), before)
    if mode == "wrap":
        start, cut = (P.maximum(-width, 0) for width in (before, after))
        period = P.maximum(P.sub(size, P.add(start, cut)), 1)  # the length after cropping
        source = P.add(P.floor_mod(P.sub(source, start), period), start)
    elif mode == "reflect":
        period = P.maximum(P.cast(2 * size - 2, "int64"), 1)
        source = P.floor_mod(source, period)
        source = P.minimum(source, P.sub(period, source))
    return emit(R.take(x, P.clamp(source, 0, size - 1), axis, mode="clip"))
