"""Chooses how one operator is sharded, given the shardings of its operands."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from tessera_tvm.distributed import resharding
from tessera_tvm.distributed.grid import Grid
from tessera_tvm.distributed.sharding import Sharding, Split, nbytes
from tessera_tvm.lang.operators import Axes, Labels, Op


class Strategy(NamedTuple):
    """A way to shard an operator, from which its operands' and results' shardings follow."""

    splits: dict[Hashable, tuple[Split, ...]]  # by label name, with lengths in the label's steps
    stages: dict[int, int]
    partial: tuple[int, ...] = ()  # the mesh axes along which it is applied to partial sums

    @property
    def used(self) -> set[int]:
        split = (x.axis for splits in self.splits.values() for x in splits)
        return {*split, *self.stages, *self.partial}

    def operand(self, mesh: Grid, labels: Labels) -> Sharding:
        splits = tuple(
            tuple(Split(axis, n * x.scale) for axis, n in self.splits.get(x.name, ())) if x else ()
            for x in labels
        )
        return Sharding(mesh, splits, tuple(sorted(self.stages.items())), self.partial)

    def result(self, mesh: Grid, labels: Labels, reduce_op: str) -> Sharding:
        """A result is partial along each mesh axis that splits a label which it lacks."""
        own = self.operand(mesh, labels)
        partial = tuple(sorted({*self.partial, *self.used - own.used}))
        return own._replace(partial=partial, reduce_op=reduce_op if partial else "sum")

    def restricted_to(self, axes: Axes) -> Strategy:
        known = {x.name for labels in (*axes.operands, *axes.results) for x in labels if x}
        return Strategy({x: each for x, each in self.splits.items() if x in known}, self.stages)


def follow(tensors: Iterable[tuple[Sharding, Labels]], partial: tuple[int, ...] = ()) -> Strategy:
    """Returns the strategy that keeps each tensor's sharding, as far as earlier tensors allow."""
    strategy = Strategy({}, {}, partial)
    for sharding, labels in tensors:
        strategy.stages.update(x for x in sharding.stages if x[0] not in strategy.used)
        for splits, label in zip(sharding.splits, labels, strict=True):
            if label and label.name not in strategy.splits:
                for axis, length in splits:
                    if axis in strategy.used or length % label.scale:
                        break
                    earlier = strategy.splits.get(label.name, ())
                    strategy.splits[label.name] = *earlier, Split(axis, length // label.scale)
    return strategy


def _label_sizes(op: Op, axes: Axes) -> dict[Hashable, int]:
    tensors = zip((*op.operands, *op.results), (*axes.operands, *axes.results), strict=True)
    pairs = (pair for spec, labels in tensors for pair in zip(spec.shape, labels, strict=True))
    return {label.name: size // label.scale for size, label in pairs if label}


def _move_lost_splits(strategy: Strategy, op: Op, axes: Axes, have: Sequence[Sharding]) -> None:
    """Where an operand is split along an axis that must be whole, splits another axis instead."""
    sizes, kept = _label_sizes(op, axes), {x.name for x in axes.results[0] if x}
    for sharding, labels in zip(have, axes.operands, strict=True):
        split = (x.axis for splits in sharding.splits for x in splits)
        for axis in (x for x in split if x not in strategy.used):
            count = sharding.mesh._sizes[axis]
            spare = (x.name for x in labels if x and x.name in kept - set(strategy.splits))
            if (name := next((x for x in spare if sizes[x] >= count), None)) is not None:
                strategy.splits[name] = (Split(axis, -(-sizes[name] // count)),)


def _drop_empty_splits(strategy: Strategy, op: Op, axes: Axes, mesh: Grid) -> None:
    """Keeps a reduced axis whole if some rank would get none of it, and so have no maximum."""
    kept, last = {x.name for x in axes.results[0] if x}, tuple(n - 1 for n in mesh._sizes)
    for name, size in _label_sizes(op, axes).items():
        (span,) = Sharding(mesh, (strategy.splits.get(name, ()),)).spans((size,), last)
        if name not in kept and span.start == span.stop:
            del strategy.splits[name]


def cheapest(
    op: Op,
    axes: Axes,
    have: Sequence[Sharding],
    partial: tuple[int, ...],
    operand_cost: Callable[[int, Sharding], int],
) -> Strategy:
    """Returns, of the strategies that follow some operand, the one that sends the fewest bytes.

    Work is never replicated to save traffic, since the user sharded it on purpose.
    """
    mesh, order = have[0].mesh, sorted(range(len(have)), key=lambda n: -nbytes(op.operands[n]))

    def candidates() -> Iterator[Strategy]:
        for first in {(have[n], axes.operands[n]): n for n in order}.values():
            strategy = follow(((have[n], axes.operands[n]) for n in (first, *order)), partial)
            _move_lost_splits(strategy, op, axes, have)
            if axes.reduce_op != "sum":
                _drop_empty_splits(strategy, op, axes, mesh)
            yield strategy

    def traffic(strategy: Strategy) -> int:
        needs = (strategy.operand(mesh, labels) for labels in axes.operands)
        made = (strategy.result(mesh, labels, axes.reduce_op) for labels in axes.results)
        reductions = map(lambda spec, x: resharding.cost(spec, x, x.reduced), op.results, made)
        return sum(map(operand_cost, range(len(have)), needs)) + sum(reductions)

    return min(candidates(), key=traffic)
