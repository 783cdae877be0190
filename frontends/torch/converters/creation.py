"""Operators that create, copy or cast tensors."""

import functools

from tvm.relax import op as R

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops import shapes
from tessera_tvm.frontends.ops.positions import diagonal_numbers
from tessera_tvm.frontends.torch.operators import aten, prims
from tessera_tvm.frontends.torch.table import Call, converts
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit
from tessera_tvm.ir.types import Value, is_float


@converts(aten.alias, aten.clone, aten.contiguous, aten.detach, aten.detach_.default)
@converts(aten.lift_fresh, aten.lift_fresh_copy, aten.resolve_conj, aten.resolve_neg)
@converts(aten.alias_copy, aten.detach_copy, prims.view_of, prims.clone)
def identity(x: Value) -> Value:
    return x


@converts(aten.to, aten._to_copy, aten.type_as, prims.convert_element_type)
def convert(x: Value, *_destination: object, copy: bool = False, call: Call) -> Value:
    return P.cast(x, call.dtype)


@converts(aten.copy.default)
def copy(_target: Value, source: P.Operand, *, call: Call) -> Value:
    return shapes.broadcast_to(P.cast(source, call.dtype), call.shape)


@converts(aten.view.dtype)
def reinterpret(x: Value, *, call: Call) -> Value:
    """Between dtypes of different widths, the narrower elements lie in little-endian order."""
    old, new = (8 * numpy_dtype(name).itemsize for name in (dtype(x), call.dtype))
    if old != new:
        ratio, narrow = max(old, new) // min(old, new), min(old, new)
        x, wide = _bitcast(x, f"uint{old}"), f"uint{max(old, new)}"
        shifts = [P.cast(n * narrow, wide) for n in range(ratio)]
        if old > new:
            x = shapes.stack([P.cast(R.right_shift(x, n), f"uint{new}") for n in shifts], -1)
        else:
            parts = shapes.reshape(P.cast(x, wide), (*call.shape, ratio))
            placed = (R.left_shift(shapes.select(parts, -1, n), by) for n, by in enumerate(shifts))
            x = functools.reduce(R.bitwise_or, placed)
    return _bitcast(shapes.reshape(x, call.shape), call.dtype)


def _bitcast(x: Value, to: str) -> Value:
    return x if dtype(x) == to else emit(ops.bitcast(x, to))


@converts(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero)
@converts(aten._efficientzerotensor, aten.empty_permuted)
@converts(aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten.new_empty_strided)
def zeros(*_shape: object, call: Call) -> Value:
    return shapes.full(call.shape, 0, call.dtype)


@converts(aten.ones, aten.ones_like, aten.new_ones)
def ones(*_shape: object, call: Call) -> Value:
    return shapes.full(call.shape, 1, call.dtype)


@converts(aten.full, aten.full_like, aten.new_full, aten.fill, aten.scalar_tensor, prims.fill)
def full(*shape_then_value: P.Operand, call: Call) -> Value:
    return shapes.full(call.shape, shape_then_value[-1], call.dtype)


@converts(aten.arange.start, aten.arange.start_step)
def arange(start: P.Operand, _end: object, step: P.Operand = 1, *, call: Call) -> Value:
    steps = P.cast(shapes.iota(call.shape[0]), "float64" if is_float(call.dtype) else "int64")
    if not (isinstance(step, int) and step == 1):
        steps = P.mul(steps, step)
    if not (isinstance(start, int) and start == 0):
        steps = P.add(steps, start)
    return P.cast(steps, call.dtype)


@converts(aten.arange.default)
def arange_to(end: P.Operand, *, call: Call) -> Value:
    return arange(0, end, call=call)


@converts(prims.iota)
def iota(length: P.Operand, *, start: P.Operand, step: P.Operand, call: Call) -> Value:
    return arange(start, length, step, call=call)


@converts(aten.eye)
def eye(*_shape: object, call: Call) -> Value:
    return P.cast(P.eq(diagonal_numbers(*call.shape[-2:]), 0), call.dtype)


@converts(aten.tril)
def tril(x: Value, diagonal: P.Operand, *, call: Call) -> Value:
    return P.where(P.le(diagonal_numbers(*call.shape[-2:]), diagonal), x, 0)


@converts(aten.triu)
def triu(x: Value, diagonal: P.Operand, *, call: Call) -> Value:
    return P.where(P.ge(diagonal_numbers(*call.shape[-2:]), diagonal), x, 0)
