"""Holds the plans that compiles of a model use, and changes them in the cache and the database."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from tessera_tvm.base import tuning_records
from tessera_tvm.base.tuning_records import Key, TrialResult, TuningRecord
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule.tuned import Found, from_database
from tessera_tvm.schedules.common import traces
from tessera_tvm.tuning.database import DatabaseWriter, task_traces
from tessera_tvm.tuning.kernels import FIXED, Times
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

    def is_in_use(self, task: Task) -> bool:
        """Tells whether a task has a kept plan that takes effect at the task's sizes."""
        if (kept := self.kept(task.key)) is None:
            return False
        return not kept[0].plan.get("trace") or bool(task_traces(task, kept[0])[0])

    def withdraw(self, keys: Iterable[Key]) -> None:
        """Withdraws plans, except for any traces for sizes at which they were not timed."""
        for key in keys:
            if (kept := self.kept(key)) is None:
                continue
            beaten, policy = kept
            for each in self._keys(key):
                record = self._record(each).without(beaten)
                if each.policy == policy and (others := task_traces(self._tasks[key], beaten)[1]):
                    plan = beaten.plan | {"trace": traces.joined(others)}
                    record = record.keeping(dataclasses.replace(beaten, plan=plan))
                self._store(record)

    def commit(
        self, writer: DatabaseWriter, trials: Mapping[Key, Sequence[TrialResult]], defaults: Times
    ) -> None:
        """Adds to the database the trials, the verdicts, and plans that only the cache held."""
        view, timed = writer.view, []
        for key, task in self._tasks.items():
            kept, policy = self.kept(key) or (None, self._policy)
            own = dataclasses.replace(key, policy=policy)
            entry, tried = view.entry(own, self._target), [*trials.get(key, ())]
            if kept and kept.ratio and entry.kept != kept:
                view.written[own] = entry.keeping(kept)
            elif tried and not kept:
                view.written[own] = entry  # which notes that nothing has beaten the default
            tried += [kept] if kept and own in view.written else []
            default = defaults[key] / len(task.kernels) / len(task.sizes)
            distinct = {x.identity: x for x in tried}.values()
            timed += [(task, x, x.ratio * default) for x in distinct if x.ratio and default]
        writer.commit(view.written.values(), timed, self._target)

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
