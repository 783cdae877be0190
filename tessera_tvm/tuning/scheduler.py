"""Shares the time budget between tasks, in proportion to the time that the model spends in each."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tessera_tvm.base import config, tuning_records
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult
from tessera_tvm.tuning.evaluator import Evaluator
from tessera_tvm.tuning.measurement import results
from tessera_tvm.tuning.strategy import CostModel, EvolutionarySearch, new_cost_model
from tessera_tvm.tuning.tasks import Task

# Every task counts as searched for this long already, so that a negligible one gets no round until
# the others have had many.
_INITIAL_SECONDS = 2.0
_MOST_FAILURES = 8  # a task is given up once it has had this many trials, and all have failed

OnTrial = Callable[[Task, TrialResult], None]


@dataclass
class TaskState:
    """The state of the search for one task."""

    task: Task
    evaluator: Evaluator
    strategy: EvolutionarySearch
    spent: float = 0.0  # seconds
    trials: list[TrialResult] = field(default_factory=list)  # those of this run only
    is_done: bool = False


class TaskScheduler:
    def __init__(
        self,
        tasks: Sequence[Task],
        evaluator_of: Callable[[Task], Evaluator],
        can_measure: bool,
        notify: OnTrial,
    ) -> None:
        self.tasks, self.started = list(tasks), dict[Key, TaskState]()
        self._evaluator_of, self._can_measure, self._notify = evaluator_of, can_measure, notify
        self._cost_models = defaultdict[str, CostModel](new_cost_model)  # by kernel family

    def run(self, seconds: float, stopped: Callable[[], bool]) -> None:
        """Searches in rounds, but leaves enough of the `seconds` for `winners` to run."""
        stop = time.monotonic() + seconds
        while self.tasks and not stopped() and time.monotonic() + self._reserved_seconds() < stop:
            task, start = max(self.tasks, key=self._priority), time.monotonic()
            if self._priority(task) < 0:
                return
            if task.key not in self.started:
                self.started[task.key] = self._start(task)
            self._round(self.started[task.key])
            self.started[task.key].spent += time.monotonic() - start

    def winners(self) -> dict[Key, TrialResult]:
        """Returns each task's best plan, if it still beats the default when it is timed again."""
        found = {}
        for key, state in self.started.items():
            state.evaluator.build(plans := self._finalists(state))  # some are from earlier runs
            winner, trials = results.pick_winner(plans, state.evaluator.measure)
            state.task.save(trials)
            if winner:
                found[key] = winner
        return found

    def _start(self, task: Task) -> TaskState:
        record = tuning_records.find(task.key)
        earlier = [x for x in record.trials if x.sizes == task.sizes_text] if record else []
        batch = min(max(2 * config.usable_cores(), 4), 16)
        strategy = EvolutionarySearch(task, earlier, self._cost_models[task.family.name], batch)
        return TaskState(task, self._evaluator_of(task), strategy)

    def _priority(self, task: Task) -> float:
        if (state := self.started.get(task.key)) is None:
            return task.seconds / _INITIAL_SECONDS
        return -1 if state.is_done else task.seconds / (_INITIAL_SECONDS + state.spent)

    def _finalists(self, state: TaskState) -> list[Fields]:
        trials = state.strategy.trials.values() if self._can_measure else ()
        return [trial.plan for trial in results.finalists(trials)]

    def _reserved_seconds(self) -> float:
        count = sum(len(self._finalists(state)) for state in self.started.values())
        return 1.3 * results.FINAL_SECONDS * count

    def _round(self, state: TaskState) -> None:
        plans = state.strategy.propose()
        trials = [x.trial for x in state.evaluator.evaluate(plans, self._can_measure)]
        if trials and self._can_measure:
            state.strategy.update(trials)
        state.trials += trials
        failing = len(state.trials) >= _MOST_FAILURES and not any(x.ratio for x in state.trials)
        state.is_done = failing or not plans
        state.task.save(trials)
        for trial in trials:
            self._notify(state.task, trial)
