"""Keeps the host function's symbolic sizes, and what it computes from them, on the stack.

The host function is usually compiled without optimization, so nothing else would share a repeated
expression. A TIR binding would cost LLVM a record of debug information in every later block.
"""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.ir.loops import Loops, Variable, buffer, load
from tessera_tvm.ir.types import Dim, as_expr


def saturate(size: Dim) -> ir.Expr:
    """Returns `size`, or a size too large to allocate if computing `size` would overflow."""

    def as_float(part: ir.Expr) -> ir.Expr:
        is_product = isinstance(part, tirx.Mul)
        return as_float(part.a) * as_float(part.b) if is_product else part.astype("float64")

    size = as_expr(size)
    return tirx.Select(as_float(size) < tirx.const(2.0**62, "float64"), size, as_expr(1 << 62))


class Sizes:
    """The sizes of one C function. Its statements mention symbols freely, until `resolve`."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        self._slots: dict[ir.Var, tirx.Buffer] = {}
        self._computed: dict[Hashable, ir.Expr] = {}

    def __contains__(self, symbol: ir.Var) -> bool:
        return symbol in self._slots

    def define(self, symbol: ir.Var, value: ir.Expr) -> None:
        """Gives a symbol its value. A symbol is defined at only one place."""
        assert symbol not in self._slots, f"the size {symbol.name} is defined twice"
        self._slots[symbol] = buffer(symbol.name, (1,), str(symbol.ty), "local")
        self._loops.store(self._slots[symbol], value, 0)

    def shared(self, size: Dim, form: Callable[[Dim], ir.Expr] = as_expr) -> ir.Expr:
        """Returns `form(size)`, which is computed once. `size` may depend only on symbols."""
        if form is as_expr and isinstance(size, int | tirx.IntImm | ir.Var):
            return as_expr(size)
        key = form, tvm_ffi.StructuralKey(as_expr(size))
        if key not in self._computed:
            self._computed[key] = Variable(self._loops, "size", form(size)).get()
        return self._computed[key]

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets what a branch or a loop's body has computed, since it may not have run."""
        outer = dict(self._computed)
        yield
        self._computed = outer

    def resolve(self, body: tirx.Stmt) -> list[tirx.Stmt]:
        """Returns the function's statements, with a load in place of each symbol."""
        loads = {symbol: load(slot, 0) for symbol, slot in self._slots.items()}
        if loads:
            body = tvm_ffi.structural_map(body, (ir.Var, lambda var: loads.get(var, var)))
        return [*map(tirx.AllocBuffer, self._slots.values()), body]
