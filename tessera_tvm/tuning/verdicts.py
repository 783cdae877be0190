"""Holds the plans that compiles of a model use, and changes them in the cache and the database."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from tessera_tvm.base import tuning_records
from tessera_tvm.base.tuning_records import Key, TrialResult, TuningRecord
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule.tuned import Found, from_database
from tessera_tvm.tuning.database import DatabaseWriter
from tessera_tvm.tuning.kernels import FIXED
from tessera_tvm.tuning.tasks import Task


class Verdicts:
    """The kept plans of a model's tasks. Under the "fast" `policy`, stable plans count too."""

    def __init__(self, tasks: Sequence[Task], options: Options, policy: str) -> None:
        self._tasks = {task.key: task for task in tasks}
        self._view, self._target, self._policy = options.database, options.target, policy
        self._kept: dict[Key, Found] = {}

    def kept(self, key: Key) -> Found:
        """Returns the trial that compiles use. That of a stock MetaSchedule record has no ratio."""
        if key.policy == FIXED:
            return None
        key = dataclasses.replace(key, policy=self._policy)
        if key not in self._kept:
            keys, task = self._keys(key), self._tasks.get(key)
            found = next(filter(None, map(tuning_records.kept_plan, keys)), None)
            if self._view:
                kernel = (task.kernels[0], task.function) if task else None
                found = from_database(self._view, keys, kernel, self._target, found)
            self._kept[key] = found
        return self._kept[key]

    def keep(self, winners: Mapping[Key, TrialResult]) -> None:
        for key, winner in winners.items():
            record, beaten = self._record(key), self.kept(key)
            self._store((record.without(beaten[0]) if beaten else record).keeping(winner))

    def withdraw(self, keys: Iterable[Key]) -> None:
        for key in keys:
            if beaten := self.kept(key):
                for each in self._keys(key):
                    self._store(self._record(each).without(beaten[0]))

    def commit(
        self, writer: DatabaseWriter, trials: Iterable[tuple[Task, TrialResult, float]]
    ) -> None:
        """Adds to the database what has changed, and the kept plans that only the cache held."""
        view, trials = writer.view, list(trials)
        searched = {task.key for task, _, _ in trials}
        for key in self._tasks:
            trial, policy = self.kept(key) or (None, self._policy)
            own = dataclasses.replace(key, policy=policy)
            entry = view.entry(own, self._target)
            if trial and trial.ratio and entry.kept != trial:
                view.written[own] = entry.keeping(trial)
            elif key in searched and not trial:
                view.written[own] = entry  # which notes that the default was not beaten
        writer.commit(view.written.values(), trials, self._target)

    def _keys(self, key: Key) -> list[Key]:
        return [dataclasses.replace(key, policy=x) for x in dict.fromkeys((self._policy, "stable"))]

    def _record(self, key: Key) -> TuningRecord:
        """Returns the verdicts of both the cache and the database, without any trials."""
        record = tuning_records.find(key) or TuningRecord(key)
        record = record.merged(self._view.entry(key, self._target)) if self._view else record
        return dataclasses.replace(record, trials=(), quick_tuned=False)

    def _store(self, record: TuningRecord) -> None:
        tuning_records.save([record])
        if self._view:
            self._view.written[record.key] = record
        self._kept.pop(dataclasses.replace(record.key, policy=self._policy), None)
