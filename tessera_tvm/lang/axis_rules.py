"""Rules that label an operator's axes, as an einsum's letters do, to say how it can be sharded.

Axes with the same label are sharded alike, and an axis without a label must be whole. If a result
lacks a sharded label, each rank computes a partial result. The same labels hold for the operator's
VJP, which therefore needs no rule. An operator without a rule is computed on whole tensors.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from tessera_tvm.lang.operators import Axes, Label, Labels, Op, Spec


def _labels(spec: Spec, names: Iterable[Hashable]) -> Labels:
    return tuple(None if x is None else Label(x) for _, x in zip(spec.shape, names, strict=True))


def _shardable(specs: Sequence[Spec], every: Sequence[Labels]) -> tuple[Labels, ...]:
    """Removes the labels of broadcast axes and of symbolic ones, which are never sharded."""
    pairs = (zip(x.shape, labels, strict=True) for x, labels in zip(specs, every, strict=True))
    return tuple(tuple(x if type(n) is int and n != 1 else None for n, x in each) for each in pairs)


def _named(op: Op, *names: Iterable[Hashable], is_linear: bool = False) -> Axes:
    """Builds labels from a list of axis names for each operand, and then one for the result."""
    every = tuple(map(_labels, (*op.operands, *op.results), names))
    return Axes(every[:-1], every[-1:], is_linear=is_linear)


def _from_end(count: int, whole: Collection[int] = ()) -> list[int | None]:
    """Names axes by their negative indices, which is how broadcasting aligns them."""
    return [None if n in whole else n for n in range(-count, 0)]


def _rank(op: Op) -> int:
    return len(op.results[0].shape)


def _except(op: Op, whole: Iterable[int], is_linear: bool = False) -> Axes:
    """Labels an operator that is elementwise along all but the `whole` axes."""
    skipped = {axis % _rank(op) - _rank(op) for axis in whole}
    names = (_from_end(len(x.shape), skipped) for x in (*op.operands, *op.results))
    return _named(op, *names, is_linear=is_linear)


def elementwise(op: Op) -> Axes:
    return _except(op, ())


def linear(op: Op) -> Axes:
    return _except(op, (), is_linear=True)


def rowwise(op: Op) -> Axes:
    """Labels an operator that needs its `dim`, `axis` or `axes` whole, or else its last axis."""
    given = next((op.parameters[x] for x in ("dim", "axis", "axes") if x in op.parameters), -1)
    return _except(op, given if isinstance(given, tuple) else [given])


def padding(op: Op) -> Axes:
    widths = enumerate(op.parameters["widths"])  # in pairs, from the last axis
    return _except(op, (-1 - n // 2 for n, width in widths if width != 0))


def slicing(op: Op) -> Axes:
    spans = enumerate(zip(op.parameters["starts"], op.parameters["sizes"], strict=True))
    return _except(op, (axis for axis, span in spans if span != (0, -1)), is_linear=True)


def stacking(op: Op) -> Axes:
    own = list(range(_rank(op) - 1))
    axis = op.parameters["axis"] % _rank(op)
    return _named(op, *[own] * len(op.operands), [*own[:axis], None, *own[axis:]], is_linear=True)


def transposition(op: Op) -> Axes:
    return _named(op, range(_rank(op)), op.parameters["axes"], is_linear=True)


def reshaping(op: Op) -> Axes:
    """Two axes with equally many elements before them share a label for their common factor."""
    shapes = op.operands[0].shape, op.results[0].shape
    starts = [
        {math.prod(x[:n]): n for n, size in enumerate(x) if type(size) is int and size > 1}
        for x in shapes
    ]
    labels: list[list[Label | None]] = [[None] * len(x) for x in shapes]
    for start in (x for x in starts[0] if x in starts[1]):
        axes = [side[start] for side in starts]
        common = math.gcd(*(x[axis] for x, axis in zip(shapes, axes, strict=True)))
        for side, shape, axis in zip(labels, shapes, axes, strict=True) if common > 1 else ():
            side[axis] = Label(axes[0], shape[axis] // common)
    return Axes((tuple(labels[0]),), (tuple(labels[1]),), is_linear=True)


def subscripting(op: Op) -> Axes:
    """Labels only the axes that are taken whole, and none if the subscript has a tensor in it."""
    key, count = list(op.parameters["key"]), len(op.operands[0].shape)
    if len(op.operands) > 1:
        return _named(op, *([None] * len(x.shape) for x in (*op.operands, *op.results)))
    spare = count - sum(part is not None and part is not ... for part in key)
    at = key.index(...) if ... in key else len(key)
    key[at : at + 1] = [(None, None, None)] * spare
    names = [n if part == (None, None, None) else None for n, part in enumerate(key)]
    pairs = list(zip(names, key, strict=True))
    taken = (name for name, part in pairs if part is not None)
    kept = (name for name, part in pairs if part is None or type(part) is tuple)
    return _named(op, taken, kept, is_linear=True)


def gathering(op: Op) -> Axes:
    axis, (table, indices) = op.parameters["axis"], (len(x.shape) for x in op.operands)
    before, after, own = range(axis), range(axis + 1, table), _from_end(indices)
    return _named(op, [*before, None, *after], own, [*before, *own, *after])


def reduction(reduce_op: str | None) -> Callable[[Op], Axes]:
    """Returns a rule. Without a `reduce_op` for the partial results, reduced axes stay whole."""

    def rule(op: Op) -> Axes:
        every = range(len(op.operands[0].shape))
        given = op.parameters.get("axes", op.parameters.get("dim"))
        axes = every if given is None else given if isinstance(given, tuple) else [given]
        kept = [None if n in axes else n for n in every]
        result = kept if _rank(op) == len(every) else [n for n in kept if n is not None]
        labels = _named(op, every if reduce_op else kept, result, is_linear=reduce_op == "sum")
        return labels._replace(reduce_op=reduce_op or "sum")

    return rule


def per_example(op: Op) -> Axes:
    """Labels an operator that maps a row of one operand and an element of another to an element."""
    each = range(_rank(op))
    return _named(op, [*each, None], each, each)


def matmul(op: Op) -> Axes:
    a, b = (len(x.shape) for x in op.operands)
    left, right = ["M"] * (a > 1), ["N"] * (b > 1)
    batches = [_from_end(max(count - 2, 0)) for count in (a, b, max(a, b))]
    names = [*left, "K"], ["K", *right], [*left, *right]
    return _named(op, *([*batch, *own] for batch, own in zip(batches, names, strict=True)))


def einsum(op: Op) -> Axes:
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
    """A causal mask depends on each query's position, so the queries are then not sharded."""
    batch, queries = _from_end(_rank(op) - 2), None if op.parameters["causal"] else "queries"
    masks = ([*_from_end(len(x.shape) - 2), queries, None] for x in op.operands[3:])
    keys = [*batch, None, None]
    return _named(op, [*batch, queries, None], keys, keys, *masks, [*batch, queries, None])


def axes_of(op: Op) -> Axes:
    """Returns the labels along which an operator or a VJP can be sharded."""
    if op.vjp_of:
        forward, wrt, seeded = op.vjp_of
        axes = axes_of(forward)
        kept = {x.name for labels in axes.results for x in labels if x}
        operands = tuple(
            tuple(x if x and (axes.reduce_op == "sum" or x.name in kept) else None for x in labels)
            for labels in axes.operands
        )
        seeds = tuple(axes.results[n] for n in seeded)
        return Axes(operands + seeds, tuple(operands[n] for n in wrt))
    if op.definition.axes and not any(0 in x.shape for x in (*op.operands, *op.results)):
        axes = op.definition.axes(op)
        operands = _shardable(op.operands, axes.operands)
        return axes._replace(operands=operands, results=_shardable(op.results, axes.results))
    whole = [tuple((None,) * len(x.shape) for x in side) for side in (op.operands, op.results)]
    return Axes(whole[0], whole[1])
