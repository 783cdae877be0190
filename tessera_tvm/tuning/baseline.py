"""Compares candidates with a fast plan, since a far slower default would use up the budget."""

import statistics

from tessera_tvm.base.tuning_records import Fields, TrialResult
from tessera_tvm.tuning.measurement.results import Measurement, rounded

_MUCH_FASTER = 0.6  # a candidate that takes this share of the baseline's time replaces it
_DRIFT = 1.15  # how much slower than usual the machine may be, before a timing is in doubt


class Baseline:
    """The plan that candidates are checked and timed against, which at first is the default.

    Ratios are to the default's time all the same. They come from each baseline's own usual time,
    and not from a chain of ratios, in which the errors would multiply.
    """

    def __init__(self, default: Fields) -> None:
        self.plan = default
        self._seconds: list[float] = []  # the baseline's, in each measurement
        self._default_seconds = self._seconds

    def was_disturbed(self, measurement: Measurement) -> bool:
        seconds = sum(measurement.sites[0])
        return bool(self._seconds) and seconds > _DRIFT**2 * statistics.median(self._seconds)

    def trial(self, plan: Fields, measurement: Measurement) -> TrialResult:
        """Returns a plan's trial. If it is much faster, the plan becomes the baseline."""
        if measurement.code:
            return measurement.trial(plan)
        baseline, own = (max(sum(sites), 1e-9) for sites in measurement.sites)
        self._seconds.append(baseline)
        usual = statistics.median(self._seconds)
        # Something that slowed only the baseline must not make the candidate look fast.
        seconds = max(statistics.median(measurement.ratios) * usual, own / _DRIFT)
        if seconds < _MUCH_FASTER * usual:
            self.plan, self._seconds = plan, []
        return TrialResult(plan, rounded(seconds / statistics.median(self._default_seconds)))
