"""Relax nodes that keep their fields in Python.

TVM makes a new Python object each time that a field is read, and compares two of them slowly. Each
class here refers to the same immutable node as TVM's own, and can be used in its place. A
`NodeTable` makes them, so that a node's operands and its type are cached nodes too.
"""

from collections.abc import Hashable, Iterable
from functools import cached_property

import numpy as np
import tvm_ffi
from tvm import ir, relax

# A call's signature, which is everything about it but the variables that it reads, and those.
Key = tuple[Hashable, tuple[ir.Var, ...]]

_ARRAY_ITEM = tvm_ffi.get_global_func("ffi.ArrayGetItem")


def _refer_to(cached: tvm_ffi.Object, node: tvm_ffi.Object) -> None:
    """Makes a new Python object share the handle of `node`."""
    cached.__init_handle_by_constructor__(_ARRAY_ITEM, (node,), 0)


class CachedType(relax.TensorType):
    """A tensor type whose shape is known. Its static `sizes` are Python ints."""

    __slots__ = ("dtype_name", "sizes")

    def __init__(self, node: relax.TensorType, sizes: tuple[int | ir.Expr, ...]) -> None:
        _refer_to(self, node)
        self.sizes, self.dtype_name = sizes, str(node.dtype)


class CachedVar(ir.Var):
    """A variable that is not a symbolic size."""

    __slots__ = ("ty",)
    __eq__, __hash__ = tvm_ffi.Object.__eq__, tvm_ffi.Object.__hash__

    def __init__(self, node: ir.Var, ty: ir.Type) -> None:
        _refer_to(self, node)
        self.ty = ty


class CachedConstant(ir.GenericConst):
    __slots__ = ("ty",)

    def __init__(self, node: ir.GenericConst, ty: ir.Type) -> None:
        _refer_to(self, node)
        self.ty = ty

    @cached_property
    def array(self) -> np.ndarray:
        array: np.ndarray = self.value.numpy()
        return array


class CachedTuple(ir.Tuple):
    __slots__ = ("fields", "operands")

    def __init__(self, node: ir.Tuple, fields: list[ir.Expr]) -> None:
        _refer_to(self, node)
        self.fields, self.operands = fields, _operands_in(fields)


class CachedItem(ir.TupleGetItem):
    __slots__ = ("operands", "tuple_value")

    def __init__(self, node: ir.TupleGetItem, whole: ir.Expr) -> None:
        _refer_to(self, node)
        self.tuple_value, self.operands = whole, (whole,)


class CachedCall(ir.Call):
    """A call that is not part of a symbolic size."""

    __slots__ = ("args", "key", "op_name", "operands", "span", "ty")

    def __init__(self, node: ir.Call, op_name: str, args: list[ir.Expr], ty: ir.Type) -> None:
        _refer_to(self, node)
        self.op_name, self.args, self.ty, self.span = op_name, args, ty, node.span
        self.operands = _operands_in(args)
        self.key: Key | None = None  # set by `NodeTable.key`


class CachedBinding(relax.VarBinding):
    __slots__ = ("value", "var")

    def __init__(self, node: relax.VarBinding, var: ir.Var, value: ir.Expr) -> None:
        _refer_to(self, node)
        self.var, self.value = var, value


# Testing `type(x) in` these is several times faster than `isinstance` on TVM's classes.
LEAVES = frozenset({CachedVar, CachedConstant})
COMPOUNDS = frozenset({CachedCall, CachedTuple, CachedItem})


def _operands_in(parts: Iterable[ir.Expr]) -> tuple[ir.Expr, ...]:
    found = []
    for part in parts:
        if type(part) in LEAVES:
            found.append(part)
        elif type(part) in COMPOUNDS:
            found += part.operands
    return tuple(found)
