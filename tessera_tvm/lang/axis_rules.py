"""Along which axes an operator can be divided between ranks, written as an einsum's letters are.

Axes with one label are divided alike, and an axis without one must be whole. If a result lacks a
label that is divided, each rank has a term of it. The same then holds of the operator's gradient,
so that needs no rule. An operator without a rule is computed whole.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from tessera_tvm.lang.operators import Definition, Op, Spec


class Along(NamedTuple):
    label: Hashable
    scale: int = 1  # elements of this axis to one step of the label


Labels = tuple[Along | None, ...]


class Axes(NamedTuple):
    operands: tuple[Labels, ...]
    results: tuple[Labels, ...]
    combine: str = "sum"  # of the ranks' terms
    is_linear: bool = False  # in all its operands at once


Rule = Callable[["Op"], Axes]


def divided(rule: Rule) -> Callable[[Definition], Definition]:
    def attach(definition: Definition) -> Definition:
        definition.axes = rule
        return definition

    return attach


def _labels(spec: Spec, names: Iterable[Hashable]) -> Labels:
    return tuple(None if x is None else Along(x) for _, x in zip(spec.shape, names, strict=True))


def _divisible(specs: Sequence[Spec], every: Sequence[Labels]) -> tuple[Labels, ...]:
    """An axis of one element is broadcast, and a symbolic one is never divided."""
    pairs = (zip(x.shape, labels, strict=True) for x, labels in zip(specs, every, strict=True))
    return tuple(tuple(x if type(n) is int and n != 1 else None for n, x in each) for each in pairs)


def _named(op: Op, *names: Iterable[Hashable], **traits: Any) -> Axes:
    """From names for the axes of each operand, and then of the result."""
    every = tuple(map(_labels, (*op.operands, *op.results), names))
    return Axes(every[:-1], every[-1:], **traits)


def _from_end(count: int, whole: Collection[int] = ()) -> list[int | None]:
    return [None if n in whole else n for n in range(-count, 0)]


def _rank(op: Op) -> int:
    return len(op.results[0].shape)


def _except(op: Op, whole: Iterable[int], **traits: Any) -> Axes:
    skipped = {axis % _rank(op) - _rank(op) for axis in whole}
    names = (_from_end(len(x.shape), skipped) for x in (*op.operands, *op.results))
    return _named(op, *names, **traits)


def elementwise(op: Op) -> Axes:
    return _except(op, ())


def linear(op: Op) -> Axes:
    return _except(op, (), is_linear=True)


def rows(op: Op) -> Axes:
    """It works along its `dim`, `axis` or `axes`, or else along the last."""
    given = next((op.parameters[x] for x in ("dim", "axis", "axes") if x in op.parameters), -1)
    return _except(op, given if isinstance(given, tuple) else [given])


def padding(op: Op) -> Axes:
    return _except(
        op, (-1 - n // 2 for n, width in enumerate(op.parameters["widths"]) if width != 0)
    )


def block(op: Op) -> Axes:
    spans = enumerate(zip(op.parameters["starts"], op.parameters["sizes"], strict=True))
    return _except(op, (axis for axis, span in spans if span != (0, -1)), is_linear=True)


def stacking(op: Op) -> Axes:
    own = list(range(_rank(op) - 1))
    axis = op.parameters["axis"] % _rank(op)
    return _named(op, *[own] * len(op.operands), [*own[:axis], None, *own[axis:]], is_linear=True)


def transposition(op: Op) -> Axes:
    return _named(op, range(_rank(op)), op.parameters["axes"], is_linear=True)


def reshaping(op: Op) -> Axes:
    """Two axes that start at the same stride share the largest factor that they have in common."""
    shapes = op.operands[0].shape, op.results[0].shape
    starts = [
        {math.prod(x[:n]): n for n, size in enumerate(x) if type(size) is int and size > 1}
        for x in shapes
    ]
    labels: list[list[Along | None]] = [[None] * len(x) for x in shapes]
    for start in (x for x in starts[0] if x in starts[1]):
        axes = [side[start] for side in starts]
        common = math.gcd(*(x[axis] for x, axis in zip(shapes, axes, strict=True)))
        for side, shape, axis in zip(labels, shapes, axes, strict=True) if common > 1 else ():
            side[axis] = Along(axes[0], shape[axis] // common)
    return Axes((tuple(labels[0]),), (tuple(labels[1]),), is_linear=True)


def subscripting(op: Op) -> Axes:
    """Only an axis that is taken whole, by a subscript without tensors."""
    key, count = list(op.parameters["key"]), len(op.operands[0].shape)
    if len(op.operands) > 1:
        return _named(op, *([None] * len(x.shape) for x in (*op.operands, *op.results)))
    spare = count - sum(part is not None and part is not ... for part in key)
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = [(None, None, None)] * spare
    names = [n if part == (None, None, None) else None for n, part in enumerate(key)]
    taken = (name for name, part in zip(names, key, strict=True) if part is not None)
    kept = (
        name for name, part in zip(names, key, strict=True) if type(part) in (tuple, type(None))
    )
    return _named(op, taken, kept, is_linear=True)


def gathering(op: Op) -> Axes:
    axis, (table, indices) = op.parameters["axis"], (len(x.shape) for x in op.operands)
    before, after, own = range(axis), range(axis + 1, table), _from_end(indices)
    return _named(op, [*before, None, *after], own, [*before, *own, *after])


def reduction(combine: str | None) -> Rule:
    """Without a way to combine the ranks' results, the reduced axes stay whole."""

    def rule(op: Op) -> Axes:
        every = range(len(op.operands[0].shape))
        given = op.parameters.get("axes", op.parameters.get("dim"))
        axes = every if given is None else given if isinstance(given, tuple) else [given]
        kept = [None if n in axes else n for n in every]
        result = kept if _rank(op) == len(every) else [n for n in kept if n is not None]
        traits = {"combine": combine or "sum", "is_linear": combine == "sum"}
        return _named(op, every if combine else kept, result, **traits)

    return rule


def examples(op: Op) -> Axes:
    """A row of its first operand, and an element of its second, give an element."""
    each = range(_rank(op))
    return _named(op, [*each, None], each, each)


def product(op: Op) -> Axes:
    a, b = (len(x.shape) for x in op.operands)
    left, right = ["rows"] * (a > 1), ["columns"] * (b > 1)
    batches = [_from_end(max(count - 2, 0)) for count in (a, b, max(a, b))]
    names = [*left, "depth"], ["depth", *right], [*left, *right]
    return _named(op, *([*batch, *own] for batch, own in zip(batches, names, strict=True)))


def contraction(op: Op) -> Axes:
    given, arrow, result = op.parameters["equation"].replace(" ", "").partition("->")
    terms = given.split(",")
    if not arrow:
        counts = Counter(given.replace(",", "").replace(".", ""))
        result = "..." + "".join(sorted(x for x in counts if counts[x] == 1))
    diagonal = {x for term in terms for x in term if x != "." and term.count(x) > 1}

    def names(term: str, spec: Spec) -> Sequence[Hashable]:
        before, _, after = term.partition("...")
        middle = _from_end(len(spec.shape) - len(before) - len(after))
        return [None if x in diagonal else x for x in (*before, *middle, *after)]

    return _named(op, *map(names, [*terms, result], (*op.operands, *op.results)))


def attention(op: Op) -> Axes:
    """A causal mask goes by a query's position, so then the queries stay together."""
    batch, queries = _from_end(_rank(op) - 2), None if op.parameters["causal"] else "queries"
    masks = ([*_from_end(len(x.shape) - 2), queries, None] for x in op.operands[3:])
    keys = [*batch, None, None]
    return _named(op, [*batch, queries, None], keys, keys, *masks, [*batch, queries, None])


def of(op: Op) -> Axes:
    if op.origin:
        forward, wanted, given = op.origin
        axes = of(forward)
        kept = {x.label for labels in axes.results for x in labels if x}
        operands = tuple(
            tuple(x if x and (axes.combine == "sum" or x.label in kept) else None for x in labels)
            for labels in axes.operands
        )
        seeds = tuple(axes.results[n] for n in given)
        return Axes(operands + seeds, tuple(operands[n] for n in wanted))
    if op.definition.axes and not any(0 in x.shape for x in (*op.operands, *op.results)):
        axes = op.definition.axes(op)
        operands = _divisible(op.operands, axes.operands)
        return axes._replace(operands=operands, results=_divisible(op.results, axes.results))
    whole = [tuple((None,) * len(x.shape) for x in side) for side in (op.operands, op.results)]
    return Axes(whole[0], whole[1])
