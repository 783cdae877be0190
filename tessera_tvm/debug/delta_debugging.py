"""Searches the operators of a model for the few that a failure needs, by delta debugging."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from tessera_tvm.debug import crash_context
from tessera_tvm.debug.cases import DebugCase
from tessera_tvm.debug.operators import OperatorGraph
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.trial import run_trial
from tessera_tvm.verify.model_under_test import ModelUnderTest
from tessera_tvm.verify.samples import Sampling


class OperatorSearch:
    """Verifies fragments of a graph, each against its own reference, for `budget` seconds."""

    def __init__(self, graph: OperatorGraph, case: DebugCase, failure: Report, budget: float):
        self._graph, self._failure = graph, failure
        self._case = case.without("keep_float32")  # a fragment has no layers to name
        self._deadline = time.monotonic() + budget
        self.reports: dict[tuple[int, ...], Report] = {}  # by the operators' positions

    @property
    def expired(self) -> bool:
        return time.monotonic() > self._deadline

    def fragment(self, chosen: Sequence[int]) -> DebugCase:
        model = ModelUnderTest(lambda: self._graph.extract(chosen), Sampling(vary=False))
        return replace(self._case, model=model, is_fragment=True)

    def fails(self, chosen: Sequence[int]) -> bool:
        """Tells whether these operators alone fail as the whole model does."""
        key = tuple(chosen)
        if key not in self.reports and not self.expired:
            self.reports[key] = run_trial(self.fragment(key)).report
        return key in self.reports and self.reports[key].same_failure(self._failure)

    def first_failing(self) -> int | None:
        """Finds the operator that ends the shortest failing prefix, trying short ones first."""
        crash_context.record(self._failure.phase or "verify")
        total, place = self._graph.reachable, self._failure.location
        for n, operator in enumerate(self._graph.operators[:total]):
            if place and operator.location == place and self.fails([n]):
                return n
        good, bad = 0, min(4, total)
        while not self.fails(range(bad)):
            if bad == total:
                return None
            good, bad = bad, min(4 * bad, total)
        count = bisect_left(range(bad), True, good + 1, key=lambda n: self.fails(range(n)))
        return None if self.expired else count - 1

    def remove_unneeded(self, last: int) -> None:
        """Removes ever smaller runs of the operators before `last`, while the failure remains.

        `last` is never removed, so the fault cannot change. The results are in `reports`.
        """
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
