"""Builds flat Relax functions in which every call has a type and a source location.

A function is one dataflow block. Its first `num_input` parameters are the caller's tensors, the
rest are weights, and it returns a flat tuple. The module-level functions act on the innermost
open builder, so converters and rules need not pass one around.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import live_bindings, make_function, op_name
from tessera_tvm.ir.types import Dim, Shape, Value, as_expr, tensor_type, type_shape
from tessera_tvm.ir.weights import Weight, active_weights

_CURRENT: ContextVar[Builder] = ContextVar("builder")


class Builder:
    """Collects the bindings of one function. Use it as a context manager."""

    def __init__(self, blocks: Any = None) -> None:
        self.blocks = blocks or relax.BlockBuilder()  # shared by the functions of one module
        self.weights = active_weights()
        self.span: Any = None
        self.producers: dict[Any, Any] = {}
        self.weight_of: dict[Any, Weight] = {}
        self.known: dict[Any, Weight | None] = {}  # the memo of `evaluate.weight`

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
    def at(self, span: Any) -> Iterator[None]:
        """Give `span` to every call emitted inside."""
        outer, self.span = self.span, span
        try:
            yield
        finally:
            self.span = outer

    def weight(self, weight: Weight, hint: str = "constant") -> Value:
        """A new parameter that stands for `weight`."""
        var = relax.Var(self.weights.add(hint, weight), tensor_type(weight.shape, weight.dtype))
        self.weight_of[var] = weight
        return var

    def emit(self, expr: Value) -> Value:
        """Bind a possibly nested expression, a call at a time, and return what holds it."""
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
        """Bind one flat, typed expression. The rewrite driver overrides this."""
        var = self.blocks.emit(value)
        self.producers[var] = value
        return var

    def match_cast(self, value: Value, ty: Any) -> Value:
        """Give `value` the type `ty`, which defines the symbols that are new in it."""
        return self.blocks.match_cast(self.emit(value), ty)

    def close(self) -> list[Any]:
        """Stop collecting, and return every binding."""
        self._open = False
        return list(self.blocks._end_block().bindings)

    def function(self, inputs: Sequence[Any], outputs: Sequence[Value]) -> Any:
        """Close the function, less its dead code. The weights it reads follow `inputs`."""
        result = self.blocks.emit_output(self.emit(ir.Tuple(list(outputs))))
        bindings, used = live_bindings(self.close(), [result])
        weights = [var for var in self.weight_of if var in used]
        return make_function([*inputs, *weights], bindings, result, {"num_input": len(inputs)})

    def finish(self, inputs: Sequence[Any], outputs: Sequence[Value]) -> Any:
        """Close the function and return a module that has it as `main`."""
        main = self.function(inputs, outputs).with_attr("global_symbol", "main")
        module = tvm.IRModule(dict(self.blocks.get().functions_items()))
        module["main"] = main
        return module


def current() -> Builder:
    return _CURRENT.get()


def emit(expr: Value) -> Value:
    return current().emit(expr)


def producer(value: Value, *names: str) -> Any:
    """The call that made `value` in the open builder, if it applies one of `names`."""
    call = current().producers.get(value)
    return call if op_name(call) in names else None


def type_of(value: Value) -> Any:
    """The type of a value. A nested expression is emitted to find it, so keep `emit`'s result."""
    return (emit(value) if value.ty.is_missing() else value).ty


def shape(value: Value) -> Shape:
    return type_shape(type_of(value))


def rank(value: Value) -> int:
    return int(type_of(value).ndim)


def dtype(value: Value) -> str:
    return str(type_of(value).dtype)


def scalar(value: Any, dtype: str) -> Value:
    """A 0-d constant, which kernels take as an immediate."""
    with np.errstate(all="ignore"):
        return constant(np.asarray(value).astype(numpy_dtype(dtype)))


def constant(array: np.ndarray, name: str = "constant") -> Value:
    """A value known at compile time. The array is not copied."""
    if array.ndim == 0:
        data = tvm.runtime.tensor(np.array(array))
        return ir.GenericConst(data, tensor_type((), array.dtype.name))
    return current().weight(Weight.of(array), name)


def size_tensor(sizes: Sequence[Dim]) -> Value:
    """A 1-d int64 tensor of possibly symbolic sizes."""
    if all(isinstance(size, int) for size in sizes):
        return constant(np.array(sizes, np.int64))
    return emit(relax.op.shape_to_tensor(relax.ShapeExpr([as_expr(size) for size in sizes])))


def read_sizes(tensor: Value, symbols: Sequence[Any]) -> None:
    """Define fresh int64 `symbols` as the elements of a 1-d int64 tensor, at run time."""
    current().match_cast(relax.op.tensor_to_shape(tensor), relax.ShapeType(list(symbols)))


def compute(name: str, function: Callable[..., Any], *operands: Any) -> Value:
    """An operator given as a tensor expression. It becomes a kernel of its own, never fused."""
    args = [emit(x) if isinstance(x, tvm_ffi.Object) else x for x in operands]
    return emit(current().blocks.call_te(function, *args, primfunc_name_hint=name))
