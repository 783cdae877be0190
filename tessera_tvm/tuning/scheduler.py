"""Shares the time budget between tasks, in proportion to the time that the model spends in each."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tessera_tvm.base.tuning_records import Key, TrialResult
from tessera_tvm.tuning.evaluator import Evaluator
from tessera_tvm.tuning.searches import PlanRounds, TraceRounds
from tessera_tvm.tuning.strategy import CostModel, new_cost_model
from tessera_tvm.tuning.tasks import Task

# Every task counts as searched for this long already, so that a negligible one gets no round until
# the others have had many: one with 1% of the time waits for 200 seconds of the largest.
_INITIAL_SECONDS = 2.0
# A task is given up once all of this many trials have failed: from the first number for a
# negligible task, to the second for one that takes all of the time.
_FEWEST_FAILURES, _MOST_FAILURES = 8, 64

OnTrial = Callable[[Task, TrialResult], None]


@dataclass
class TaskState:
    """The state of the search for one task."""

    task: Task
    evaluator: Evaluator
    rounds: PlanRounds | TraceRounds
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
        self._total_seconds = sum(task.seconds for task in tasks) or 1.0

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
        states = self.started.items() if self._can_measure else ()
        return {key: winner for key, state in states if (winner := state.rounds.winner())}

    def _start(self, task: Task) -> TaskState:
        evaluator = self._evaluator_of(task)
        if task.space.takes_traces:
            return TaskState(task, evaluator, TraceRounds(evaluator))
        cost_model = self._cost_models[task.family.name]
        return TaskState(task, evaluator, PlanRounds(evaluator, cost_model))

    def _priority(self, task: Task) -> float:
        if (state := self.started.get(task.key)) is None:
            return task.seconds / _INITIAL_SECONDS
        return -1 if state.is_done else task.seconds / (_INITIAL_SECONDS + state.spent)

    def _reserved_seconds(self) -> float:
        states = self.started.values() if self._can_measure else ()
        return sum(state.rounds.closing_seconds() for state in states)

    def _round(self, state: TaskState) -> None:
        trials = state.rounds.run(self._can_measure)
        state.trials += trials
        share = state.task.seconds / self._total_seconds
        patience = _FEWEST_FAILURES + share * (_MOST_FAILURES - _FEWEST_FAILURES)
        failing = len(state.trials) >= patience and not any(x.ratio for x in state.trials)
        state.is_done = failing or not trials
        for trial in trials:
            self._notify(state.task, trial)
