"""Evaluates arithmetic on sizes at compile time, so that computed shapes stay symbolic.

Exporters compute shapes with chains such as Shape, Gather, Concat and Reshape. `ShapeValues`
propagates symbolic sizes through those operators.
"""

from __future__ import annotations

import math
import operator
from collections import ChainMap
from collections.abc import Callable, Hashable, Sequence

import numpy as np
from tvm import ir, tirx

from tessera_tvm.frontends.onnx.shape_arithmetic import (
    exact_quotient,
    provable,
    simplified,
    size_key,
)
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import constant, current, dtype, emit, shape, size_tensor
from tessera_tvm.ir.graph import dims, op_name, operands, reduced_axes
from tessera_tvm.ir.types import Dim, Value, as_expr, is_float, is_static, symbols_in

_MOST_ELEMENTS = 256
_DATA_MOVEMENT = {"reshape", "expand_dims", "squeeze", "permute_dims", "broadcast_to", "full"}
_DATA_MOVEMENT |= {"concat", "flip", "strided_slice"}


class _Undecided(Exception):
    """The result cannot be worked out at compile time."""


def _less(a: Dim, b: Dim) -> bool:
    if provable(a < b):
        return True
    if provable(a >= b):
        return False
    raise _Undecided


def _equal(a: Dim, b: Dim) -> bool:
    gap = simplified(a - b)
    if isinstance(gap, int):
        return gap == 0
    if provable(gap > 0) or provable(gap < 0):
        return False
    raise _Undecided


def _division(function: Callable[[Dim, Dim], Dim], truncates: bool) -> Callable[[Dim, Dim], Dim]:
    def divide(a: Dim, b: Dim) -> Dim:
        if isinstance(b, int) and b == 0:
            raise _Undecided
        if truncates and not (provable(a >= 0) and provable(b >= 0)):
            raise _Undecided
        if isinstance(b, int):
            return function(a, b)
        if (quotient := exact_quotient([a], [b])) is None:
            raise _Undecided  # a kernel checks for a zero divisor, but a shape expression would not
        return quotient if function is operator.floordiv else 0

    return divide


_ELEMENTWISE: dict[str, Callable[..., Dim]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "negative": lambda a: 0 - a,
    "abs": lambda a: 0 - a if _less(a, 0) else a,
    "divide": _division(operator.floordiv, truncates=True),
    "mod": _division(operator.mod, truncates=True),
    "floor_divide": _division(operator.floordiv, truncates=False),
    "floor_mod": _division(operator.mod, truncates=False),
    "minimum": lambda a, b: tirx.min(as_expr(a), as_expr(b)),
    "maximum": lambda a, b: tirx.max(as_expr(a), as_expr(b)),
    "equal": _equal,
    "not_equal": lambda a, b: not _equal(a, b),
    "less": _less,
    "greater": lambda a, b: _less(b, a),
    "less_equal": lambda a, b: not _less(b, a),
    "greater_equal": lambda a, b: not _less(a, b),
    "where": lambda condition, a, b: a if condition else b,
}


class ShapeValues:
    """Tracks the elements of small integer tensors, as ints and expressions of symbolic sizes.

    That of a subgraph reads the `outer` one, and keeps to itself what holds only inside.
    """

    def __init__(self, outer: ShapeValues | None = None) -> None:
        self._memo: ChainMap[Value, np.ndarray | None] = (
            outer._memo.new_child() if outer else ChainMap()
        )
        self._tensors: dict[Hashable, Value] = {}  # by dtype, shape and elements

    def of(self, value: Value) -> np.ndarray | None:
        """Returns the elements of `value` in an object array, or None if they depend on data."""
        value = emit(value)
        try:
            return self._memo[value]
        except KeyError:
            pass
        array = self._memo[value] = self._evaluate(value)
        return array

    def shared(self, value: Value) -> Value:
        """Returns the one tensor that stands for all with these elements: a constant, if static."""
        if is_float(of := dtype(value)) or (array := self.of(value)) is None:
            return value
        key = of, array.shape, *map(size_key, array.flat)
        if (first := self._tensors.get(key)) is None:
            is_folded = is_static(array.flat) and evaluate.literal(value) is None
            first = self._tensors[key] = constant(array.astype(of)) if is_folded else value
            self._memo[first] = array
        return first

    def tensor(self, sizes: Sequence[Dim]) -> Value:
        """Returns `shared(size_tensor(sizes))`, and emits nothing if that exists."""
        key = "int64", (len(sizes),), *map(size_key, sizes)
        if (first := self._tensors.get(key)) is None:
            first = self._tensors[key] = self.shared(size_tensor(sizes))
        return first

    def _evaluate(self, value: Value) -> np.ndarray | None:
        sizes = shape(value)
        if is_float(dtype(value)) or not is_static(sizes) or math.prod(sizes) > _MOST_ELEMENTS:
            return None
        if 0 in sizes:
            return np.empty(sizes, object)
        if (known := evaluate.constant_value(value)) is not None:
            return known.astype(object)
        call = current().producers.get(value)
        name = op_name(call)
        if call is None:
            return None
        if name == "shape_to_tensor":
            return _object_array(dims(call.args[0].values), sizes)
        if not name or name == "call_tir" or dtype(value) not in ("int32", "int64", "bool"):
            return None
        inputs = list(operands(call))
        arrays = [array for x in inputs if (array := self.of(x)) is not None]
        if len(arrays) != len(inputs):
            return None
        try:
            return _apply(name, call, arrays, sizes)
        except _Undecided:
            return None


def _apply(
    name: str, call: ir.Call, arrays: list[np.ndarray], sizes: tuple[int, ...]
) -> np.ndarray:
    if name == "astype":
        truth = str(call.ty.dtype) == "bool"
        return _object_array([not _equal(x, 0) if truth else x + 0 for x in arrays[0].flat], sizes)
    if name in _ELEMENTWISE:
        columns = [np.broadcast_to(array, sizes).flat for array in arrays]
        return _object_array(list(map(_ELEMENTWISE[name], *columns)), sizes)
    if name == "tessera.check" and arrays[1].all():
        return arrays[0]
    if name in ("sum", "prod"):
        result = getattr(np, name)(arrays[0], reduced_axes(call), keepdims=True)
        return _object_array(list(result.flat), sizes)
    if name == "take" and is_static(arrays[1].flat):
        order = np.arange(arrays[0].size).reshape(arrays[0].shape)
        picked = np.take(order, arrays[1].astype(np.int64), call.attrs.axis, mode="clip")
        return _object_array([arrays[0].flat[i] for i in np.ravel(picked)], sizes)
    if (
        name in _DATA_MOVEMENT
        and not symbols_in(call.args)
        and (move := evaluate.EVALUATORS[name](call))
    ):
        return _object_array(list(move(*arrays).flat), sizes)
    raise _Undecided


def _object_array(elements: Sequence[Dim], sizes: tuple[int, ...]) -> np.ndarray:
    array = np.empty(len(elements), object)
    for i, element in enumerate(elements):
        array[i] = simplified(element)
    return array.reshape(sizes)
