"""From a job's result to a trial, and from a kernel's trials to its winner."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable
from typing import Any

from tessera_tvm.base.tuning_records import Fields, TrialResult
from tessera_tvm.tuning.measurement.measure import LEAST_GAIN, is_gain

SECONDS, SECONDS_AGAIN = 0.1, 0.4  # for which a candidate is timed
_FINALISTS = 3


def trial_of(plan: Fields, result: dict[str, Any]) -> TrialResult:
    if "error" in result:
        return TrialResult(plan, note=f"{result['code']}: {result['error']}")
    return TrialResult(plan, max(round(statistics.median(result["ratios"]), 4), 1e-4))


def finalists(trials: Iterable[TrialResult]) -> list[TrialResult]:
    fast = [x for x in trials if x.measured and x.ratio and x.ratio <= 1 - LEAST_GAIN]
    return sorted(fast, key=lambda trial: trial.ratio or 1)[:_FINALISTS]


def final(
    chosen: Iterable[TrialResult], measure: Callable[[TrialResult], dict[str, Any]]
) -> tuple[TrialResult | None, list[TrialResult]]:
    """Time each again, since the fastest of many is partly luck. The winner, and the new trials."""
    results = [(trial.plan, measure(trial)) for trial in chosen]
    proven = [
        trial_of(*pair) for pair in results if is_gain(pair[1].get("ratios", [1]), LEAST_GAIN)
    ]
    return min(proven, key=lambda x: x.ratio or 1, default=None), [trial_of(*x) for x in results]
