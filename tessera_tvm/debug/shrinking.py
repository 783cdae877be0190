"""Searches the operators of a model for the few that a failure needs."""

from __future__ import annotations

import time
from collections.abc import Sequence

from tessera_tvm.debug import crash_context
from tessera_tvm.debug.operators import OperatorGraph
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.settings import Settings
from tessera_tvm.debug.sources import Source
from tessera_tvm.debug.subject import Subject
from tessera_tvm.debug.trial import run_trial
from tessera_tvm.verify.samples import Sampling


class Search:
    """Compiles pieces of a graph, each against its own reference, until `budget` seconds pass."""

    def __init__(self, graph: OperatorGraph, settings: Settings, failure: Report, budget: float):
        self._graph, self._failure = graph, failure
        self.settings = settings.without("keep_float32")  # a piece has no layers to name
        self._deadline = time.monotonic() + budget
        self.reports: dict[tuple[int, ...], Report] = {}

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._deadline

    def subject(self, chosen: Sequence[int]) -> Subject:
        def opener() -> tuple[Source, tuple[()]]:
            piece = self._graph.extract(chosen)
            return Source(self._failure.model, piece.source, piece.inputs, piece.dynamic_shapes), ()

        piece = Subject(self._failure.model, opener, Sampling(vary=False))
        piece.is_piece = True
        return piece

    def fails(self, chosen: Sequence[int]) -> bool:
        """Whether these operators alone fail as the whole model does."""
        key = tuple(chosen)
        if key not in self.reports and not self.expired:
            self.reports[key] = run_trial(self.subject(key), self.settings).report
        return key in self.reports and self.reports[key].same_failure(self._failure)

    def first_failing(self) -> int | None:
        """The operator that ends the shortest failing prefix. Short, cheap ones come first."""
        crash_context.record(self._failure.phase)
        total, place = self._graph.reachable, self._failure.location
        for n, operator in enumerate(self._graph.operators[:total]):
            if place and operator.location == place and self.fails([n]):
                return n
        good, bad = 0, min(4, total)
        while not self.fails(range(bad)):
            if bad == total:
                return None
            good, bad = bad, min(4 * bad, total)
        while bad - good > 1:
            middle = (good + bad) // 2
            good, bad = (good, middle) if self.fails(range(middle)) else (middle, bad)
        return None if self.expired else bad - 1

    def fewest(self, last: int) -> list[int]:
        """Operators that fail, of which none can go. `last` stays, so the fault cannot change."""
        count = 1
        while count <= last and not self.fails(range(last + 1 - count, last + 1)):
            count *= 2
        kept = list(range(max(last + 1 - count, 0), last))
        size = (len(kept) + 1) // 2
        while kept and not self.expired:
            start, before = 0, len(kept)
            while start < len(kept):
                rest = kept[:start] + kept[start + size :]
                kept, start = (rest, start) if self.fails([*rest, last]) else (kept, start + size)
            if size == 1 and len(kept) == before:
                break
            size = (size + 1) // 2
        return [*kept, last]
