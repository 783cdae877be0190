"""Evaluates operators on compile-time constants, with NumPy.

An operator is listed only if NumPy computes exactly what its kernel does. Any other is left to run
with the model.
"""

from collections.abc import Callable
from functools import partial
from operator import itemgetter, methodcaller
from typing import cast

import numpy as np
from tvm import ir

from tessera_tvm.ir import builder
from tessera_tvm.ir.graph import dims, op_name, operands, permutation, reduced_axes
from tessera_tvm.ir.nodes import CachedConstant, CachedType, CachedVar
from tessera_tvm.ir.types import Value, is_float, is_static, type_shape
from tessera_tvm.ir.weights import Weight
from tessera_tvm.runtime import weight_ops

Evaluator = Callable[..., np.ndarray]

_SAME_IN_NUMPY = """abs add subtract multiply negative square sqrt exp log sin cos tanh floor ceil
    trunc sign maximum minimum equal not_equal less less_equal greater greater_equal where isnan
    isinf isfinite logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor
    bitwise_not floor_divide left_shift right_shift"""

_ELEMENTWISE: dict[str, Evaluator] = {x: getattr(np, x) for x in _SAME_IN_NUMPY.split()} | {
    "divide": weight_ops.divide,
    "mod": np.fmod,
    "floor_mod": np.mod,
    "round": np.rint,
    "rsqrt": weight_ops.rsqrt,
    "astype": np.asarray,
}


def _slice(call: ir.Call) -> Evaluator:
    index = [slice(None)] * call.args[0].ty.ndim
    axes, *bounds = (dims(arg) for arg in call.args[1:])
    for axis, *parts in zip(axes, *bounds, strict=True):
        index[axis] = slice(*parts)
    return itemgetter(tuple(index))


def _power(call: ir.Call) -> Evaluator | None:
    return np.power if is_float(str(call.ty.dtype)) else None


def _pad(call: ir.Call) -> Evaluator | None:
    widths, mode = np.reshape(dims(call.attrs.pad_width), (-1, 2)), call.attrs.pad_mode
    if mode == "circular" and not widths.sum(axis=1).any():
        return partial(np.roll, shift=tuple(widths[:, 0]), axis=tuple(range(len(widths))))
    if widths.min(initial=0) < 0:
        return None
    if mode == "constant":
        return partial(np.pad, pad_width=widths, constant_values=call.attrs.pad_value)
    names = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    return partial(np.pad, pad_width=widths, mode=names[mode])


def _reduce(function: Evaluator) -> Callable[[ir.Call], Evaluator | None]:
    def prepare(call: ir.Call) -> Evaluator | None:
        axes = reduced_axes(call)
        if 0 in type_shape(call.args[0].ty):
            return None
        accumulates = function in (np.sum, np.prod) and is_float(str(call.ty.dtype))
        wide = {"dtype": np.float64} if accumulates else {}
        return partial(function, axis=axes, keepdims=bool(call.attrs.keepdims), **wide)

    return prepare


# Each entry takes a call, and returns a function of its operands' arrays, or None to decline.
# A function that takes operands must be picklable.
EVALUATORS: dict[str, Callable[[ir.Call], Evaluator | None]] = {
    **dict.fromkeys(
        ("reshape", "expand_dims", "squeeze"),
        lambda call: cast(Evaluator, methodcaller("reshape", type_shape(call.ty))),
    ),
    **dict.fromkeys(
        ("broadcast_to", "full"), lambda call: partial(np.broadcast_to, shape=type_shape(call.ty))
    ),
    "permute_dims": lambda call: weight_ops.Transpose(tuple(permutation(call))),
    "concat": lambda call: partial(weight_ops.concat, call.attrs.axis or 0),
    "flip": lambda call: partial(np.flip, axis=call.attrs.axis),
    "take": lambda call: partial(np.take, axis=call.attrs.axis, mode="clip"),
    "arange": lambda call: (
        lambda: call.args[0].value + call.args[2].value * np.arange(type_shape(call.ty)[0])
    ),
    "shape_to_tensor": lambda call: lambda: np.array(dims(call.args[0].values)),
    "power": _power,
    "strided_slice": _slice,
    "nn.pad": _pad,
    "sum": _reduce(np.sum),
    "prod": _reduce(np.prod),
    "max": _reduce(np.max),
    "min": _reduce(np.min),
}


def fold(call: ir.Call, sources: list[Weight]) -> Weight | None:
    """Returns the result of a flat call on the weights `sources`, if NumPy can compute it."""
    name = op_name(call)
    if type(call.ty) is not CachedType:
        return None
    shape, dtype, nodes = call.ty.sizes, call.ty.dtype_name, builder.current().nodes
    if not is_static(shape) or any(nodes.symbols(x) for x in call.args if not operands(x)):
        return None
    if name == "tessera.check":  # a check that fails is left to fail when the model runs
        return sources[0] if sources[1].array().all() else None
    function = _ELEMENTWISE.get(name) or (EVALUATORS[name](call) if name in EVALUATORS else None)
    return None if function is None else Weight.derived(shape, dtype, function, *sources)


def literal(value: Value) -> Weight | None:
    """Returns the weight that `value` stands for, if it is a constant or a weight parameter."""
    open_builder = builder.current()
    if type(value) is not CachedVar and isinstance(value, ir.GenericConst):
        return Weight.of(open_builder.nodes.read(value).array)
    return open_builder.weight_of.get(value)


def weight(value: Value) -> Weight | None:
    """Returns the recipe that computes `value`, if it depends on constants alone."""
    open_builder = builder.current()
    known, stack = open_builder.folded, [open_builder.emit(value)]
    root = stack[0]
    while stack:
        top = stack[-1]
        call = open_builder.producers.get(top)
        if top in known or call is None:
            known.setdefault(stack.pop(), literal(top))
            continue
        inputs = list(operands(call))
        if any(x in known and known[x] is None for x in inputs):
            known[top] = None
        elif pending := [x for x in inputs if x not in known]:
            stack.append(pending[0])
        else:
            known[top] = fold(call, [source for x in inputs if (source := known[x])])
    return known[root]


def constant_value(value: Value) -> np.ndarray | None:
    """Returns the array that `value` always holds, if it depends on constants alone."""
    recipe = weight(value)
    return None if recipe is None else recipe.array()


def scalar_value(value: Value) -> float | None:
    """Returns the Python number in `value`, if it is a constant or a weight of one element."""
    if type(value) is CachedConstant and not value.ty.sizes:
        number = value.array
    elif (recipe := literal(value)) is not None and all(size == 1 for size in recipe.shape):
        number = recipe.array().reshape(())
    else:
        return None
    return float(number) if is_float(builder.dtype(value)) else number.item()
