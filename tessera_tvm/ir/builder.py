"""Builds flat Relax functions in which every call has a type and a source location.

A function is one dataflow block. Its first `num_input` parameters are the caller's tensors, the
rest are weights, and it returns a flat tuple. The module-level functions act on the innermost
open builder, so converters and rules need not pass one around.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import live_bindings, make_function, op_name, with_main
from tessera_tvm.ir.types import Dim, Shape, Value, as_expr, tensor_type, type_shape
from tessera_tvm.ir.weights import Weight, active_weights

_CURRENT: ContextVar[Builder] = ContextVar("builder")


class Builder:
    """Collects the bindings of one function. Use it as a context manager."""

    def __init__(self, blocks: relax.BlockBuilder | None = None) -> None:
        self.blocks: relax.BlockBuilder = blocks or relax.BlockBuilder()  # one for each module
        self.weights = active_weights()
        self.span: ir.Span | None = None
        self.producers: dict[ir.Var, ir.Expr] = {}  # the value that each variable is bound to
        self.weight_of: dict[ir.Var, Weight] = {}  # the weight that each parameter stands for
        self.folded: dict[Value, Weight | None] = {}  # memoizes `evaluate.weight`

    def __enter__(self) -> Self:
        self._token = _CURRENT.set(self)
        self.blocks._begin_dataflow_block()
        self._open = True
        return self

    def __exit__(self, *_: object) -> None:
        _CURRENT.reset(self._token)
        if self._open:
            self.blocks._end_block()

    @contextmanager
    def at(self, span: ir.Span | None) -> Iterator[None]:
        """Gives `span` to every call that is emitted inside the block."""
        outer, self.span = self.span, span
        try:
            yield
        finally:
            self.span = outer

    def weight(self, weight: Weight, hint: str = "constant") -> Value:
        """Adds a parameter that stands for `weight`, named after `hint`."""
        var = relax.Var(self.weights.add(hint, weight), tensor_type(weight.shape, weight.dtype))
        self.weight_of[var] = weight
        return var

    def adopt_weights(self, parameters: Sequence[ir.Var]) -> None:
        """Takes over the weight parameters of a function that is being rebuilt."""
        self.weight_of.update({var: self.weights[var.name] for var in parameters})

    def emit(self, expr: Value) -> Value:
        """Binds each call in a possibly nested expression, and returns the outermost's variable."""
        if isinstance(expr, ir.Call) and not isinstance(expr.ty, ir.PrimType):
            args = [self.emit(arg) for arg in expr.args]
            call = ir.Call(expr.op, args, expr.attrs, expr.ty_args, self.span)
            return self.bind(self.blocks.normalize(call))
        if isinstance(expr, ir.Tuple):
            return self.blocks.normalize(ir.Tuple([self.emit(field) for field in expr.fields]))
        if isinstance(expr, ir.TupleGetItem):
            whole = self.emit(expr.tuple_value)
            if isinstance(whole, ir.Tuple):
                return whole.fields[expr.index]
            return self.bind(self.blocks.normalize(ir.TupleGetItem(whole, expr.index, self.span)))
        return expr

    def bind(self, value: Value) -> Value:
        """Binds one flat, typed expression to a variable. The rewrite driver overrides this."""
        var = self.blocks.emit(value)
        self.producers[var] = value
        return var

    def match_cast(self, value: Value, ty: ir.Type) -> Value:
        """Gives `value` the type `ty`, which defines any symbolic size that is new in that type."""
        return self.blocks.match_cast(self.emit(value), ty)

    def rebind(self, binding: relax.Binding, value: Value) -> Value:
        """Emits `value` in place of another function's binding, keeping its span and its cast."""
        with self.at(binding.value.span):
            is_cast = isinstance(binding, relax.MatchCast)
            return self.match_cast(value, binding.ty) if is_cast else self.emit(value)

    def close(self) -> list[relax.Binding]:
        """Ends the dataflow block, and returns its bindings."""
        self._open = False
        return list(self.blocks._end_block().bindings)

    def function(self, inputs: Sequence[ir.Var], outputs: Sequence[Value]) -> relax.Function:
        """Returns the finished function without dead code. The weights it reads follow `inputs`."""
        result = self.blocks.emit_output(self.emit(ir.Tuple(list(outputs))))
        bindings, used = live_bindings(self.close(), [result])
        weights = [var for var in self.weight_of if var in used]
        return make_function([*inputs, *weights], bindings, result, {"num_input": len(inputs)})

    def finish(self, inputs: Sequence[ir.Var], outputs: Sequence[Value]) -> ir.IRModule:
        """Returns a module whose `main` is the finished function."""
        main = self.function(inputs, outputs).with_attr("global_symbol", "main")
        return with_main(self.blocks.get(), main)


def current() -> Builder:
    return _CURRENT.get()


def emit(expr: Value) -> Value:
    return current().emit(expr)


def producer(value: Value, *names: str) -> ir.Call | None:
    """Returns the call that computes `value`, if its operator is one of `names`."""
    call = current().producers.get(value)
    return call if op_name(call) in names else None


def type_of(value: Value) -> ir.Type:
    """Returns a value's type. A nested expression is emitted to infer it, so emit those first."""
    return (emit(value) if value.ty.is_missing() else value).ty


def shape(value: Value) -> Shape:
    return type_shape(type_of(value))


def shape_at_rank(value: Value, count: int) -> Shape:
    """Returns a value's shape with ones in front, as broadcasting to `count` axes sees it."""
    return (*(1,) * (count - rank(value)), *shape(value))


def rank(value: Value) -> int:
    return int(type_of(value).ndim)


def dtype(value: Value) -> str:
    return str(type_of(value).dtype)


def scalar(value: object, dtype: str) -> Value:
    """Returns a number as a 0-d constant, which kernels take as an immediate."""
    with np.errstate(all="ignore"):
        return constant(np.asarray(value).astype(numpy_dtype(dtype)))


def constant(array: np.ndarray, name: str = "constant") -> Value:
    """Returns an array as a weight, or as a constant if it is 0-d. The array is not copied."""
    if array.ndim == 0:
        data = tvm.runtime.tensor(np.array(array))
        return ir.GenericConst(data, tensor_type((), array.dtype.name))
    return current().weight(Weight.of(array), name)


def size_tensor(sizes: Sequence[Dim]) -> Value:
    """Returns a 1-d int64 tensor that holds `sizes`, which may be symbolic."""
    if all(isinstance(size, int) for size in sizes):
        return constant(np.array(sizes, np.int64))
    return emit(relax.op.shape_to_tensor(relax.ShapeExpr([as_expr(size) for size in sizes])))


def read_sizes(tensor: Value, symbols: Sequence[ir.Var]) -> None:
    """Defines the new int64 `symbols` as the elements of a 1-d int64 tensor, at run time."""
    current().match_cast(relax.op.tensor_to_shape(tensor), relax.ShapeType(list(symbols)))


def compute(name: str, function: Callable[..., tvm.te.Tensor], *operands: object) -> Value:
    """Emits an operator given as a tensor expression. It gets its own kernel and is never fused."""
    args = [emit(x) if isinstance(x, tvm_ffi.Object) else x for x in operands]
    return emit(current().blocks.call_te(function, *args, primfunc_name_hint=name))
