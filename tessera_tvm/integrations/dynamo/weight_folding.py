"""Decides which weights are folded into compiled code, and notices when they change.

A folded weight is packed at compile time, and is hashed at every call unless the user has frozen
the weights. Any other weight is an input.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from tessera_tvm.base.logging import LOG
from tessera_tvm.integrations.dynamo import weight_hashes
from tessera_tvm.integrations.dynamo.weight_hashes import Digests

_EAGER_FOLDS = 2  # sets of weights that are folded at first sight
_PARTIAL_FOLDS = 3  # further builds that fold what has not changed yet; then one folds nothing
_PATIENCE = 32  # calls between two looks at weights that are inputs

_LOCK = threading.RLock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


@dataclass(eq=False)
class Build:
    """The digests of the weights that are folded, and the code that was compiled with them."""

    folded: Digests
    variants: list[Any] = field(default_factory=list)


@dataclass
class _Instance:
    """One set of weights in memory, and the build that it last fitted."""

    build: Build
    versions: list[int]  # of the folded weights, as they were then
    watchers: list[weakref.ref[torch.UntypedStorage]]  # forget it when any of its memory is freed
    calls: int = 0
    patience: int = _PATIENCE
    seen: Digests | None = None  # at the last look


def _versions(build: Build, args: Sequence[Any]) -> list[int]:
    """A tensor that was made in inference mode has no version counter."""
    return [0 if args[n].is_inference() else args[n]._version for n in build.folded]


class Folder:
    """The builds of one graph. `threads` is how many may hash its weights.

    Weights that keep changing become inputs, unless they are frozen or `must_fold` is set.
    """

    def __init__(
        self, weights: Iterable[int], is_frozen: bool, must_fold: bool, threads: int
    ) -> None:
        self._weights, self._is_frozen, self._threads = list(weights), is_frozen, threads
        self._must_fold = must_fold or is_frozen
        self._instances: dict[tuple[int, ...], _Instance] = {}  # by the weights' addresses
        self._restless: set[int] = set()
        self._latest: Digests = {}
        self._general: Build | None = None  # takes the restless weights as inputs
        self._builds = 0

    def bar(self, indices: Iterable[int]) -> None:
        """Never fold these, since the graph writes to them."""
        if barred := set(indices).intersection(self._weights):
            with _LOCK:
                self._weights = [n for n in self._weights if n not in barred]
                self._instances.clear()
                self._general, self._builds = None, 0

    def build_for(self, args: Sequence[Any]) -> Build:
        """A build whose folded weights equal those of this call."""
        known = self._instances.get(self._addresses(args))
        if known and self._is_unchanged(known, args):
            known.calls += len(known.build.folded) < len(self._weights)
            if known.calls < known.patience:
                return known.build
        with _LOCK:
            return self._choose(args, known)

    def confirm(self, build: Build, args: Sequence[Any]) -> bool:
        """Whether the weights, frozen or not, still fit the build. If not, forget them."""
        if not (fits := self._fits(build, args)):
            self._instances.pop(self._addresses(args), None)
        return fits

    def _fits(self, build: Build, args: Sequence[Any]) -> bool:
        return self._digests(build.folded, args) == build.folded

    def _is_unchanged(self, known: _Instance, args: Sequence[Any]) -> bool:
        if self._is_frozen:
            return known.versions == _versions(known.build, args)
        return self._fits(known.build, args)

    def _digests(self, indices: Iterable[int], args: Sequence[Any]) -> Digests:
        return weight_hashes.of({n: args[n] for n in indices}, self._threads)

    def _addresses(self, args: Sequence[Any]) -> tuple[int, ...]:
        return tuple(map(weight_hashes.address, map(args.__getitem__, self._weights)))

    def _choose(self, args: Sequence[Any], known: _Instance | None) -> Build:
        now = self._digests(self._weights, args)

        def fitting(builds: Iterable[Build]) -> Build | None:
            found = (build for build in builds if build.folded.items() <= now.items())
            return max(found, key=lambda build: len(build.folded), default=None)

        others = [x.build for x in list(self._instances.values())]
        calls, patience, seen = (
            (known.calls, known.patience, known.seen) if known else (0, _PATIENCE, None)
        )
        build = fitting([known.build] if known else [])
        if build and calls >= patience:  # Weights that have come to rest are folded after all.
            if seen == now != build.folded:
                build = next((x for x in others if x.folded == now), None) or Build(now)
            # Each fold costs a compile.
            calls, patience, seen = 0, patience * (2 if seen else 1), now
        build = build or fitting([*others, *filter(None, [self._general])]) or self._new_build(now)

        key, instances = self._addresses(args), self._instances
        storages = [args[n].untyped_storage() for n in self._weights]
        watchers = [weakref.ref(x, lambda _: instances.pop(key, None)) for x in storages]
        calls += len(build.folded) < len(self._weights)
        instances[key] = _Instance(build, _versions(build, args), watchers, calls, patience, seen)
        return build

    def _new_build(self, now: Digests) -> Build:
        self._builds += not self._must_fold
        if self._builds > _EAGER_FOLDS + _PARTIAL_FOLDS:
            self._restless = set(self._weights)
        elif self._builds > _EAGER_FOLDS:
            self._restless |= {n for n, digest in self._latest.items() if now.get(n) != digest}
        build = Build({n: now[n] for n in self._weights if n not in self._restless})
        self._latest = build.folded
        self._general = build if self._restless else None
        LOG.info("folding %d of %d weights", len(build.folded), len(self._weights))
        return build
