"""Tunes one model: profile it, search, and keep what makes the whole model faster."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import signal
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tessera_tvm.base import tuning_records
from tessera_tvm.base.errors import AutotuneError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tuning_records import Key, TrialResult, TuningRecord
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.passes.context import Options
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.bench import Machine, new_job, tolerance_of
from tessera_tvm.tuning.building import save_bare
from tessera_tvm.tuning.bundle import write_bundle
from tessera_tvm.tuning.feeds import Feeds
from tessera_tvm.tuning.measurement import kit
from tessera_tvm.tuning.measurement.measure import is_gain
from tessera_tvm.tuning.measurement.worker import Worker
from tessera_tvm.tuning.remote import Remote
from tessera_tvm.tuning.report import Report, Row
from tessera_tvm.tuning.search import Search
from tessera_tvm.tuning.tasks import Task, find_tasks

NO_DEVICE = ("E_DRIVER", "E_ARTIFACT_WRONG_MACHINE")
_LEAST_MODEL_GAIN = 0.005
_MODEL_SECONDS, _FEWEST_MODEL_TURNS, _MODEL_TIMEOUT = 1.5, 16, 900.0
_KIT_BYTES = 48 << 20


@contextlib.contextmanager
def open_machine(rpc: str | None) -> Iterator[Machine]:
    with tempfile.TemporaryDirectory(prefix="tessera-") as name:
        machine: Machine = Worker(Path(name)) if rpc is None else Remote(Path(name), rpc)
        with contextlib.closing(machine):
            yield machine


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Yields whether it was pressed. It takes effect at the end, or when pressed again."""
    pressed: list[bool] = []
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield lambda: False
        return

    def note(*_: object) -> None:
        pressed.append(True)
        signal.signal(signal.SIGINT, signal.default_int_handler)

    signal.signal(signal.SIGINT, note)
    try:
        yield lambda: bool(pressed)
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if pressed:  # also in place of what TVM makes of a second one
            raise KeyboardInterrupt


class Session:
    def __init__(
        self, imported: ImportedModel, options: Options, feeds: Feeds, policy: str
    ) -> None:
        self.imported, self.options, self.feeds, self.policy = imported, options, feeds, policy
        plain = Lowering(imported, dataclasses.replace(options, tuned=lambda key: None))
        self.tasks = find_tasks(plain, feeds.sizes, policy)
        for task in self.tasks:
            task.seconds = estimates.seconds(task) * len(task.kernels)
        self._lowering = self._lower({}) if any(self._kept(x.key) for x in self.tasks) else plain
        self._artifact: Artifact | None = None
        self.report = Report(imported.name, feeds.sizes)
        self._describe({}, {}, {})

    def _kept(self, key: Key) -> TrialResult | None:
        for policy in dict.fromkeys((self.policy, "stable")):
            record = tuning_records.find(dataclasses.replace(key, policy=policy))
            if record and record.kept:
                return dataclasses.replace(record.kept, note=policy)
        return None

    def _lower(self, winners: Mapping[Key, TrialResult]) -> Lowering:
        def tuned(key: Key) -> tuple[TrialResult, str] | None:
            winner = winners.get(dataclasses.replace(key, policy=self.policy))
            kept = None if winner else self._kept(key)
            return (winner, self.policy) if winner else (kept, kept.note) if kept else None

        return Lowering(self.imported, dataclasses.replace(self.options, tuned=tuned))

    @property
    def artifact(self) -> Artifact:
        """The model with every plan that has been kept."""
        self._artifact = self._artifact or assemble(self._lowering)
        return self._artifact

    def _seconds_by_key(
        self, lowering: Lowering, artifact: Artifact, sites: list[float]
    ) -> Counter[Key]:
        tasks = find_tasks(lowering, self.feeds.sizes, self.policy)
        keys = {kernel: task.key for task in tasks for kernel in task.kernels}
        totals: Counter[Any] = Counter()
        for site, seconds in zip(artifact.sites, sites, strict=True):
            totals[keys.get(site.kernel)] += seconds  # type: ignore[assignment]
        return totals

    def _run_models(self, machine: Machine, names: list[str], seconds: float) -> dict[str, Any]:
        paths, target = [machine.folder / name for name in names], self.options.target
        tolerance = 10 * max((tolerance_of(task.key) for task in self.tasks), default=0)
        rest = {"seconds": seconds, "tolerance": tolerance, "timeout": _MODEL_TIMEOUT}
        return machine.run(new_job(paths, self._calls, target, **rest))

    def _profile(self, machine: Machine) -> bool:
        """Give each task its measured time. False if the machine cannot run the target's code."""
        if isinstance(self.options.target, GpuTarget) and self.options.target.emulated:
            LOG.warning("candidates are not measured: the emulator's times say nothing of a GPU")
            return False
        self._calls = self.feeds.write(machine.folder)
        save_bare(self.artifact, machine.folder / "before")
        result = self._run_models(machine, ["before"], 0.2)
        if result.get("code") in NO_DEVICE and isinstance(machine, Worker):
            LOG.warning("candidates are not measured: %s", result["error"])
            return False
        if "error" in result:
            raise AutotuneError(
                f"the model does not run on the inputs that it is tuned with: {result['error']}",
                where=self.imported.name,
                hints="give example_inputs that it accepts; tessera.triage finds other faults",
            )
        totals = self._seconds_by_key(self._lowering, self.artifact, result["sites"][0])
        for task in self.tasks:
            task.seconds = totals[task.key]
        self.report.measured, self.report.before = True, sum(totals.values())
        self.report.after = self.report.before
        return True

    def _confirm(
        self, machine: Machine, winners: dict[Key, TrialResult]
    ) -> tuple[dict[Key, TrialResult], Any, Any]:
        """Those that the whole model gains from, and each key's seconds without and with them."""
        seconds = max(_MODEL_SECONDS, 2 * _FEWEST_MODEL_TURNS * self.report.before)
        for attempt in ("after", "after-again"):
            if not winners:
                break
            lowering = self._lower(winners)
            artifact = assemble(lowering)
            save_bare(artifact, machine.folder / attempt)
            result = self._run_models(machine, ["before", attempt], min(seconds, 20))
            if "error" in result:
                LOG.warning("no plan is kept, since the tuned model failed: %s", result["error"])
                break
            before = self._seconds_by_key(self._lowering, self.artifact, result["sites"][0])
            after = self._seconds_by_key(lowering, artifact, result["sites"][1])
            losers = {key for key in winners if after[key] >= before[key]}
            if losers and attempt == "after":  # what wins alone may lose among the model's others
                winners = {key: x for key, x in winners.items() if key not in losers}
            elif is_gain(result["ratios"], _LEAST_MODEL_GAIN):
                self._lowering, self._artifact = lowering, artifact
                self.report.before, self.report.after = (sum(x.values()) for x in (before, after))
                return winners, before, after
            else:
                break
        return {}, {}, {}

    def tune(
        self,
        budget: float,
        rpc: str | None = None,
        kit_path: str | None = None,
        notify: Callable[[Task, TrialResult], None] = lambda task, trial: None,
        unmeasured: bool = True,
    ) -> None:
        """`unmeasured`: whether to build and rank candidates where none can run."""
        if not self.tasks or not budget:
            return
        tuning_records.save(())
        with open_machine(rpc) as machine, _deferring_ctrl_c() as stopped:
            can_measure = kit_path is None and self._profile(machine)
            if not (can_measure or unmeasured):
                return
            search = Search(self.tasks, machine, self.artifact.weights.nbytes, can_measure, notify)
            search.run(budget, stopped)
            found = search.winners()
            new = {k: x for k, x in found.items() if x.plan != getattr(self._kept(k), "plan", None)}
            kept, before, after = self._confirm(machine, new)
            tuning_records.save(TuningRecord(key, trial) for key, trial in kept.items())
            self._describe(search.started, before, after)
            if kit_path is not None:
                _write_kit(kit_path, search)

    def _describe(self, started: Any, before: Any, after: Any) -> None:
        self.report.rows = [
            Row(
                task.key,
                task.where,
                len(task.kernels),
                task.space.size,
                before.get(task.key, task.seconds),
                after.get(task.key, task.seconds),
                started[task.key].trials if task.key in started else [],
                self._kept(task.key),
            )
            for task in sorted(self.tasks, key=lambda task: -task.seconds)
        ]


def _write_kit(path: str, search: Search) -> None:
    files: dict[str, bytes] = {}
    manifest = []
    for progress in search.started.values():
        bench, task, candidates = progress.bench, progress.task, []
        for trial in sorted((x for x in progress.trials if x.ratio), key=lambda x: x.ratio or 1):
            job = bench.job(trial.plan)
            if sum(map(len, files.values())) < 4 * _KIT_BYTES:  # they pack to under a quarter
                files |= {
                    name: (search.machine.folder / name).read_bytes() for name in job["models"]
                }
                candidates.append([trial.plan, job])
        if candidates:
            manifest.append(
                [tuning_records.encode(TuningRecord(task.key)), task.sizes_text, candidates]
            )
    write_bundle(path, kit.__name__, files | {kit.MANIFEST: json.dumps(manifest).encode()})
