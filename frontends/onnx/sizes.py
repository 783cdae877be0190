"""Symbolic and data-dependent sizes, and the checks that ONNX's operators need on them.

ONNX promises nothing about symbolic sizes, so what cannot be proved here is checked at run time. No
symbol is ever negative. A parameter named `what` describes a value for error messages.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.base.scopes import scoped
from tessera_tvm.frontends.onnx import shape_arithmetic
from tessera_tvm.frontends.onnx.loading import CHECKER_HINT
from tessera_tvm.frontends.onnx.shape_arithmetic import (
    LARGEST_SIZE,
    equal,
    provable,
    simplified,
    size_key,
)
from tessera_tvm.frontends.onnx.shape_values import ShapeValues
from tessera_tvm.frontends.ops import indexing, reduction, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.ops.positions import within
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import current, emit, producer, rank, read_sizes, shape, size_tensor
from tessera_tvm.ir.types import Dim, Shape, Value, as_expr, is_one, is_static, numel, symbols_in

_CODE = "E_SHAPE_MISMATCH"
_HINT = "check the shapes of the model's inputs, and any sizes or axes that are passed to it"


@dataclass
class _State:
    shape_values: ShapeValues = field(default_factory=ShapeValues)
    names: dict[str, ir.Var] = field(default_factory=dict)
    required: set[Hashable] = field(default_factory=set)  # the checks that were emitted
    broadcasts: dict[Hashable, Dim] = field(default_factory=dict)  # by pair of sizes
    conditions: dict[Hashable, bool] = field(default_factory=dict)  # see `assuming`


_STATE: ContextVar[_State] = ContextVar("sizes")


@contextmanager
def import_scope() -> Iterator[None]:
    """Holds the symbols and the emitted checks for the import of one model."""
    with scoped(_STATE, _State()), shape_arithmetic.facts_scope(inherit=False):
        yield


@contextmanager
def subgraph_scope() -> Iterator[None]:
    """Enters a branch or a loop body. A check that is emitted inside holds only there."""
    outer = _STATE.get()
    values = ShapeValues(outer.shape_values)
    inner = _State(
        values, outer.names, set(outer.required), dict(outer.broadcasts), outer.conditions
    )
    with scoped(_STATE, inner), shape_arithmetic.facts_scope(inherit=True):
        yield


def _condition_key(condition: Value) -> Hashable:
    """Returns a key that equal comparisons of sizes share."""
    if (view := producer(condition, "reshape")) is not None:
        return _condition_key(view.args[0])
    if (comparison := producer(condition, "equal")) is not None:
        left, right = map(known, comparison.args)
        if left and right:
            return _key(*left), _key(*right)
        return tuple(comparison.args)
    return condition


@contextmanager
def assuming(condition: Value, truth: bool) -> Iterator[None]:
    """Makes each `If` on this condition take one branch, for the code that is converted inside."""
    conditions, key = _STATE.get().conditions, _condition_key(condition)
    conditions[key] = truth
    try:
        yield
    finally:
        del conditions[key]


def assumed(condition: Value) -> bool | None:
    """Returns a condition's value, if it is a constant or is being assumed."""
    elements = static(condition)
    return bool(elements[0]) if elements else _STATE.get().conditions.get(_condition_key(condition))


def symbol(hint: str) -> ir.Var:
    """Creates a symbolic size with a unique name."""
    names = _STATE.get().names
    name = stem = re.sub(r"\W+", "_", hint, flags=re.ASCII)
    while name in names:
        name = f"{stem}_{len(names)}" if name == stem else name + "_"
    names[name] = tirx.Var(name, "int64")
    return names[name]


def defined_symbols() -> set[ir.Var]:
    """Returns every symbolic size that has been defined so far."""
    return {*_STATE.get().names.values(), *symbols_in([x.ty for x in current().producers])}


def shape_values() -> ShapeValues:
    return _STATE.get().shape_values


def known(x: Value | Sequence[int]) -> list[Dim] | None:
    """Returns the elements of an integer tensor or attribute, or None if they depend on data."""
    if isinstance(x, list | tuple):
        return list(x)
    array = shape_values().of(x)
    return None if array is None else list(array.flat)


def static(x: Value | Sequence[int]) -> list[int] | None:
    """Returns the elements of an integer tensor or attribute, or None unless all are constants."""
    elements = known(x)
    return elements if elements is not None and is_static(elements) else None


def count(x: Value) -> int:
    """Returns the length of a tensor of sizes or axes, which must be static."""
    if not isinstance(total := numel(shape(x)), int):
        raise Unsupported("with a result whose rank is known only at run time")
    return total


def read(x: Value | Sequence[int], what: str = "a size") -> list[Dim]:
    """Reads an integer tensor as non-negative sizes. Data-dependent ones become new symbols."""
    if (elements := known(x)) is not None:
        for element in elements:
            require_at_most(0, element, f"{what} is negative")
        return elements
    flat = P.cast(shapes.flatten(x), "int64")
    symbols = [symbol("size") for _ in range(count(flat))]
    if symbols:
        ok, message = within(flat, 0, LARGEST_SIZE), f"{what} is negative or far too large"
        read_sizes(ops.check(flat, ok, code=_CODE, message=message, hint=_HINT), symbols)
    return symbols


def read_signed(x: Value | Sequence[int]) -> list[Dim]:
    """Like `read`, but allows negative elements, each as the difference of two symbols."""
    if (elements := known(x)) is not None:
        return elements
    above, below = read(P.maximum(x, 0)), read(P.maximum(R.negative(x), 0))
    return [a - b for a, b in zip(above, below, strict=True)]


def require(ok: Value, message: str) -> None:
    """Fails, at import if possible and else at run time, unless every element of `ok` is true."""
    ok = emit(ok)
    if (elements := static(ok)) is None:
        if not is_one(numel(shape(ok))):
            ok = P.cast(reduction.reduce("min", P.cast(ok, "int32"), None), "bool")
        indexing.require(ok, message, code=_CODE, hint=_HINT)
    elif not all(elements):
        raise mismatch(message)


def mismatch(message: str) -> ModelImportError:
    return ModelImportError(message, code=_CODE, hints=CHECKER_HINT)


def require_at_most(a: Dim, b: Dim, message: str) -> None:
    if not provable(a <= b) and _is_new_check("<=", a, b):
        require(P.le(size_tensor([a]), size_tensor([b])), message)
        shape_arithmetic.assume_at_most(a, b)


def require_equal(a: Dim, b: Dim, what: str) -> None:
    if not equal(a, b) and _is_new_check("==", a, b):
        require(P.eq(size_tensor([a]), size_tensor([b])), f"{what} differ: {a} and {b}")


def at_least(low: Dim, size: Dim) -> Dim:
    if is_static((low, size)):
        return max(low, size)
    return simplified(tirx.max(as_expr(size), as_expr(low)))


def at_most(high: Dim, size: Dim) -> Dim:
    if is_static((high, size)):
        return min(high, size)
    return simplified(tirx.min(as_expr(size), as_expr(high)))


def quotient(size: Dim, parts: int, what: str) -> Dim:
    """Divides `size` into equal `parts`, and checks that nothing is left over."""
    problem = f"{what}, {size}, is not a multiple of {parts}"
    if parts < 1:
        raise mismatch(problem)
    require_at_most(simplified(size % parts), 0, problem)
    return simplified(size // parts)


def scalar(x: Value, what: str) -> Value:
    """Checks that `x` has one element, and returns it as a 0-d tensor."""
    require_equal(numel(shape(x)), 1, f"the number of elements in {what} and 1")
    return shapes.reshape(x, ())


def _key(*sizes: Dim) -> Hashable:
    return tuple(map(size_key, sizes))


def _is_new_check(relation: str, a: Dim, b: Dim) -> bool:
    required, key = _STATE.get().required, (relation, _key(a, b))
    fresh = key not in required
    required.add(key)
    return fresh


def conform(x: Value, sizes: Sequence[Dim], what: str) -> Value:
    """Checks that `x` has the shape `sizes`, and rewrites its shape in terms of those sizes."""
    if rank(x) != len(sizes):
        raise mismatch(f"{what} has shape {shape(x)}, and needs {tuple(sizes)}")
    for own, size in zip(shape(x), sizes, strict=True):
        require_equal(own, size, f"the sizes of {what} and of its operator")
    return shapes.reshape(x, sizes)


def conform_optional(x: Value | None, sizes: Sequence[Dim], what: str) -> Value | None:
    return None if x is None else conform(x, sizes, what)


def axis_index(axis: int, of_rank: int) -> int:
    """Checks an axis against a rank, and returns it as a non-negative index."""
    if not -of_rank <= axis < of_rank:
        raise mismatch(f"axis {axis} is out of range for a tensor of rank {of_rank}")
    return axis % of_rank


def axis_indices(axes: Sequence[int], of_rank: int) -> list[int]:
    """Applies `axis_index` to each of `axes`, and checks that they are distinct."""
    found = [axis_index(axis, of_rank) for axis in axes]
    if len(set(found)) < len(found):
        raise mismatch(f"an axis is named twice in {list(axes)}")
    return found


def common_shape(*operands: Sequence[Dim]) -> Shape:
    """Returns the broadcast of shapes, allowing for a symbolic size that turns out to be 1."""
    result: list[Dim] = [1] * max(map(len, operands), default=0)
    for sizes in operands:
        for axis, size in enumerate(sizes, len(result) - len(sizes)):
            result[axis] = _common_size(result[axis], size)
    return tuple(result)


def _is_min_of(size: Dim, full: Dim) -> bool:
    """Tests whether `size` is `min(full, n)` with n > 1, which is 1 only if `full` is."""
    if not isinstance(size, tirx.Min):
        return False
    pairs = ((size.a, size.b), (size.b, size.a))
    return any(equal(a, full) and provable(b > 1) for a, b in pairs)


def _common_size(a: Dim, b: Dim) -> Dim:
    if is_one(a) or is_one(b) or equal(a, b):
        return b if is_one(a) else a
    for part, full in ((a, b), (b, a)):
        if _is_min_of(part, full):
            require_equal(part, full, "sizes that must broadcast")
            return full
    memo = _STATE.get().broadcasts
    if _key(a, b) not in memo:
        first, second = P.cast(a, "int64"), P.cast(b, "int64")
        either_one = R.logical_or(P.eq(first, 1), P.eq(second, 1))
        message = f"sizes {a} and {b} cannot be broadcast together"
        require(R.logical_or(either_one, P.eq(first, second)), message)
        literal = [size for size in (a, b) if isinstance(size, int)]
        (size,) = literal or read(P.where(P.eq(first, 1), second, first))
        for pair in ((a, b), (a, size), (b, size)):
            memo[_key(*pair)] = memo[_key(*pair[::-1])] = size
    return memo[_key(a, b)]


def stretch(x: Value, sizes: Sequence[Dim]) -> Value:
    """Makes each size of `x` either a literal 1 or that of `sizes`, a result of `common_shape`.

    A symbolic size that may be 1 at run time is broadcast with a gather.
    """
    x = emit(x)
    for axis, size in enumerate(sizes[len(sizes) - rank(x) :]):
        own = shape(x)[axis]
        if not (is_one(own) or equal(own, size) or _is_min_of(own, size)):
            x = indexing.lookup(x, P.minimum(shapes.iota(size), own - 1), axis)
    return shapes.align(x, sizes)


def broadcastable(*values: Value) -> list[Value]:
    """Returns the operands of an elementwise operator, in shapes that Relax can broadcast."""
    common = common_shape(*map(shape, values))
    return [stretch(x, common) for x in values]


def align(x: Value, sizes: Sequence[Dim], what: str) -> Value:
    """Checks that `x` broadcasts to `sizes` without enlarging them, and prepares it to do so."""
    common = common_shape(sizes, shape(x))
    if len(common) != len(sizes):
        raise mismatch(f"{what} has shape {shape(x)}, which does not broadcast to {tuple(sizes)}")
    for size, wanted in zip(common, sizes, strict=True):
        require_equal(size, wanted, f"the sizes of {what} and of its operator")
    return shapes.align(stretch(x, common), sizes)
