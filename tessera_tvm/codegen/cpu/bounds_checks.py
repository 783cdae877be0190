"""Kernel assertions: every access to memory is checked against its buffer, and clamped."""

from __future__ import annotations

from typing import Any

import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.ir.types import as_expr


def _checked(first: Any, last: Any, size: Any) -> Any:
    ends = (as_expr(x).astype("int64") for x in (first, last, size))
    return tirx.call_extern("int64", "tessera_bound", *ends).astype(str(first.ty))


def _index(array: Any, indices: Any) -> list[Any]:
    if len(indices) != 1 or len(array.shape) != 1:
        return list(indices)
    (index,), (size,) = indices, array.shape
    lanes = int(index.ty.dtype.lanes)
    if (
        isinstance(index, tirx.IntImm)
        and isinstance(size, tirx.IntImm)
        and index.value < size.value
    ):
        return [index]
    if isinstance(index, tirx.Ramp):
        last = index.base + index.stride * (lanes - 1)
        return [tirx.Ramp(_checked(index.base, last, size), index.stride, lanes)]
    if lanes == 1:
        return [_checked(index, index, size)]
    numbers = [tirx.IntImm("int32", lane) for lane in range(lanes)]
    parts = [tirx.Shuffle([index], [number]) for number in numbers]
    return [tirx.Shuffle([_checked(part, part, size) for part in parts], numbers)]


def _without_prefetch(statement: Any) -> Any:
    """A prefetch may name any address."""
    call = statement.value
    is_prefetch = isinstance(call, ir.Call) and call.op.name == "tirx.call_llvm_intrin"
    return tirx.Evaluate(0) if is_prefetch else statement


def with_bounds_checks(body: Any) -> Any:
    def load(node: Any) -> Any:
        return tirx.BufferLoad(node.source, _index(node.source, node.indices))

    def store(node: Any) -> Any:
        return tirx.BufferStore(node.buffer, node.value, _index(node.buffer, node.indices))

    rules = [(ir.TensorLoad, load), (tirx.BufferStore, store), (tirx.Evaluate, _without_prefetch)]
    return tvm_ffi.structural_map(body, rules)
