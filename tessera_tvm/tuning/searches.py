"""Runs the search for one task, round by round, and picks its winner."""

import dataclasses
from collections.abc import Sequence

from tessera_tvm.base import config, tuning_records
from tessera_tvm.base.tuning_records import Fields, TrialResult
from tessera_tvm.schedules.common import traces
from tessera_tvm.tuning.baseline import Baseline
from tessera_tvm.tuning.evaluator import Evaluator
from tessera_tvm.tuning.measurement import results
from tessera_tvm.tuning.metaschedule.search import TraceSearch
from tessera_tvm.tuning.strategy import CostModel, EvolutionarySearch
from tessera_tvm.tuning.tasks import Task

_CALLS_OF_A_FINALIST = 14  # with the default's, at the least
_TRACE_SECONDS = 0.03  # how long a trace is timed at first
_PLAYOFF, _PLAYOFF_SECONDS = 6, 0.15  # the best traces are timed again, against a fast baseline


def _batch() -> int:
    return min(max(2 * config.usable_cores(), 4), 16)


def _stored(task: Task) -> list[TrialResult]:
    record = tuning_records.find(task.key)
    return [x for x in record.trials if x.sizes == task.sizes_text] if record else []


def _final_seconds(task: Task) -> float:
    call = task.seconds / max(len(task.kernels), 1)
    return 1.3 * max(results.FINAL_SECONDS, _CALLS_OF_A_FINALIST * call)


class PlanRounds:
    """Searches the plans of a kernel family. One plan serves all of the task's sizes."""

    def __init__(self, evaluator: Evaluator, cost_model: CostModel) -> None:
        self.task, self.evaluator = evaluator.task, evaluator
        self.strategy = EvolutionarySearch(self.task, _stored(self.task), cost_model, _batch())

    def run(self, measure: bool) -> list[TrialResult]:
        """Runs a round and stores its trials. There are none once the search is exhausted."""
        trials = [x.trial for x in self.evaluator.evaluate(self.strategy.propose(), measure)]
        if trials and measure:
            self.strategy.update(trials)
        self.task.save(trials)
        return trials

    def closing_seconds(self) -> float:
        """Returns how long `winner` would take."""
        return _final_seconds(self.task) * len(results.finalists(self.strategy.trials.values()))

    def winner(self) -> TrialResult | None:
        """Returns the best plan, if it still beats the default when it is timed again."""
        finalists = results.finalists(self.strategy.trials.values())
        return _confirm(self.evaluator, [x.plan for x in finalists])


class TraceRounds:
    """Searches the traces of a TIR kernel, for each of the task's sets of sizes in turn."""

    def __init__(self, evaluator: Evaluator) -> None:
        self.task, self.evaluator = evaluator.task, evaluator
        self.searches: list[tuple[TraceSearch, Evaluator]] = []
        tasks = [dataclasses.replace(self.task, sizes=[sizes]) for sizes in self.task.sizes]
        for n in {task.sizes_text: n for n, task in enumerate(tasks)}.values():
            own = dataclasses.replace(
                evaluator,
                task=tasks[n],
                calls=lambda plan, n=n: [evaluator.calls(plan)[n]],  # type: ignore[misc]
                baseline=Baseline(self.task.default),
            )
            self.searches.append((TraceSearch(tasks[n], _stored(tasks[n]), 2 * _batch()), own))
        self._turns = list(self.searches)

    def run(self, measure: bool) -> list[TrialResult]:
        """Runs a round and stores its trials. There are none once the search is exhausted."""
        while self._turns:
            search, evaluator = self._turns.pop(0)
            if plans := search.propose():
                self._turns.append((search, evaluator))
                trials = [x.trial for x in evaluator.evaluate(plans, measure, _TRACE_SECONDS)]
                if measure:
                    search.update(trials)
                search.task.save(trials)
                return trials
        return []

    def closing_seconds(self) -> float:
        """Returns how long `winner` would take."""
        count = sum(len(_leaders(search)) for search, _ in self.searches)
        return count and 1.3 * _PLAYOFF_SECONDS * count + _final_seconds(self.task)

    def winner(self) -> TrialResult | None:
        """Joins the best trace for each set of sizes, and checks that against the default."""
        rankings = []
        for search, evaluator in self.searches:
            playoff = evaluator.evaluate(_leaders(search), True, _PLAYOFF_SECONDS)
            search.task.save(trials := [x.trial for x in playoff])
            rankings.append([x.plan for x in results.finalists(trials)])
        for rank in range(max(map(len, rankings))):
            plan = self._joined([plans[min(rank, len(plans) - 1)] for plans in rankings if plans])
            if winner := _confirm(self.evaluator, [plan]):
                return winner
        return None

    def _joined(self, plans: Sequence[Fields]) -> Fields:
        """Merges plans for different sizes. The traces that were kept for other sizes stay."""
        joined: dict[traces.Values, str] = {}
        kept = tuning_records.kept_plan(self.task.key)
        if kept and self.task.space.plan(kept[0].plan):
            tuned = {(), *(search.values for search, _ in self.searches)}
            earlier = traces.by_sizes(kept[0].plan.get("trace", ""))
            joined = {values: trace for values, trace in earlier.items() if values not in tuned}
        for plan in plans:
            joined |= traces.by_sizes(plan.get("trace", ""))
        untraced = next((plan for plan in plans if not plan.get("trace")), self.task.default)
        return untraced | {"trace": traces.joined(joined)}


def _leaders(search: TraceSearch) -> list[Fields]:
    best = results.fastest_first(search.trials.values())[:_PLAYOFF]
    return [x.plan for x in best if x.ratio and x.ratio <= 1 - results.MIN_GAIN]


def _confirm(evaluator: Evaluator, plans: Sequence[Fields]) -> TrialResult | None:
    evaluator.build(plans)  # some are from earlier runs
    winner, trials = results.pick_winner(plans, evaluator.measure)
    evaluator.task.save(trials)
    return winner
