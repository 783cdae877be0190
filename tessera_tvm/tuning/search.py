"""Shares a budget between tasks, by the time that the model spends in each."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from tessera_tvm.base import config, tuning_records
from tessera_tvm.base.tuning_records import Key, TrialResult
from tessera_tvm.tuning.bench import Bench, Machine
from tessera_tvm.tuning.measurement import judging
from tessera_tvm.tuning.strategy import Evolution, new_cost_model, plan_in
from tessera_tvm.tuning.tasks import Task

_HEAD_START = 2.0  # seconds; keeps a task of no weight from a turn until the others have had many


@dataclass
class Progress:
    """What a search has done for one task."""

    task: Task
    bench: Bench
    strategy: Any
    spent: float = 0.0
    trials: list[TrialResult] = field(default_factory=list)  # of this search
    is_done: bool = False


class Search:
    def __init__(
        self,
        tasks: Sequence[Task],
        machine: Machine,
        model_bytes: int,
        can_measure: bool,
        notify: Callable[[Task, TrialResult], None],
    ) -> None:
        self.tasks, self.machine, self.can_measure = list(tasks), machine, can_measure
        self.started: dict[Key, Progress] = {}
        self._model_bytes, self._notify = model_bytes, notify
        self._cost_models: dict[str, Any] = defaultdict(new_cost_model)

    def _start(self, task: Task) -> Progress:
        record = tuning_records.find(task.key)
        earlier = [x for x in record.trials if x.sizes == task.sizes_text] if record else []
        batch = min(max(2 * config.usable_cores(), 4), 16)
        strategy = Evolution(task, earlier, self._cost_models[task.family.name], batch)
        return Progress(task, Bench(task, self.machine, self._model_bytes), strategy)

    def _priority(self, task: Task) -> float:
        progress = self.started.get(task.key)
        if progress is None:
            return task.seconds / _HEAD_START
        return -1 if progress.is_done else task.seconds / (_HEAD_START + progress.spent)

    def run(self, seconds: float, stopped: Callable[[], bool]) -> None:
        """Measuring leaves time for `winners`."""
        stop = time.monotonic() + seconds
        while self.tasks and not stopped() and time.monotonic() + self._reserve() < stop:
            task, start = max(self.tasks, key=self._priority), time.monotonic()
            if self._priority(task) < 0:
                return
            if task.key not in self.started:
                self.started[task.key] = self._start(task)
            self._round(self.started[task.key])
            self.started[task.key].spent += time.monotonic() - start

    def _finalists(self, progress: Progress) -> list[TrialResult]:
        return judging.finalists(progress.strategy.trials.values()) if self.can_measure else []

    def _reserve(self) -> float:
        return (
            1.3
            * judging.SECONDS_AGAIN
            * sum(len(self._finalists(x)) for x in self.started.values())
        )

    def _round(self, progress: Progress) -> None:
        candidates = progress.strategy.generate_measure_candidates() or []
        plans = [plan_in(x.sch.mod) for x in candidates]
        if not plans:
            trials = []
        elif self.can_measure:
            progress.strategy.notify_runner_results(candidates, progress.bench.results(plans))
            trials = [progress.strategy.trials[TrialResult(plan).identity] for plan in plans]
        else:
            pairs = zip(plans, progress.bench.build(plans), strict=True)
            trials = [
                TrialResult(x, None if bad else progress.task.space.estimate(x), False, bad)
                for x, bad in pairs
            ]
        progress.trials += trials
        progress.is_done = not plans or (
            len(progress.trials) >= 8 and not any(x.ratio for x in progress.trials)
        )
        tuning_records.save([progress.task.record(trials)])
        for trial in trials:
            self._notify(progress.task, trial)

    def winners(self) -> dict[Key, TrialResult]:
        """Each task's best plan, if it is still faster than the default when timed again."""
        found = {}
        for key, progress in self.started.items():
            chosen, bench = self._finalists(progress), progress.bench
            bench.build([trial.plan for trial in chosen])
            winner, again = judging.final(chosen, bench.measure_again)
            tuning_records.save([progress.task.record(again)])
            if winner:
                found[key] = winner
        return found
