"""Keeps the MetaSchedule records that a model uses in its crash dump, and applies them again."""

import contextlib
from dataclasses import replace
from pathlib import Path

from tvm import IRModule, tirx
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base import isolation
from tessera_tvm.base.database_scope import current_database
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import Key, TuningRecord
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.passes import database as stored
from tessera_tvm.passes.context import Options

_FOLDER = "database"


class _CopyingView(stored.DatabaseView):
    """Copies each record as it is looked up, so that one which crashes the compiler is kept."""

    def __init__(self, database: ms.Database, folder: Path) -> None:
        super().__init__(database)
        folder.mkdir()
        self._copy = ms.database.JSONDatabase(work_dir=str(folder))

    def warn(self, message: str) -> None:
        """Stays silent, since the trial has given the same warnings."""

    def _commit(self, module: IRModule, record: stored.Record) -> None:
        workload = self._copy.commit_workload(module)
        copy = stored.Record(record.trace, workload, record.run_secs, record.target, [])
        self._copy.commit_tuning_record(copy)

    def records(self, name: str, function: tirx.PrimFunc, target: Target) -> list[stored.Record]:
        found = super().records(name, function, target)
        for record in (x for x in found if stored.is_of(x, function)):
            self._commit(record.workload.mod, record)
        return found

    def entry(self, key: Key, target: Target) -> TuningRecord:
        if (found := super().entry(key, target)) != TuningRecord(key):
            module, trace = stored.entry_module(key), stored.entry_trace(found)
            workload = ms.database.Workload(module)
            self._commit(module, stored.Record(trace, workload, [1.0], stored.tvm_target(target)))
        return found


def save(dump: Path, model: ImportedModel, options: Options, limits: isolation.Limits) -> None:
    """Plans the model in a child, which may fail as the trial did, and keeps what it looks up."""

    def plan() -> None:
        assert options.database is not None
        view = _CopyingView(options.database.database, dump / _FOLDER)
        with contextlib.suppress(TesseraError):
            Lowering(model, replace(options, database=view)).module("schedule")

    isolation.isolated(plan, limits)


def activate(dump: Path) -> None:
    """Puts a dump's records in scope for the rest of this process, unless a database already is."""
    if (dump / _FOLDER).is_dir() and current_database() is None:
        from tessera_tvm.tuning.database import read_folder

        if len(database := read_folder(dump / _FOLDER, may_create=False)):
            database.__enter__()
