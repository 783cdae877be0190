"""Checks the indices and integer divisors of a user's kernel that cannot be checked when compiling.

A check that fails records the failure and goes on with a safe value, since a parallel loop cannot
be left. The call then fails when the kernel ends. Checks are added after scheduling, so that
MetaSchedule sees the kernel as it was written.
"""

from collections.abc import Sequence

import tvm_ffi
from tvm import ir, sym, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.ir.loaded_values import RUN_TIME_CHECKS, checked_arrays, loaded_test
from tessera_tvm.ir.plan import plan_fields
from tessera_tvm.ir.tir_nodes import DIVISIONS, nodes_in
from tessera_tvm.passes.context import Options

# TVM's own pipeline disables this, since its runtime lacks the functions that record a failure.
CHECK_AT_RUN_TIME = "check_at_run_time"


def with_run_time_checks(kernel: tirx.PrimFunc, options: Options) -> tirx.PrimFunc:
    """Adds checks to a marked kernel. Without guards, it only takes the safe values."""
    if RUN_TIME_CHECKS not in kernel.attrs or CHECK_AT_RUN_TIME in options.disabled:
        return kernel
    if plan_fields(kernel)["family"] != "fallback":  # a family has written its own code for it
        return kernel
    return kernel.with_body(_Checker(kernel, options).run(kernel.body))


class _Checker:
    def __init__(self, kernel: tirx.PrimFunc, options: Options) -> None:
        self._is_loaded, self._unproved = loaded_test(kernel.body), checked_arrays(kernel)
        self._guards = options.guards
        self._prefix = "call." if isinstance(options.target, GpuTarget) else "tessera_"
        self._analyzer = sym.Analyzer()
        self._failures: set[ir.Call] = set()

    def run(self, body: tirx.Stmt) -> tirx.Stmt:
        rules = [
            (ir.TensorLoad, self._load),
            (tirx.BufferStore, self._store),
            (DIVISIONS, self._division),
            ((tirx.Select, tirx.And, tirx.Or), self._lazy),
        ]
        return tvm_ffi.structural_map(body, rules)

    def _failure(self, name: str, *arguments: ir.Expr) -> ir.Expr:
        self._failures.add(call := tirx.call_extern("int64", self._prefix + name, *arguments))
        return call

    def _can_fail(self, nodes: Sequence[ir.Expr]) -> bool:
        return not self._failures.isdisjoint(nodes_in(nodes, ir.Call))

    def _index(self, index: ir.Expr, size: ir.Expr) -> ir.Expr:
        if isinstance(index, tirx.Ramp) and isinstance(index.stride, tirx.IntImm):
            reach = index.stride.value * (int(index.lanes) - 1)
            base = self._scalar_index(index.base, size, min(reach, 0), max(reach, 0))
            return tirx.Ramp(base, index.stride, index.lanes)
        return index if "x" in str(index.ty) else self._scalar_index(index, size, 0, 0)

    def _scalar_index(self, index: ir.Expr, size: ir.Expr, low: int, high: int) -> ir.Expr:
        """Keeps the elements from `index + low` to `index + high` inside an axis."""
        wide, size = index.astype("int64"), size.astype("int64")
        first, last = tirx.const(-low, "int64"), size - (high + 1)
        if self._analyzer.can_prove(fits := tirx.And(wide >= first, wide <= last)):
            return index
        if self._guards:
            failed = self._failure("bound", wide + low, wide + high, size) + first
            safe = tirx.if_then_else(fits, wide, failed)
        else:
            safe = tirx.max(tirx.min(wide, last), first)
        # An index of a narrow type could overflow when it is multiplied by its stride.
        return safe if index.ty.dtype.bits < 32 else safe.astype(str(index.ty))

    def _indices(self, array: tirx.Buffer, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
        checked, spare = [], tirx.const(0, "int64")
        for index, size in zip(indices, array.shape, strict=True):
            # After a literal index, as in a[0, i], a computed one may run on into the later rows.
            reach = (spare + 1) * size
            spare = reach - index - 1 if isinstance(index, tirx.IntImm) else spare * 0
            if self._is_loaded(index):
                index = self._index(index, size)
            elif array.name in self._unproved:
                index = self._index(index, reach)
            checked.append(index)
        return checked

    def _load(self, node: ir.TensorLoad) -> ir.Expr:
        return tirx.BufferLoad(node.source, self._indices(node.source, node.indices))

    def _store(self, node: tirx.BufferStore) -> tirx.Stmt:
        return tirx.BufferStore(node.buffer, node.value, self._indices(node.buffer, node.indices))

    def _division(self, node: ir.Expr) -> ir.Expr:
        dtype = str(node.ty)
        if "int" not in dtype or "x" in dtype or not self._is_loaded(node.b):
            return node
        if self._analyzer.can_prove(is_valid := tirx.NE(node.b, tirx.const(0, dtype))):
            return node
        one = self._failure("zero_divisor").astype(dtype) if self._guards else tirx.const(1, dtype)
        return type(node)(node.a, tirx.if_then_else(is_valid, node.b, one))

    def _lazy(self, node: tirx.Select | tirx.And | tirx.Or) -> ir.Expr:
        """Keeps an operand whose value is not used from failing a check. TVM evaluates both."""
        if isinstance(node, tirx.Select):
            parts = node.condition, node.true_value, node.false_value
        elif isinstance(node, tirx.And):
            parts = node.a, node.b, tirx.const(False, "bool")
        else:
            parts = node.a, tirx.const(True, "bool"), node.b
        is_scalar = "x" not in str(parts[0].ty)
        return tirx.if_then_else(*parts) if is_scalar and self._can_fail(parts[1:]) else node
