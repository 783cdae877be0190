"""Simplifies and compares symbolic sizes, with what is known about them at this point of the graph.

No symbol is negative. A run-time check may raise a symbol's lower bound for all the code after it,
which spares that code many checks of its own.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field

import tvm
from tvm import ir, tirx
from tvm_ffi import StructuralKey

from tessera_tvm.base.scopes import scoped
from tessera_tvm.ir.types import Dim, as_dim, as_expr, symbols_in

LARGEST_SIZE = 2**40
_LARGEST_RAISE = 2**16  # of a lower bound, by one check
_MOST_TERMS = 256  # in an expanded product


@dataclass
class _Facts:
    """The lower bounds of symbols, and the answers that were derived from them."""

    lows: dict[ir.Var, int] = field(default_factory=dict)
    simplified: dict[Hashable, Dim] = field(default_factory=dict)
    proved: dict[Hashable, bool] = field(default_factory=dict)

    def analyzer(self, expression: ir.Expr, end: int = LARGEST_SIZE) -> tvm.sym.Analyzer:
        analyzer = tvm.sym.Analyzer()
        for symbol in symbols_in(expression):
            analyzer.bind(symbol, ir.Range(as_expr(self.lows.get(symbol, 0)), as_expr(end)))
        return analyzer


_FACTS: ContextVar[_Facts] = ContextVar("size_facts")


def facts_scope(*, inherit: bool) -> AbstractContextManager[object]:
    """Forgets at its end whatever is assumed inside it."""
    return scoped(_FACTS, _Facts(dict(_FACTS.get().lows) if inherit else {}))


def size_key(size: Dim) -> Hashable:
    """Returns a dictionary key that is equal for sizes that are written alike."""
    return size if isinstance(size, int) else StructuralKey(size)


def simplified(size: Dim) -> Dim:
    size = as_dim(size)
    if isinstance(size, int | ir.Var):
        return size
    facts, key = _FACTS.get(), size_key(size)
    if (found := facts.simplified.get(key)) is None:
        found = facts.simplified[key] = as_dim(facts.analyzer(size).simplify(size))
    return found


def provable(condition: bool | ir.Expr) -> bool:
    if isinstance(condition, bool):
        return condition
    facts, key = _FACTS.get(), StructuralKey(condition)
    if (found := facts.proved.get(key)) is None:
        found = facts.proved[key] = bool(facts.analyzer(condition).can_prove(condition))
    return found


def assume_at_most(a: Dim, b: Dim) -> None:
    """Learns from a check that was emitted. Only a check on one symbol teaches anything."""
    facts, fails = _FACTS.get(), as_expr(a) > as_expr(b)
    if len(symbols := symbols_in(fails)) != 1:
        return
    low = facts.lows.get(symbols[0], 0)

    def may_pass_up_to(size: int) -> bool:
        return not facts.analyzer(fails, size + 1).can_prove(fails)

    if not may_pass_up_to(low):
        sizes = range(low, low + _LARGEST_RAISE)
        facts.lows[symbols[0]] = low + bisect.bisect_left(sizes, True, key=may_pass_up_to)
        facts.simplified.clear()
        facts.proved.clear()


def equal(a: Dim, b: Dim) -> bool:
    """Tests whether two sizes are provably equal."""
    if isinstance(a, ir.Expr) and a.same_as(b):
        return True
    gap = simplified(a - b)
    return gap == 0 if isinstance(gap, int) else not any(_expanded(gap, {}).values())


def _expanded(size: Dim, atoms: dict[Hashable, int]) -> Counter[tuple[int, ...]]:
    """Multiplies out sums, which TVM does not. Returns the coefficient of each product of atoms."""
    size, terms = as_dim(size), Counter[tuple[int, ...]]()
    if isinstance(size, int):
        return Counter({(): size})
    if isinstance(size, tirx.Add | tirx.Sub):
        terms, right = _expanded(size.a, atoms), _expanded(size.b, atoms)
        (terms.update if isinstance(size, tirx.Add) else terms.subtract)(right)
        return terms
    if isinstance(size, tirx.Mul):
        left, right = _expanded(size.a, atoms), _expanded(size.b, atoms)
        if len(left) * len(right) <= _MOST_TERMS:
            for p, q in itertools.product(left, right):
                terms[tuple(sorted(p + q))] += left[p] * right[q]
            return terms
    return Counter({(atoms.setdefault(size_key(size), len(atoms)),): 1})


def exact_quotient(numerator: list[Dim], denominator: list[Dim]) -> Dim | None:
    """Divides two products of sizes. Returns None unless the denominator cancels completely."""
    above, below = _factors(numerator), _factors(denominator)
    for factor in (f for f in below if not isinstance(f, int)):
        same = [i for i, other in enumerate(above) if equal(other, factor)]
        if not same:
            return None
        del above[same[0]]
    top, bottom = (math.prod(f for f in side if isinstance(f, int)) for side in (above, below))
    if bottom == 0 or top % bottom:
        return None
    return simplified(math.prod(f for f in above if not isinstance(f, int)) * (top // bottom))


def _factors(sizes: list[Dim]) -> list[Dim]:
    found = []
    for size in map(as_dim, sizes):
        found += _factors([size.a, size.b]) if isinstance(size, tirx.Mul) else [size]
    return found
