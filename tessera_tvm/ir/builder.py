"""Builds flat Relax functions in which every call has a type and a source location.

A function is one dataflow block. Its first `num_input` parameters are the caller's tensors, the
rest are weights, and it returns a flat tuple. The module-level functions act on the innermost
open builder, so converters and rules need not pass one around.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from operator import is_
from typing import Self

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.ir.graph import live_bindings, make_function, op_name, with_main
from tessera_tvm.ir.node_table import node_table
from tessera_tvm.ir.nodes import LEAVES, CachedBinding, CachedType
from tessera_tvm.ir.types import Dim, Shape, Value, as_expr, type_dtype, type_shape
from tessera_tvm.ir.weights import Weight, active_weights

_CURRENT: ContextVar[Builder] = ContextVar("builder")


class Builder:
    """Collects the bindings of one function. Use it as a context manager."""

    def __init__(self, blocks: relax.BlockBuilder | None = None) -> None:
        self.blocks: relax.BlockBuilder = blocks or relax.BlockBuilder()  # one for each module
        self.weights, self.nodes = active_weights(), node_table()
        self.bindings: list[relax.Binding] = []
        self.span: ir.Span | None = None
        self.producers: dict[ir.Var, ir.Expr] = {}  # the value that each variable is bound to
        self.weight_of: dict[ir.Var, Weight] = {}  # the weight that each parameter stands for
        self.folded: dict[Value, Weight | None] = {}  # memoizes `evaluate.weight`

    def __enter__(self) -> Self:
        self._scopes = ExitStack()
        self._scopes.enter_context(scoped(_CURRENT, self))
        self._scopes.enter_context(self.nodes.active())
        return self

    def __exit__(self, *_: object) -> None:
        self._scopes.close()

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
        ty = self.nodes.static_type(tuple(weight.shape), weight.dtype)
        var = self.nodes.parameter(self.weights.add(hint, weight), ty)
        self.weight_of[var] = weight
        return var

    def adopt_weights(self, parameters: Sequence[ir.Var]) -> None:
        """Takes over the weight parameters of a function that is being rebuilt."""
        self.weight_of.update({self.nodes.read(x): self.weights[x.name] for x in parameters})

    def emit(self, expr: Value) -> Value:
        """Binds each call in a possibly nested expression, and returns the outermost's variable."""
        if type(expr) in LEAVES:
            return expr
        if isinstance(expr, ir.Call):
            return expr if isinstance(expr.ty, ir.PrimType) else self.bind(self.typed(expr))
        if isinstance(expr, ir.Var | ir.GenericConst):
            return self.nodes.read(expr)
        if isinstance(expr, ir.Tuple):
            given = expr.fields[:]
            fields = [self.emit(field) for field in given]
            if expr.ty.is_missing() or not all(map(is_, fields, given)):
                expr = self.blocks.normalize(ir.Tuple(fields))
            return self.nodes.read(expr)
        if isinstance(expr, ir.TupleGetItem):
            whole = self.emit(expr.tuple_value)
            if isinstance(whole, ir.Tuple):
                return whole.fields[expr.index]
            item = self.blocks.normalize(ir.TupleGetItem(whole, expr.index, self.span))
            return self.bind(self.nodes.read(item))
        return expr

    def typed(self, call: ir.Call) -> Value:
        """Emits the operands of a possibly nested call, and returns it flat, typed and unbound."""
        args = [self.emit(arg) for arg in call.args[:]]
        return self.nodes.typed_call(call, args, self.span, self.blocks.normalize)

    def bind(self, value: Value) -> Value:
        """Binds one flat, typed expression to a variable. The rewrite driver overrides this."""
        return self.append(self.nodes.bind(value))

    def append(self, binding: relax.Binding) -> Value:
        """Adds a finished binding as it is, and returns its variable."""
        self.bindings.append(binding)
        if type(binding) is CachedBinding:
            self.producers[binding.var] = binding.value
        return binding.var

    def with_tvm(self, make: Callable[[relax.BlockBuilder], Value]) -> Value:
        """Calls a function that emits into TVM's own builder, and adds the bindings it made."""
        self.blocks._begin_dataflow_block()
        try:
            result = make(self.blocks)
        finally:
            block = self.blocks._end_block()
        for binding in block.bindings:
            self.append(self.nodes.binding(binding))
        return result

    def match_cast(self, value: Value, ty: ir.Type) -> Value:
        """Gives `value` the type `ty`, which defines any symbolic size that is new in that type."""
        value = self.emit(value)
        return self.nodes.read(self.with_tvm(lambda blocks: blocks.match_cast(value, ty)))

    def rebind(self, binding: relax.Binding, value: Value) -> Value:
        """Emits `value` in place of another function's binding, keeping its span and its cast."""
        with self.at(binding.value.span):
            is_cast = isinstance(binding, relax.MatchCast)
            return self.match_cast(value, binding.ty) if is_cast else self.emit(value)

    def function(self, inputs: Sequence[ir.Var], outputs: Sequence[Value]) -> relax.Function:
        """Returns the finished function without dead code. The weights it reads follow `inputs`."""
        results = self.emit(ir.Tuple(list(outputs)))
        last = self.nodes.bind(results, result := self.nodes.read(relax.Var("gv", results.ty)))
        bindings, used = live_bindings([*self.bindings, last], [result])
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
    ty = value.ty
    return emit(value).ty if type(ty) is not CachedType and ty.is_missing() else ty


def shape(value: Value) -> Shape:
    return type_shape(type_of(value))


def shape_at_rank(value: Value, count: int) -> Shape:
    """Returns a value's shape with ones in front, as broadcasting to `count` axes sees it."""
    return (*(1,) * (count - rank(value)), *shape(value))


def rank(value: Value) -> int:
    return int(type_of(value).ndim)


def dtype(value: Value) -> str:
    return type_dtype(type_of(value))


def scalar(value: object, dtype: str) -> Value:
    """Returns a number as a 0-d constant, which kernels take as an immediate."""
    with np.errstate(all="ignore"):
        return constant(np.asarray(value).astype(numpy_dtype(dtype)))


def constant(array: np.ndarray, name: str = "constant") -> Value:
    """Returns an array as a weight, or as a constant if it is 0-d. The array is not copied."""
    if array.ndim == 0:
        return node_table().scalar(array)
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
    return emit(current().with_tvm(lambda x: x.call_te(function, *args, primfunc_name_hint=name)))
