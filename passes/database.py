"""Reads a MetaSchedule database: stock records of TIR kernels, and the plans that `tune` kept.

A family's plan is no schedule trace. So `tune` stores its verdict on each workload as an *entry*:
a record of an empty function that is named after the workload, whose trace only annotates that
function with a tuning record. Stock tools load and copy entries, and never match one to a kernel.
"""

from __future__ import annotations

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from typing import TypeAlias

import tvm
import tvm_ffi
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base import tuning_records
from tessera_tvm.base.database_scope import current_database
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tuning_records import Key, TuningRecord
from tessera_tvm.ir.workloads import workload_of

OWN = "tessera"  # among the keys of a record's target, this marks a record that `tune` wrote
_WORKLOAD, _RECORD = "tessera.workload", "tessera.record"

Record: TypeAlias = ms.database.TuningRecord


@cache
def tvm_target(target: Target) -> tvm.target.Target:
    """Describes a target as a record does."""
    if isinstance(target, CpuTarget):
        return tvm.target.Target(dict(target.llvm.export()) | {"num-cores": target.cores})
    model = "arch" if target.vendor == "cuda" else "mcpu"
    return tvm.target.Target({"kind": target.vendor, model: target.arch})


def entry_module(key: Key) -> tvm.IRModule:
    """Returns the workload of a key's entries, which the entries for all machines share."""
    root = s_tir.SBlockRealize([], True, s_tir.SBlock([], [], [], "root", tirx.Evaluate(0)))
    name = f"{key} {key.mesh} {key.policy}"
    attributes = {"global_symbol": "main", "s_tir": True, _WORKLOAD: name}
    return tvm.IRModule({"main": tirx.PrimFunc([], root).with_attrs(attributes)})


def entry_trace(record: TuningRecord) -> s_tir.Trace:
    schedule = s_tir.Schedule(entry_module(record.key))
    text = json.dumps(tuning_records.encode(record))
    schedule.annotate(schedule.get_sblock("root"), _RECORD, text)
    return schedule.trace


def _identity(function: tirx.PrimFunc) -> tvm_ffi.StructuralKey:
    """Ignores attributes, which TVM's passes and Tessera's add, though no trace reads them."""
    for name in [name for name in map(str, function.attrs.keys()) if name != _WORKLOAD]:
        function = function.without_attr(name)
    return tvm_ffi.StructuralKey(function)


def is_of(record: Record, function: tirx.PrimFunc) -> bool:
    """Tells whether a record is of this very function, and not only of one with its anchor."""
    functions = record.workload.mod.functions.values()
    return [*map(_identity, functions)] == [_identity(function)]


class DatabaseView:
    """One compilation's view of a database. It can be used on any thread, unlike TVM's scope."""

    def __init__(self, database: ms.Database) -> None:
        self.database = database
        self.has_matched = False  # whether any lookup has found a record
        self.written: dict[Key, TuningRecord] = {}  # the entries that changed since it was read
        self._warnings: set[str] = set()

    @staticmethod
    def in_scope() -> DatabaseView | None:
        database = current_database()
        return None if database is None else DatabaseView(database)

    def warn(self, message: str) -> None:
        """Logs a warning once, however often the model is lowered."""
        if message not in self._warnings:
            self._warnings.add(message)
            LOG.warning("%s", message)

    @cached_property
    def listed(self) -> dict[tvm_ffi.StructuralKey, list[Record]] | None:
        """All records by their function, or None for a database that only answers queries."""
        try:
            records = self.database.get_all_tuning_records()
        except RuntimeError:
            return None
        by_workload = defaultdict[ms.database.Workload, list[Record]](list)
        found = defaultdict[tvm_ffi.StructuralKey, list[Record]](list)
        for record in records:
            by_workload[record.workload].append(record)
        for workload, group in by_workload.items():
            if len(functions := list(workload.mod.functions.values())) == 1:
                found[_identity(functions[0])] += group
        return dict(found)

    def records(self, name: str, function: tirx.PrimFunc, target: Target) -> list[Record]:
        """Returns a kernel's records for any target, and the one that the database would pick."""
        found = list((self.listed or {}).get(_identity(function), ()))
        try:
            picked = self.database.query_tuning_record(
                workload_of(function), tvm_target(target), name
            )
        except Exception as error:  # a database may run the user's code
            self.warn(f"the MetaSchedule database failed to look up {name}: {summary(error)}")
            picked = None
        if picked is not None and not any(map(picked.same_as, found)):
            found.append(picked)
        self.has_matched |= bool(found)
        return found

    def entry(self, key: Key, target: Target) -> TuningRecord:
        """Returns what `tune` has stored for a key, which may be an empty record."""
        if key in self.written:
            return self.written[key]
        entries = sorted(self._entries(key, target), key=lambda x: x.revised_at)
        self.has_matched |= bool(entries)
        merged = TuningRecord(key)
        for entry in (x for x in entries if x.key == key):
            merged = merged.merged(entry)
        if entries and entries[-1].kept and all(x.key != key for x in entries):
            self.warn(
                f"the database's plan for {key} is not applied: "
                f"it was tuned for {entries[-1].key.arch}, and the target is {key.arch}"
            )
        return merged

    def _entries(self, key: Key, target: Target) -> Iterator[TuningRecord]:
        module, records = entry_module(key), []
        if self.listed is not None:
            records = self.listed.get(_identity(module["main"]), [])
        elif not isinstance(self.database, ms.database.ScheduleFnDatabase):
            with contextlib.suppress(Exception):  # a schedule function in a union knows no entries
                records = [self.database.query_tuning_record(module, tvm_target(target), "entry")]
        steps = (step for record in records if record is not None for step in record.trace.insts)
        for step in (x for x in steps if x.kind.name == "Annotate" and x.attrs[0] == _RECORD):
            try:
                yield tuning_records.decode(json.loads(step.inputs[1]))
            except ValueError as error:
                self.warn(f"skipping the database's plan for {key}: {error}")


def summary(error: Exception) -> str:
    """Returns the line of an error that says what is wrong. TVM's may print a whole function."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [repr(error)]
    return next((x for x in lines if x.startswith("Error message")), lines[0])[:300]
