"""Range and divisibility analysis of integer expressions.

It decides which accesses may be vectorized, and which indices fit in 32 bits. TVM's analyzer is not
used, because it assumes that nothing overflows, which is false for values loaded from tensors.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from tvm import ir, tirx

from tessera_tvm.ir.types import Dim, as_expr

_MAX_MULTIPLE = 1 << 12  # no larger factor is of any use

_Pick = Callable[[int, int], int]


class Known(NamedTuple):
    low: int
    high: int
    multiple: int = 1  # a power of two that divides the value

    @property
    def fits_int32(self) -> bool:
        return self.low > -(1 << 31) and self.high < 1 << 31


@cache
def _anything(dtype: str) -> Known:
    bits = int(dtype.partition("int")[2].partition("x")[0]) if "int" in dtype else 64
    if dtype.startswith("u"):
        return Known(0, (1 << bits) - 1)
    return Known(-(1 << bits - 1), (1 << bits - 1) - 1)


def _sum(a: Known, b: Known) -> Known:
    return Known(a.low + b.low, a.high + b.high, min(a.multiple, b.multiple))


def _product(a: Known, b: Known) -> Known:
    ends = [x * y for x in a[:2] for y in b[:2]]
    return Known(min(ends), max(ends), min(a.multiple * b.multiple, _MAX_MULTIPLE))


def _quotient(a: Known, b: Known) -> Known | None:
    if a.low < 0 or b.low < 0:
        return None
    exact = b.low == b.high and b.low > 0 and a.multiple % b.low == 0
    return Known(0, a.high // max(b.low, 1), a.multiple // b.low if exact else 1)


def _remainder(a: Known, b: Known) -> Known:
    multiple, largest = min(a.multiple, b.multiple), max(b.high, -b.low)
    if a.low < 0 or b.low < 0:
        return Known(-largest, largest, multiple)
    return Known(0, min(a.high, max(b.high - 1, 0)), multiple)


def _either(a: Known, b: Known, low: _Pick = min, high: _Pick = max) -> Known:
    return Known(low(a.low, b.low), high(a.high, b.high), min(a.multiple, b.multiple))


_BINARY: dict[type, Callable[[Known, Known], Known | None]] = {
    tirx.Add: _sum,
    tirx.Sub: lambda a, b: _sum(a, Known(-b.high, -b.low, b.multiple)),
    tirx.Mul: _product,
    tirx.Div: _quotient,
    tirx.FloorDiv: _quotient,
    tirx.Mod: _remainder,
    tirx.FloorMod: _remainder,
    tirx.Min: lambda a, b: _either(a, b, high=min),
    tirx.Max: lambda a, b: _either(a, b, low=max),
}


class Facts:
    def __init__(self) -> None:
        self._known: dict[ir.Expr, Known] = {}

    def bind(self, var: ir.Var, value: Dim) -> None:
        self._known[var] = self.of(value)

    def bind_loop(self, var: ir.Var, extent: Dim, start: Dim = 0) -> None:
        first = self.of(start)
        self._known[var] = Known(first.low, first.high + max(self.of(extent).high - 1, 0))

    def of(self, node: ir.Expr) -> Known:
        """Returns what is known of an expression. For a vector, that holds of every lane."""
        node = as_expr(node)
        if node not in self._known:
            whole = _anything(str(node.ty))
            found = (self._derive(node) if "int" in str(node.ty) else None) or whole
            wraps = found.low < whole.low or found.high > whole.high
            self._known[node] = whole._replace(multiple=found.multiple) if wraps else found
        return self._known[node]

    def _derive(self, node: ir.Expr) -> Known | None:
        if isinstance(node, tirx.IntImm):
            value = int(node.value)
            return Known(value, value, min(value & -value or _MAX_MULTIPLE, _MAX_MULTIPLE))
        if type(node) in _BINARY:
            return _BINARY[type(node)](self.of(node.a), self.of(node.b))
        if isinstance(node, tirx.Select):
            return _either(self.of(node.true_value), self.of(node.false_value))
        if isinstance(node, tirx.Ramp):
            lanes = Known(0, int(node.ty.dtype.lanes) - 1)
            return _sum(self.of(node.base), _product(self.of(node.stride), lanes))
        if isinstance(node, tirx.Broadcast | tirx.Cast) and "int" in str(node.value.ty):
            return self.of(node.value)
        return None

    def is_aligned_run(self, index: ir.Expr) -> bool:
        """Tells whether an index is consecutive elements from a multiple of their count."""
        count = int(index.ty.dtype.lanes)
        if count == 1:
            return True
        if not isinstance(index, tirx.Ramp) or not isinstance(index.stride, ir.Constant):
            return False
        return index.stride.value == 1 and self.of(index.base).multiple % count == 0
