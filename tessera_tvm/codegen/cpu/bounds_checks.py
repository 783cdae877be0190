"""Implements TESSERA_KERNEL_ASSERT: each access is checked against its buffer, and clamped."""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.ir.types import as_expr


def _clamp(first: ir.Expr, last: ir.Expr, size: ir.Expr) -> ir.Expr:
    ends = (as_expr(x).astype("int64") for x in (first, last, size))
    return tirx.call_extern("int64", "tessera_bound", *ends).astype(str(first.ty))


def _checked_indices(array: tirx.Buffer, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
    if len(indices) != 1 or len(array.shape) != 1:
        return list(indices)
    (index,), (size,) = indices, array.shape
    lanes = int(index.ty.dtype.lanes)
    if all(isinstance(x, tirx.IntImm) for x in (index, size)) and index.value < size.value:
        return [index]
    if isinstance(index, tirx.Ramp):
        last = index.base + index.stride * (lanes - 1)
        return [tirx.Ramp(_clamp(index.base, last, size), index.stride, lanes)]
    if lanes == 1:
        return [_clamp(index, index, size)]
    numbers = [tirx.IntImm("int32", lane) for lane in range(lanes)]
    parts = [tirx.Shuffle([index], [number]) for number in numbers]
    return [tirx.Shuffle([_clamp(part, part, size) for part in parts], numbers)]


def _without_prefetch(statement: tirx.Evaluate) -> tirx.Stmt:
    """Drops a prefetch, which may legally name an address outside its buffer."""
    call = statement.value
    is_prefetch = isinstance(call, ir.Call) and call.op.name == "tirx.call_llvm_intrin"
    return tirx.Evaluate(0) if is_prefetch else statement


def with_bounds_checks(body: tirx.Stmt) -> tirx.Stmt:
    def load(node: ir.TensorLoad) -> ir.Expr:
        return tirx.BufferLoad(node.source, _checked_indices(node.source, node.indices))

    def store(node: tirx.BufferStore) -> tirx.Stmt:
        return tirx.BufferStore(
            node.buffer, node.value, _checked_indices(node.buffer, node.indices)
        )

    rules = [(ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.Evaluate, _without_prefetch)]
    return tvm_ffi.structural_map(body, rules)
