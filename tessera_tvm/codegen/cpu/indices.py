"""Computes a kernel's indices in 64 bits.

TE's static shapes give 32-bit indices. LLVM then extends each one separately, inside the innermost
loop, where with 64 bits it would keep one pointer and constant offsets.
"""

import tvm_ffi
from tvm import ir, tirx


def _widened(index: ir.Expr) -> ir.Expr:
    if isinstance(index, tirx.Add | tirx.Sub | tirx.Mul):
        return type(index)(_widened(index.a), _widened(index.b))
    if isinstance(index, tirx.IntImm):
        return tirx.IntImm("int64", index.value)
    return tirx.Cast("int64", index)


def _index(index: ir.Expr) -> ir.Expr:
    if isinstance(index, tirx.Ramp) and str(index.base.ty) == "int32":
        return tirx.Ramp(_widened(index.base), _widened(index.stride), index.lanes)
    return _widened(index) if str(index.ty) == "int32" else index


def with_wide_indices(body: tirx.Stmt) -> tirx.Stmt:
    def load(node: ir.TensorLoad) -> ir.Expr:
        return tirx.BufferLoad(node.source, [*map(_index, node.indices)])

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        return tirx.BufferStore(node.buffer, node.value, [*map(_index, node.indices)])

    return tvm_ffi.structural_map(body, [(ir.TensorLoad, load), (tirx.BufferStore, store)])
