"""Chooses the symbolic sizes at which a model is verified.

Each variation is a list of candidates, and the first that the reference accepts is used. A model
may need a multiple of its stride, or two equal sizes, without declaring it.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping

from tessera_tvm.runtime.signature import Signature, SymbolicDim, TensorSpec

Sizes = Mapping[str, int]

_ODD = (3, 5, 7, 9, 11, 13)
_LARGE = (259, 67, 19)  # just past the widths of common tiles
_COMMON = (32, 224, 256, 8)  # for a model that refuses the default
_MOST_GROWN = 4  # how many symbols get a large sample of their own
_ELEMENTS, _GROWTH = 1 << 19, 2.5  # limits on the largest tensor; either one suffices


def shape_at(spec: TensorSpec, sizes: Sizes) -> tuple[int, ...]:
    """Evaluates a symbolic shape. An axis whose size depends on data gives 0."""
    return tuple(
        max(d.scale * sizes[d.symbol] + d.offset, 0) if isinstance(d, SymbolicDim) else int(d or 0)
        for d in spec.shape
    )


def batch_symbols(signature: Signature) -> set[str]:
    """Returns the symbols that are the first axis of some input."""
    leading = (spec.shape[0] for spec in signature.inputs if spec.shape)
    return {dim.symbol for dim in leading if isinstance(dim, SymbolicDim)}


class SizeChoices:
    """Proposes sizes other than `base`, within the symbols' ranges."""

    def __init__(self, signature: Signature, base: Sizes) -> None:
        self._signature, self._base = signature, dict(base)
        self._batches = batch_symbols(signature)

    def substitutes(self) -> list[Sizes]:
        """Returns sizes to try if `base` is only a guess, and the reference refuses it."""
        others = [name for name in self._base if name not in self._batches] or list(self._base)
        choices = [dict.fromkeys(others, size) for size in _COMMON]
        choices += [dict.fromkeys(self._base, size) for size in (2, _COMMON[0])]
        for total, *parts in itertools.permutations(others, 3):  # as in a KV cache's mask
            choices.append({total: sum(self._base[name] for name in parts)})
        return self._usable(choices)[:12]

    def variations(self) -> Iterator[list[Sizes]]:
        """Yields small odd sizes, the smallest sizes, and a large size for each symbol in turn."""
        base, batches = self._base, self._batches
        odd = dict(zip(base, itertools.cycle(_ODD)))
        batch = {name: size for name, size in odd.items() if name in batches}
        next_odd = {name: size + 2 for name, size in odd.items()}
        halves = {name: size // 2 for name, size in base.items()}
        odd_halves = {name: size | 1 for name, size in halves.items()}
        yield self._usable([odd, next_odd, odd_halves | batch, halves | batch, batch])
        ones = [dict.fromkeys(base, 1), dict.fromkeys(batches, 1), *({name: 1} for name in base)]
        yield self._usable([*ones, dict.fromkeys(base, 2)])
        budget = max(_ELEMENTS, _GROWTH * self._elements(base))
        for name, size in list(base.items())[:_MOST_GROWN]:
            grown = [*(n for n in _LARGE if n > 2 * size), 2 * size + 1, 2 * size, size + 1]
            others = {other: min(n, 2) for other, n in base.items()}
            choices = self._usable(rest | {name: n} for n in grown for rest in (others, {}))
            yield [x for x in choices if x[name] > size and self._elements(x) <= budget]

    def _usable(self, changes: Iterable[Sizes]) -> list[Sizes]:
        choices: list[Sizes] = []
        for change in changes:
            sizes = self._in_range({**self._base, **change})
            for choice in (sizes, self._in_range(self._related(sizes))):
                if choice != self._base and choice not in choices:
                    choices.append(choice)
        return choices

    def _in_range(self, sizes: Sizes) -> Sizes:
        ranges = {x.name: (max(x.low, 1), x.high) for x in self._signature.symbols}
        raised = {name: max(sizes[name], low) for name, (low, _) in ranges.items()}
        return {name: min(raised[name], high or raised[name]) for name, (_, high) in ranges.items()}

    def _related(self, sizes: Sizes) -> Sizes:
        """Adjusts sizes to satisfy the equalities and sums that hold among the base's."""
        base, related = self._base, dict(sizes)
        for a, b in itertools.combinations(base, 2):
            if base[a] == base[b] and (a in self._batches) == (b in self._batches):
                related[b] = related[a]
        for total, a, b in itertools.permutations(base.keys() - self._batches, 3):
            if base[total] == base[a] + base[b]:
                related[total] = related[a] + related[b]
        return related

    def _elements(self, sizes: Sizes) -> int:
        """Estimates the largest input or output. An unknown axis is taken to equal a symbol."""

        def count(spec: TensorSpec) -> int:
            unknown = sorted(sizes.values(), reverse=True)[: spec.shape.count(None)]
            return math.prod([*unknown, *filter(None, shape_at(spec, sizes))])

        return max(map(count, (*self._signature.inputs, *self._signature.outputs)), default=0)
