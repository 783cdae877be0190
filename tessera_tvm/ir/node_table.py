"""Reads each Relax node once, and infers the type of each distinct call once.

A table lasts for one import or one compilation. Passes keep the nodes that they do not change, so
each pass finds nearly everything that it looks at already in the table.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, relax

from tessera_tvm.base.scopes import scoped
from tessera_tvm.ir.nodes import (
    CachedBinding,
    CachedCall,
    CachedConstant,
    CachedItem,
    CachedTuple,
    CachedType,
    CachedVar,
    Key,
)
from tessera_tvm.ir.types import Value, as_dim, symbols_in, tensor_type

# These are what TVM's Python classes call, after conversions that take longer than the call does.
_NEW_CALL = tvm_ffi.get_global_func("ir.Call")
_NEW_VAR = tvm_ffi.get_global_func("relax.DataflowVar")
_NEW_PARAMETER = tvm_ffi.get_global_func("ir.Var")
_NO_TYPE = ir.Type.missing()

_Handle = int  # a node's address, which stays its own since the table keeps the node alive


def new_call(
    like: ir.Call, args: list[Value], span: ir.Span | None, ty: ir.Type = _NO_TYPE
) -> ir.Call:
    """Returns a call that has the operator and the attributes of `like`."""
    return _NEW_CALL(ty, like.op, args, like.attrs, like.ty_args, span)


class NodeTable:
    """Maps TVM's nodes to cached ones, and equal types, attributes and literals to one object."""

    def __init__(self) -> None:
        self._values: dict[_Handle, Value] = {}
        self._bindings: dict[_Handle, relax.Binding] = {}
        self._bodies: dict[_Handle, tuple[list[relax.Binding], relax.SeqExpr]] = {}
        self._interned: dict[_Handle, tuple[tvm_ffi.Object, tvm_ffi.Object]] = {}
        self._by_structure: dict[tvm_ffi.StructuralKey, tvm_ffi.Object] = {}
        self._op_names: dict[_Handle, str] = {}  # operators are never freed
        self._result_types: dict[Hashable, ir.Type] = {}  # by signature
        self._static_types: dict[tuple[tuple[int, ...], str], CachedType] = {}
        self._scalars: dict[tuple[np.dtype, bytes], tuple[tvm.runtime.Tensor, CachedType]] = {}
        self._symbols: dict[int, list[ir.Var]] = {}  # by the `id` of an interned node
        self._serials = itertools.count()

    def active(self) -> AbstractContextManager[NodeTable]:
        return scoped(_ACTIVE, self)

    def read(self, node: Value) -> Value:
        """Returns the cached form of an expression, or the expression itself if it has none."""
        known = self._values.get(handle := node.__chandle__())
        return self._values.setdefault(handle, self._cached(node)) if known is None else known

    def bindings(self, body: relax.SeqExpr) -> list[relax.Binding]:
        """Returns the bindings of all of a body's blocks. The list must not be changed."""
        if (handle := body.__chandle__()) not in self._bodies:
            found = [self.binding(x) for block in body.blocks for x in block.bindings[:]]
            self._bodies[handle] = found, body
        return self._bodies[handle][0]

    def binding(self, node: relax.Binding) -> relax.Binding:
        known = self._bindings.get(handle := node.__chandle__())
        if known is None and isinstance(node, relax.VarBinding):
            known = CachedBinding(node, self.read(node.var), self.read(node.value))
            self._bindings[handle] = known
        return node if known is None else known

    def bind(self, value: Value, var: ir.Var | None = None) -> relax.VarBinding:
        """Binds a typed value to `var`, or to a new variable."""
        if var is None:
            ty = self.intern(value.ty)
            var = CachedVar(_NEW_VAR(f"lv{next(self._serials)}", ty, None), ty)
            self._values[var.__chandle__()] = var
        binding = CachedBinding(relax.VarBinding(var, value), var, self.read(value))
        self._bindings[binding.__chandle__()] = binding
        return binding

    def typed_call(
        self,
        like: ir.Call,
        args: list[Value],
        span: ir.Span | None,
        infer: Callable[[ir.Call], Value],
    ) -> Value:
        """Returns `new_call` of arguments that were `read`, with the type that `infer` gives it."""
        signature = self._signature(like, args)
        if (ty := self._result_types.get(signature)) is not None:
            node = new_call(like, args, span, ty)
        elif (inferred := infer(node := new_call(like, args, span))).same_as(node):
            ty = self._result_types[signature] = self.intern(node.ty)
        else:  # TVM has rewritten the call
            return self.read(inferred)
        call = self._values[node.__chandle__()] = CachedCall(node, self._op_name(node), args, ty)
        call.key = _key(signature, call)
        return call

    def has_inferred_type(self, call: CachedCall, infer: Callable[[ir.Call], Value]) -> bool:
        """Tells whether a flat call already has the type that `typed_call` would give it."""
        if (signature := self.key(call)[0]) not in self._result_types:
            self.typed_call(call, call.args, None, infer)
        return self._result_types.get(signature) is call.ty

    def key(self, value: Value) -> Key:
        """Returns what a call or tuple item computes, and the variables that it does that from."""
        if type(value) is not CachedCall:
            return value.index, value.operands
        if value.key is None:
            value.key = _key(self._signature(value, value.args), value)
        return value.key

    def intern(self, node: tvm_ffi.Object) -> tvm_ffi.Object:
        """Returns the one object that stands for everything structurally equal to `node`."""
        if (known := self._interned.get(handle := node.__chandle__())) is None:
            if (first := self._by_structure.get(key := tvm_ffi.StructuralKey(node))) is None:
                first = self._by_structure.setdefault(key, self._with_sizes(node))
            known = self._interned[handle] = first, node
        return known[0]

    def symbols(self, node: ir.Expr | ir.Type) -> list[ir.Var]:
        """Returns `symbols_in(node)`. The list must not be changed."""
        if (key := id(self.intern(node))) not in self._symbols:
            self._symbols[key] = symbols_in(node)
        return self._symbols[key]

    def static_type(self, shape: tuple[int, ...], dtype: str) -> CachedType:
        if (shape, dtype) not in self._static_types:
            self._static_types[shape, dtype] = self.intern(tensor_type(shape, dtype))
        return self._static_types[shape, dtype]

    def parameter(self, name: str, ty: CachedType) -> ir.Var:
        var = CachedVar(_NEW_PARAMETER(name, ty, None), ty)
        self._values[var.__chandle__()] = var
        return var

    def scalar(self, array: np.ndarray) -> Value:
        """Returns a new constant for a 0-d array. Equal ones share their data."""
        if (key := (array.dtype, array.tobytes())) not in self._scalars:
            ty = self.static_type((), array.dtype.name)
            self._scalars[key] = tvm.runtime.tensor(np.array(array)), ty
        data, ty = self._scalars[key]
        constant = CachedConstant(ir.GenericConst(data, ty), ty)
        constant.array = np.array(array)
        self._values[constant.__chandle__()] = constant
        return constant

    def _cached(self, node: Value) -> Value:
        if isinstance(ty := node.ty, ir.PrimType):
            return node
        if isinstance(node, ir.Call):
            args = [self.read(arg) for arg in node.args[:]]
            return CachedCall(node, self._op_name(node), args, self.intern(ty))
        if isinstance(node, ir.Var):
            return CachedVar(node, self.intern(ty))
        if isinstance(node, ir.Tuple):
            return CachedTuple(node, [self.read(field) for field in node.fields[:]])
        if isinstance(node, ir.GenericConst):
            return CachedConstant(node, self.intern(ty))
        if isinstance(node, ir.TupleGetItem):
            return CachedItem(node, self.read(node.tuple_value))
        return node

    def _with_sizes(self, node: tvm_ffi.Object) -> tvm_ffi.Object:
        if not (isinstance(node, relax.TensorType) and isinstance(node.shape, relax.ShapeExpr)):
            return node
        sizes = map(as_dim, node.shape.values[:])
        return CachedType(node, tuple(n if isinstance(n, int) else self.intern(n) for n in sizes))

    def _op_name(self, call: ir.Call) -> str:
        op = call.op
        if (name := self._op_names.get(op.__chandle__())) is None and isinstance(op, ir.Op):
            name = self._op_names[op.__chandle__()] = str(op.name).removeprefix("relax.")
        return name or ""

    def _signature(self, like: ir.Call, args: list[Value]) -> Hashable:
        """Describes all that a call's type depends on: everything but which tensors it reads."""
        attrs, ty_args = like.attrs, like.ty_args
        return (
            id(self.intern(like.op)),
            None if attrs is None else id(self.intern(attrs)),
            id(self.intern(ty_args)) if len(ty_args) else None,
            *map(self._describe, args),
        )

    def _describe(self, arg: Value) -> Hashable:
        if type(arg) is CachedVar:  # a variable that holds a shape may appear in the result's type
            return id(self.intern(arg.ty)) if type(arg.ty) is CachedType else arg
        if type(arg) is CachedTuple and arg.operands:
            return tuple(map(self._describe, arg.fields))
        return id(self.intern(arg))


def _key(signature: Hashable, call: CachedCall) -> Key:
    return signature, tuple([x for x in call.operands if type(x) is CachedVar])


_ACTIVE: ContextVar[NodeTable] = ContextVar("nodes")


def node_table() -> NodeTable:
    """Returns the table of the open builder or the running compilation, or else a new one."""
    return _ACTIVE.get(None) or NodeTable()
