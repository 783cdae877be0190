"""Decides which weights are folded into compiled code, and guards against their mutation.

A folded weight is packed at compile time. It is hashed at every call, unless the user has frozen
the weights. Any other weight is passed as an input.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from tessera_tvm.base.logging import LOG
from tessera_tvm.frontends.torch.internals import version_of
from tessera_tvm.integrations.dynamo import weight_hashes
from tessera_tvm.integrations.dynamo.captured_graph import Args
from tessera_tvm.integrations.dynamo.weight_hashes import Digests

_FULL_FOLDS = 2  # this many sets of weights are folded whole
_PARTIAL_FOLDS = 3  # this many more builds fold the weights that never changed; the next, none
_CHECK_INTERVAL = 32  # the calls between two checks of whether unfolded weights still change

_LOCK = threading.RLock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


Code = TypeVar("Code")


@dataclass(eq=False)
class Build(Generic[Code]):
    """The digests of the weights that are folded, and the code that was compiled with them."""

    folded: Digests
    variants: list[Code] = field(default_factory=list)


@dataclass
class _Instance(Generic[Code]):
    """One set of weights in memory, and the build that last matched it."""

    build: Build[Code]
    versions: list[int]  # the folded weights' version counters at that time
    watchers: list[weakref.ref[torch.UntypedStorage]]  # drop the instance when a weight is freed
    calls: int = 0
    interval: int = _CHECK_INTERVAL
    seen: Digests | None = None  # the digests at the last check


def _versions(build: Build[Code], args: Args) -> list[int]:
    """Reads the version counters. A tensor that was made in inference mode has none."""
    return [0 if args[n].is_inference() else version_of(args[n]) for n in build.folded]


class WeightFolder(Generic[Code]):
    """Keeps the builds of one graph, and picks one for each call. `threads` may hash at once.

    Weights that keep changing become inputs, unless they are frozen or `must_fold` is set.
    """

    def __init__(
        self, weights: Iterable[int], is_frozen: bool, must_fold: bool, threads: int
    ) -> None:
        self._weights, self._is_frozen, self._threads = list(weights), is_frozen, threads
        self._must_fold = must_fold or is_frozen
        self._instances: dict[tuple[int, ...], _Instance[Code]] = {}  # by the weights' addresses
        self._changing: set[int] = set()
        self._latest: Digests = {}
        self._general: Build[Code] | None = None  # takes the changing weights as inputs
        self._builds = 0

    def exclude(self, indices: Iterable[int]) -> None:
        """Never folds these weights, since the graph writes to them."""
        if excluded := set(indices).intersection(self._weights):
            with _LOCK:
                self._weights = [n for n in self._weights if n not in excluded]
                self._instances.clear()
                self._general, self._builds = None, 0

    def build_for(self, args: Args) -> Build[Code]:
        """Returns a build whose folded weights equal those of this call."""
        known = self._instances.get(self._addresses(args))
        if known and self._is_unchanged(known, args):
            known.calls += len(known.build.folded) < len(self._weights)
            if known.calls < known.interval:
                return known.build
        with _LOCK:
            return self._choose(args, known)

    def confirm(self, build: Build[Code], args: Args) -> bool:
        """Whether the weights, frozen or not, still match the build. If not, it forgets them."""
        if not (fits := self._fits(build, args)):
            self._instances.pop(self._addresses(args), None)
        return fits

    def _fits(self, build: Build[Code], args: Args) -> bool:
        return self._digests(build.folded, args) == build.folded

    def _is_unchanged(self, known: _Instance[Code], args: Args) -> bool:
        if self._is_frozen:
            return known.versions == _versions(known.build, args)
        return self._fits(known.build, args)

    def _digests(self, indices: Iterable[int], args: Args) -> Digests:
        return weight_hashes.of({n: args[n] for n in indices}, self._threads)

    def _addresses(self, args: Args) -> tuple[int, ...]:
        return tuple(map(weight_hashes.address, map(args.__getitem__, self._weights)))

    def _choose(self, args: Args, known: _Instance[Code] | None) -> Build[Code]:
        now = self._digests(self._weights, args)

        def fitting(builds: Iterable[Build[Code]]) -> Build[Code] | None:
            found = (build for build in builds if build.folded.items() <= now.items())
            return max(found, key=lambda build: len(build.folded), default=None)

        others = [x.build for x in list(self._instances.values())]
        build, calls, interval, seen = None, 0, _CHECK_INTERVAL, None
        if known:
            build = fitting([known.build])
            calls, interval, seen = known.calls, known.interval, known.seen
        if build and calls >= interval:  # Weights that stopped changing are folded again.
            if seen == now != build.folded:
                build = next((x for x in others if x.folded == now), None) or Build(now)
            # Back off, since each fold costs a compile.
            calls, interval, seen = 0, interval * (2 if seen else 1), now
        build = build or fitting([*others, *filter(None, [self._general])]) or self._new_build(now)

        key, instances = self._addresses(args), self._instances
        storages = [args[n].untyped_storage() for n in self._weights]
        watchers = [weakref.ref(x, lambda _: instances.pop(key, None)) for x in storages]
        calls += len(build.folded) < len(self._weights)
        instances[key] = _Instance(build, _versions(build, args), watchers, calls, interval, seen)
        return build

    def _new_build(self, now: Digests) -> Build[Code]:
        self._builds += not self._must_fold
        if self._builds > _FULL_FOLDS + _PARTIAL_FOLDS:
            self._changing = set(self._weights)
        elif self._builds > _FULL_FOLDS:
            self._changing |= {n for n, digest in self._latest.items() if now.get(n) != digest}
        build = Build[Code]({n: now[n] for n in self._weights if n not in self._changing})
        self._latest = build.folded
        self._general = build if self._changing else None
        LOG.info("folding %d of %d weights", len(build.folded), len(self._weights))
        return build
