"""Declares `tessera.*` operators, for computations that no standard Relax operator expresses.

The general ones are here. An operator that has a kernel family is declared with that family.
"""

from collections.abc import Callable

from tvm import ir, relax

from tessera_tvm.ir import builder
from tessera_tvm.ir.types import Shape, Value, as_expr, tensor_type, type_shape, working_dtype

# An attribute of a check's kernel: the code, message and hint to report.
FAILURE = "tessera.failure"

InferType = Callable[[ir.Call], ir.Type]


def declare(name: str, infer: InferType) -> ir.Op:
    """Registers the pure operator `tessera.<name>` with TVM."""
    full = f"tessera.{name}"
    ir.register_op_attr(full, "FPurity", True)
    ir.register_op_attr(full, "FInferType", lambda call, _: infer(call))
    return ir.Op.get(full)


class Operator:
    """Declares `tessera.<name>`. Calling it with operands and keyword attributes builds a call.

    `infer` is the shape rule. It returns a tensor type, or an `ir.TupleType` for several results.
    """

    def __init__(self, name: str, infer: InferType) -> None:
        self._op, self.name = declare(name, infer), f"tessera.{name}"

    def __call__(self, *args: Value, **attrs: object) -> ir.Call:
        return ir.Call(self._op, list(args), ir.make_node("ir.DictAttrs", **attrs))


def result_types(value: Value) -> list[relax.TensorType]:
    return list(value.ty.fields) if isinstance(value.ty, ir.TupleType) else [value.ty]


def result_dtype(value: Value) -> str:
    """Returns the dtype of the first result."""
    return str(result_types(value)[0].dtype)


def shape_operand(shape: Shape) -> relax.ShapeExpr:
    """Wraps a shape for use as an operand. Unlike an attribute, that may have symbolic sizes."""
    return relax.ShapeExpr([as_expr(size) for size in shape])


def in_working_dtype(call: ir.Call, compute: Callable[..., Value]) -> Value:
    """Applies `compute` to a call's operands in float32 if they are 16-bit, and rounds once."""
    wide = working_dtype(dtype := builder.dtype(call))
    cast = relax.op.astype
    result = compute(
        *(x if builder.dtype(x) == wide else builder.emit(cast(x, wide)) for x in call.args)
    )
    return result if wide == dtype else cast(result, dtype)


CHECK = Operator("check", lambda call: call.args[0].ty)
GCD = Operator("gcd", lambda call: call.args[0].ty)  # of two integer tensors of one shape
_LIBM = Operator("libm", lambda call: call.args[0].ty)
_BITCAST = Operator(
    "bitcast", lambda call: tensor_type(type_shape(call.args[0].ty), str(call.attrs["dtype"]))
)


def check(value: Value, ok: Value, *, code: str, message: str, hint: str) -> Value:
    """Returns `value` if every element of `ok`, a bool tensor of the same shape, is true.

    Otherwise the model's call fails with `code`. In `message`, "{value}" stands for the first
    offending element, as an integer. Code that relies on the check must use its result.
    """
    return CHECK(value, ok, code=code, message=message, hint=hint)


def libm(function: str, *operands: Value) -> Value:
    """Applies a math function, such as "log1p" or "erfinv", to float operands of one shape."""
    return _LIBM(*operands, function=function)


def bitcast(value: Value, dtype: str) -> Value:
    """Reinterprets a tensor's bits as another dtype of the same width."""
    return _BITCAST(value, dtype=dtype)
