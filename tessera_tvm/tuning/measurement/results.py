"""The result of a measurement job, and the rules that pick a task's best plan from such results."""

import json
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tessera_tvm.base.tuning_records import Fields, TrialResult

SECONDS, FINAL_SECONDS = 0.1, 0.4  # how long a candidate is timed at first, and as a finalist
MIN_GAIN = 0.02  # the share of the default's time that a winner must save
_FINALISTS = 3


@dataclass(frozen=True)
class Measurement:
    """Either a job's times, or the `error` that it failed with and that error's `code`."""

    sites: Sequence[Sequence[float]] = ()  # for each model, the median seconds at each call site
    ratios: Sequence[float] = ()  # for each round, the candidate's time over the baseline's
    error: str = ""
    code: str = ""

    @property
    def lacks_device(self) -> bool:
        return self.code in ("E_DRIVER", "E_ARTIFACT_WRONG_MACHINE")

    def is_gain(self, least: float = MIN_GAIN) -> bool:
        """Tells whether the candidate saves `least`, and won more rounds than chance explains."""
        wins, count = sum(ratio < 1 for ratio in self.ratios), len(self.ratios)
        is_significant = count > 0 and wins >= count / 2 + 0.8 * count**0.5
        return is_significant and statistics.median(self.ratios) <= 1 - least

    def trial(self, plan: Fields) -> TrialResult:
        if self.code:
            return TrialResult(plan, note=f"{self.code}: {self.error}")
        return TrialResult(plan, rounded(statistics.median(self.ratios)))

    def as_json(self) -> str:
        return json.dumps({name: value for name, value in vars(self).items() if value})


def rounded(ratio: float) -> float:
    return float(f"{max(ratio, 1e-6):.4g}")


def fastest_first(trials: Iterable[TrialResult]) -> list[TrialResult]:
    """Sorts trials by their time, and drops those that failed."""
    return sorted((x for x in trials if x.ratio), key=lambda x: x.ratio or 1)


def finalists(trials: Iterable[TrialResult]) -> list[TrialResult]:
    measured = fastest_first(x for x in trials if x.measured)
    return [x for x in measured[:_FINALISTS] if x.ratio and x.ratio <= 1 - MIN_GAIN]


def pick_winner(
    plans: Iterable[Fields], measure: Callable[[Fields, float], Measurement]
) -> tuple[TrialResult | None, list[TrialResult]]:
    """Times the finalists' plans again, since the fastest of many was partly lucky.

    Returns the fastest one that still shows a gain, if any does, and all the new trials.
    """
    results = [(plan, measure(plan, FINAL_SECONDS)) for plan in plans]
    gains = fastest_first(x.trial(plan) for plan, x in results if x.is_gain())
    return next(iter(gains), None), [x.trial(plan) for plan, x in results]
