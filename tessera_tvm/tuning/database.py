"""Opens the MetaSchedule database that `tune` was given, and adds results to it."""

import contextlib
import dataclasses
import fcntl
import importlib
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import tvm
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base.errors import AutotuneError, OptionError
from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import TrialResult, TuningRecord
from tessera_tvm.ir.workloads import workload_of
from tessera_tvm.passes import database as stored
from tessera_tvm.passes.database import DatabaseView
from tessera_tvm.schedules.common import traces
from tessera_tvm.tuning.estimates import symbol_values
from tessera_tvm.tuning.tasks import Task

Traces = dict[traces.Values, str]

_READ_ONLY = (
    ms.database.UnionDatabase,
    ms.database.OrderedUnionDatabase,
    ms.database.ScheduleFnDatabase,
)


@dataclasses.dataclass
class DatabaseWriter:
    view: DatabaseView
    is_required: bool  # whether the user named it, rather than only having it in scope
    folder: Path | None = None

    def check_writable(self) -> None:
        with self._writing():
            pass

    def commit(
        self,
        entries: Iterable[TuningRecord],
        trials: Iterable[tuple[Task, TrialResult, float]],
        target: Target,
    ) -> None:
        """Adds entries, and trials with their seconds. Only a trial with a trace is a record."""
        described = stored.tvm_target(target)
        own = tvm.target.Target(dict(described.export()) | {"keys": [*described.keys, stored.OWN]})
        with self._writing() as database:
            for task, trial, seconds in trials:
                for module, trace in _replayed(task, trial):
                    arguments = ms.arg_info.ArgInfo.from_prim_func(module["main"])
                    workload = database.commit_workload(module)
                    record = stored.Record(trace, workload, [seconds], own, arguments)
                    database.commit_tuning_record(record)
            for entry in entries:
                workload = database.commit_workload(stored.entry_module(entry.key))
                # A query, like pruning, picks the fastest record, which must be the newest entry.
                rank = 1 / (1 + len(database.get_top_k(workload, 1 << 30)))
                trace = stored.entry_trace(entry)
                database.commit_tuning_record(stored.Record(trace, workload, [rank], own, []))

    @contextlib.contextmanager
    def _writing(self) -> Iterator[ms.Database]:
        """Reads a folder again under a lock, since records refer to workloads by line number."""
        try:
            if self.folder is None:
                yield self.view.database
                return
            self.folder.mkdir(parents=True, exist_ok=True)
            with open(self.folder / "database_workload.json", "a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                yield read_folder(self.folder, may_create=True)
        except (OSError, RuntimeError, ValueError) as error:
            raise AutotuneError(
                f"cannot write the database: {stored.summary(error)}",
                code="E_CACHE_IO",
                where=str(self.folder or "database"),
                hints="check the path and the disk; any results are in the tuning cache",
            ) from error


def open_database(given: object, in_scope: DatabaseView | None) -> DatabaseWriter | None:
    """Returns a writer for the `database` option, or else for a database in scope that has one."""
    hint = "give a JSONDatabase, a MemoryDatabase, or a folder"
    if given is None:
        is_writable = in_scope and not isinstance(in_scope.database, _READ_ONLY)
        return DatabaseWriter(in_scope, False) if in_scope and is_writable else None
    if isinstance(given, _READ_ONLY):
        message = f"no record can be added to a {type(given).__name__}"
        raise OptionError(message, where="database", hints=[hint, "or use it in a `with` block"])
    if isinstance(given, ms.Database):
        return DatabaseWriter(DatabaseView(given), True)
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        raise OptionError(f"{given!r} is not a database", where="database", hints=hint)
    folder = Path(given).absolute()
    if folder.exists() and not folder.is_dir():
        raise OptionError(f"{folder} is not a folder", where="database", hints=hint)
    return DatabaseWriter(DatabaseView(read_folder(folder, may_create=False)), True, folder)


def read_folder(folder: Path, may_create: bool) -> ms.Database:
    records = folder / "database_tuning_record.json"
    try:
        if not may_create and not records.exists():
            return ms.database.MemoryDatabase()
        try:
            return ms.database.JSONDatabase(work_dir=str(folder), allow_missing=may_create)
        except (RuntimeError, ValueError):
            if b'"Tensorize"' not in records.read_bytes():
                raise
        importlib.import_module("tvm.s_tir.tensor_intrin")  # slow, and loading replays each trace
        return ms.database.JSONDatabase(work_dir=str(folder), allow_missing=may_create)
    except (OSError, RuntimeError, ValueError, TypeError, LookupError) as error:
        raise AutotuneError(
            f"cannot read the database: {stored.summary(error)}",
            code="E_CACHE_IO",
            where=str(folder),
            hints="give the work_dir of a JSONDatabase that this TVM wrote, or a new folder",
        ) from error


def task_traces(task: Task, trial: TrialResult) -> tuple[Traces, Traces]:
    """Splits a trial's traces into those that run at the task's sizes, and the others."""
    if not (found := traces.by_sizes(trial.plan.get("trace", ""))):
        return {}, {}
    tuned = {(), *(symbol_values(dataclasses.replace(task, sizes=[x])) for x in task.sizes)}
    others = {sizes: text for sizes, text in found.items() if sizes not in tuned}
    return {sizes: text for sizes, text in found.items() if sizes in tuned}, others


def _replayed(task: Task, trial: TrialResult) -> Iterator[tuple[tvm.IRModule, s_tir.Trace]]:
    """Yields a trial's traces with their workloads. A symbolic kernel has one for each size."""
    for sizes, text in task_traces(task, trial)[0].items():
        module = workload_of(traces.specialized(task.function, sizes))
        schedule = s_tir.Schedule(module)
        s_tir.Trace.apply_json_to_schedule(json.loads(text), schedule)
        yield module, schedule.trace
