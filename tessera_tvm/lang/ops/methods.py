"""Gives `Tensor` the methods that apply operators, which are themselves built on `Tensor`."""

from collections.abc import Callable

from tessera_tvm.lang.dims import ShapeLike
from tessera_tvm.lang.operands import NUMBER_KINDS, as_tensor, operator
from tessera_tvm.lang.ops import creation, elementwise, linalg, reductions, shapes
from tessera_tvm.lang.tensors import Tensor, TensorLike

# Each of these also gets a reflected and an in-place method.
_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": elementwise.add,
    "sub": elementwise.subtract,
    "mul": elementwise.multiply,
    "truediv": elementwise.divide,
    "floordiv": elementwise.floor_divide,
    "mod": elementwise.mod,
    "pow": elementwise.power,
    "and": elementwise.bitwise_and,
    "or": elementwise.bitwise_or,
    "xor": elementwise.bitwise_xor,
    "matmul": linalg.matmul,
}


@operator
def assignment(like: Tensor, new: TensorLike) -> Tensor:
    is_number = type(new) in NUMBER_KINDS
    return creation.full(like.shape, new, like.dtype) if is_number else as_tensor(new)


def assign(self: Tensor, new: TensorLike) -> Tensor:
    """Overwrites the tensor, keeping its shape and dtype. For a parameter, this is an update."""
    return self._overwrite(assignment(self, new), is_assignment=True)


def reshape(self: Tensor, *shape: ShapeLike) -> Tensor:
    return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)  # type: ignore[arg-type]


_METHODS = {
    "__eq__": elementwise.equal,
    "__ne__": elementwise.not_equal,
    "__lt__": elementwise.less,
    "__le__": elementwise.less_equal,
    "__gt__": elementwise.greater,
    "__ge__": elementwise.greater_equal,
    "__neg__": elementwise.negative,
    "__abs__": elementwise.abs,
    "__invert__": elementwise.invert,
    "__getitem__": shapes.subscript,
    "assign": assign,
    "reshape": reshape,
    "T": property(shapes.transpose),
    "real": property(elementwise.real),
    "imag": property(elementwise.imag),
    **{x: getattr(reductions, f"reduce_{x}") for x in ("sum", "mean", "max", "min", "all", "any")},
}


def attach() -> None:
    for name, method in _METHODS.items():
        setattr(Tensor, name, method)
    for name, function in _ARITHMETIC.items():
        setattr(Tensor, f"__{name}__", function)
        setattr(Tensor, f"__r{name}__", lambda x, other, f=function: f(other, x))
        setattr(Tensor, f"__i{name}__", lambda x, other, f=function: x._overwrite(f(x, other)))
