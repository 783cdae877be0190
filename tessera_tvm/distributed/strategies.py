"""Chooses how one operator is divided, given how its operands are."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tessera_tvm.distributed import resharding
from tessera_tvm.distributed.mesh import Mesh
from tessera_tvm.distributed.sharding import Cut, Sharding, size_of
from tessera_tvm.lang.axis_rules import Axes, Labels
from tessera_tvm.lang.operators import Op


class Choice(NamedTuple):
    cuts: dict[Hashable, tuple[Cut, ...]]  # by label, in the label's own steps
    owners: dict[int, int]
    terms: tuple[int, ...] = ()  # mesh axes along which it is applied to each term of a sum

    @property
    def used(self) -> set[int]:
        return {*(x.axis for cuts in self.cuts.values() for x in cuts), *self.owners, *self.terms}

    def operand(self, mesh: Mesh, labels: Labels) -> Sharding:
        cuts = tuple(
            tuple(Cut(axis, n * x.scale) for axis, n in self.cuts.get(x.label, ())) if x else ()
            for x in labels
        )
        return Sharding(mesh, cuts, tuple(sorted(self.owners.items())), self.terms)

    def result(self, mesh: Mesh, labels: Labels, combine: str) -> Sharding:
        own = self.operand(mesh, labels)
        terms = tuple(sorted({*self.terms, *self.used - own.used}))
        return own._replace(terms=terms, combine=combine if terms else "sum")

    def within(self, axes: Axes) -> Choice:
        """Less any label that these axes lack."""
        known = {x.label for labels in (*axes.operands, *axes.results) for x in labels if x}
        return Choice({x: cuts for x, cuts in self.cuts.items() if x in known}, self.owners)


def following(tensors: Iterable[tuple[Sharding, Labels]], terms: tuple[int, ...] = ()) -> Choice:
    """Leave each tensor as it lies, as far as the earlier ones allow."""
    choice = Choice({}, {}, terms)
    for sharding, labels in tensors:
        choice.owners.update(x for x in sharding.owners if x[0] not in choice.used)
        for cuts, along in zip(sharding.cuts, labels, strict=True):
            if along and along.label not in choice.cuts:
                for axis, length in cuts:
                    if axis in choice.used or length % along.scale:
                        break
                    earlier = choice.cuts.get(along.label, ())
                    choice.cuts[along.label] = *earlier, Cut(axis, length // along.scale)
    return choice


def _sizes(op: Op, axes: Axes) -> dict[Hashable, int]:
    tensors = zip((*op.operands, *op.results), (*axes.operands, *axes.results), strict=True)
    pairs = (pair for spec, labels in tensors for pair in zip(spec.shape, labels, strict=True))
    return {along.label: size // along.scale for size, along in pairs if along}


def _kept_divided(choice: Choice, op: Op, axes: Axes, have: Sequence[Sharding]) -> Choice:
    """An operand that is cut along an axis that must be whole is cut along another instead."""
    sizes, kept = _sizes(op, axes), {x.label for x in axes.results[0] if x}
    for sharding, labels in zip(have, axes.operands, strict=True):
        for axis in (x.axis for cuts in sharding.cuts for x in cuts if x.axis not in choice.used):
            count = sharding.mesh._sizes[axis]
            spare = (x.label for x in labels if x and x.label in kept - set(choice.cuts))
            if (label := next((x for x in spare if sizes[x] >= count), None)) is not None:
                choice.cuts[label] = (Cut(axis, -(-sizes[label] // count)),)
    return choice


def _with_terms_everywhere(choice: Choice, op: Op, axes: Axes, mesh: Mesh) -> Choice:
    """A rank with nothing to take a maximum of would have no term to give."""
    kept, last = {x.label for x in axes.results[0] if x}, tuple(n - 1 for n in mesh._sizes)
    for label, size in _sizes(op, axes).items():
        (span,) = Sharding(mesh, (choice.cuts.get(label, ()),)).spans((size,), last)
        if label not in kept and span.start == span.stop:
            del choice.cuts[label]
    return choice


def _candidates(
    op: Op, axes: Axes, have: Sequence[Sharding], terms: tuple[int, ...]
) -> Iterator[Choice]:
    order = sorted(range(len(have)), key=lambda n: -size_of(op.operands[n]))
    for first in {(have[n], axes.operands[n]): n for n in order}.values():
        choice = following(((have[n], axes.operands[n]) for n in (first, *order)), terms)
        choice = _kept_divided(choice, op, axes, have)
        yield (
            choice
            if axes.combine == "sum"
            else _with_terms_everywhere(choice, op, axes, have[0].mesh)
        )


def cheapest(
    op: Op,
    axes: Axes,
    have: Sequence[Sharding],
    terms: tuple[int, ...],
    cost_of: Callable[[int, Sharding], int],
) -> Choice:
    """Of the ways that follow some operand, that which sends least. Work is never repeated to
    save traffic, since the user divided it on purpose."""
    mesh = have[0].mesh

    def traffic(choice: Choice) -> int:
        needs = (choice.operand(mesh, labels) for labels in axes.operands)
        made = (choice.result(mesh, labels, axes.combine) for labels in axes.results)
        sums = (
            resharding.cost(spec, x, x.summed) for spec, x in zip(op.results, made, strict=True)
        )
        return sum(map(cost_of, range(len(have)), needs)) + sum(sums)

    return min(_candidates(op, axes, have, terms), key=traffic)
