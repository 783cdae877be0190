"""Decides which weights are folded into compiled code, and notices when they change.

A folded weight is packed at compile time, which is fast but goes stale. Any other is an input.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from tessera_tvm.dynamo import seals
from tessera_tvm.dynamo.seals import Mark
from tessera_tvm.logging import LOG

_EAGER_FOLDS = 2  # sets of weights that are folded at first sight
_PARTIAL_FOLDS = 3  # further builds that fold what has not changed yet; then one folds nothing
_PATIENCE = 32  # calls between two looks at weights that are inputs


@dataclass(eq=False)
class Build:
    """The weights that are folded, by their positions, and the code that was compiled with them."""

    marks: dict[int, Mark]
    variants: list[Any] = field(default_factory=list)


@dataclass
class _Instance:
    """One set of weights in memory, which had its build's contents as of `epoch`."""

    build: Build
    epoch: int
    sealed: list[int]
    polled: list[int]
    watchers: list[Any]  # forget the instance when any of its memory is freed
    calls: int = 0
    patience: int = _PATIENCE
    seen: dict[int, Mark] | None = None  # at the last look


class Folder:
    def __init__(self, weights: Iterable[int]) -> None:
        self._weights = list(weights)
        self._instances: dict[tuple[int, ...], _Instance] = {}  # by the weights' addresses
        self._restless: set[int] = set()
        self._latest: dict[int, Mark] = {}
        self._general: Build | None = None  # takes the restless weights as inputs
        self._builds = 0

    def bar(self, indices: Iterable[int]) -> None:
        """Never fold these, since the graph writes to them."""
        if barred := set(indices).intersection(self._weights):
            with seals.LOCK:
                self._weights = [n for n in self._weights if n not in barred]
                self._instances.clear()
                self._general, self._builds = None, 0

    def build_for(self, args: Sequence[Any]) -> Build:
        """A build whose folded weights equal those of this call."""
        known = self._instances.get(self._addresses(args))
        if (
            known
            and all(map(seals.is_sealed, map(args.__getitem__, known.sealed)))
            and known.epoch == seals.epoch
            and all(seals.read_mark(args[n]) == known.build.marks[n] for n in known.polled)
        ):
            known.calls += len(known.build.marks) < len(self._weights)
            if known.calls < known.patience:
                return known.build
        with seals.LOCK:
            return self._choose(args, known)

    def _addresses(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(seals.address, map(args.__getitem__, self._weights)))

    def _choose(self, args: Sequence[Any], known: _Instance | None) -> Build:
        survey = seals.Survey()
        mark = cache(lambda n: survey.mark(args[n]))

        def marks(left_out: Iterable[int] = ()) -> dict[int, Mark]:
            return {n: m for n in sorted({*self._weights} - {*left_out}) if (m := mark(n))}

        def fitting(builds: Iterable[Build]) -> Build | None:
            widest = sorted(set(builds), key=lambda build: -len(build.marks))
            return next((b for b in widest if all(mark(n) == m for n, m in b.marks.items())), None)

        others = [x.build for x in list(self._instances.values())]
        calls, patience, seen = (
            (known.calls, known.patience, known.seen) if known else (0, _PATIENCE, None)
        )
        build = fitting([known.build] if known else [])
        if build and calls >= patience:  # Weights that have come to rest are folded after all.
            now = marks()
            resting = {n: m for n, m in now.items() if seen and seen.get(n) == m}
            if len(resting) == len(now) > len(build.marks):
                build = next((x for x in others if x.marks == now), None) or Build(now)
            # Each look costs a read of the weights, and each fold a compile.
            calls, patience, seen = 0, patience * (2 if seen else 1), now
        build = build or fitting([*others, *filter(None, [self._general])])
        if build is None:
            self._builds += 1
            if self._builds > _EAGER_FOLDS + _PARTIAL_FOLDS:
                self._restless = set(self._weights)
            elif self._builds > _EAGER_FOLDS:
                self._restless |= {n for n, m in self._latest.items() if mark(n) != m}
            build = Build(marks(self._restless))
            self._latest = build.marks
            self._general = build if self._restless else None
            LOG.info("folding %d of %d weights", len(build.marks), len(self._weights))

        key, instances = self._addresses(args), self._instances  # sealing may have moved them
        polled = [n for n in build.marks if id(args[n]) in survey.unsealed]
        sealed = [n for n in build.marks if id(args[n]) not in survey.unsealed]
        storages = [args[n].untyped_storage() for n in self._weights]
        watchers = [weakref.ref(x, lambda _: instances.pop(key, None)) for x in storages]
        calls += len(build.marks) < len(self._weights)
        instances[key] = _Instance(
            build, seals.epoch, sealed, polled, watchers, calls, patience, seen
        )
        return build
