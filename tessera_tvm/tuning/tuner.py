"""The tuning driver, which profiles a model, searches, and keeps the plans that make it faster."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial

from tessera_tvm.base import tuning_records
from tessera_tvm.base.errors import AutotuneError, OptionError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tuning_records import Key, Lookup, TrialResult
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.passes.context import Options
from tessera_tvm.passes.schedule.tuned import Found
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.schedules.plan import TYPICAL_SIZE
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.bundle import write_kit
from tessera_tvm.tuning.database import DatabaseWriter
from tessera_tvm.tuning.evaluator import Evaluator, save_without_ir, threads_of, tolerance_of
from tessera_tvm.tuning.inputs import TuningInputs
from tessera_tvm.tuning.interrupts import defer_ctrl_c
from tessera_tvm.tuning.kernels import Times, find_tasks, obstacle, sizes_from_data, times_by_task
from tessera_tvm.tuning.measurement.measure import Job
from tessera_tvm.tuning.measurement.results import MIN_GAIN, Measurement
from tessera_tvm.tuning.measurement.worker import Worker
from tessera_tvm.tuning.report import Report, Row
from tessera_tvm.tuning.runners import Runner, open_runner
from tessera_tvm.tuning.scheduler import OnTrial, TaskScheduler, TaskState
from tessera_tvm.tuning.tasks import Task
from tessera_tvm.tuning.verdicts import Verdicts

MODEL_TIMEOUT = 900.0
_MIN_KERNEL_TIMEOUT = 10.0
_MIN_MODEL_GAIN = 0.005
_MODEL_SECONDS, _MIN_MODEL_ROUNDS = 1.5, 16  # how long the tuned model is timed, at least

Winners = dict[Key, TrialResult]


def _found_nothing(state: TaskState | None) -> str:
    """Says so if a search ended with no candidate, and no earlier one had any."""
    if state is None or state.trials or not state.is_done:
        return ""
    record = tuning_records.find(state.task.key)
    return "" if record and record.trials else "the search finds no other plan that fits it"


class Tuner:
    """Tunes one model. Under the "fast" `policy`, unlike "stable", plans may reorder reductions."""

    def __init__(
        self,
        imported: ImportedModel,
        options: Options,
        inputs: TuningInputs,
        policy: str,
        writer: DatabaseWriter | None = None,
    ) -> None:
        if imported.edits:
            message = "this program's kernels were edited, and tuning would lose the edits"
            hint = "tune the original program, and then edit it"
            raise OptionError(message, where=imported.name, hints=hint)
        self.imported, self.options, self.inputs, self.policy = imported, options, inputs, policy
        self.writer = writer
        self._untuned = self.lower(lambda key: None)
        self._all_tasks = find_tasks(self._untuned, inputs.sizes, policy)
        for task in self._all_tasks:
            task.seconds = estimates.seconds(task) * len(task.kernels)
        self._obstacles = {x.key: obstacle(x, inputs.sizes[0]) for x in self._all_tasks}
        self.tasks = [task for task in self._all_tasks if not self._obstacles[task.key]]
        self._verdicts = Verdicts(self._all_tasks, options, policy)
        self.kept = self._verdicts.kept
        self._artifact: Artifact | None = None
        self._lowering = self._lower_kept()
        self._withdrawn: set[Key] = set()
        self._baseline = "before"  # the runner's file of the model that winners have to beat
        self.report = Report(imported.name, inputs.sizes)
        self._fill_report({}, {}, {})

    def lower(self, tuned: Lookup, disabled: Sequence[str] = ()) -> Lowering:
        """Lowers the model with the plans that `tuned` gives, and without the `disabled` passes."""
        off = self.options.disabled | frozenset(disabled)
        options = dataclasses.replace(self.options, tuned=tuned, database=None, disabled=off)
        return Lowering(self.imported, options)

    @property
    def artifact(self) -> Artifact:
        """The model, compiled with every plan that has been kept."""
        self._artifact = self._artifact or assemble(self._lowering)
        return self._artifact

    def evaluator(self, task: Task, runner: Runner) -> Evaluator:
        """Returns an evaluator that builds and times a task's kernel by itself."""
        calls = partial(task.inputs, model_bytes=self.artifact.weights.nbytes)
        timeout = _MIN_KERNEL_TIMEOUT + 200 * task.seconds / len(task.kernels)
        return Evaluator(task, runner, task.build, calls, timeout)

    def tune(
        self,
        budget: float,
        rpc: str | None = None,
        kit_path: str | None = None,
        notify: OnTrial = lambda task, trial: None,
        is_quick: bool = False,
    ) -> None:
        """Searches for `budget` seconds, stores the results, and updates `artifact` and `report`.

        Where no candidate can run, they are only built and ranked. A search that `is_quick` then
        does nothing, and never questions the plans that were kept earlier.
        """
        if not budget or (is_quick and not self.tasks):
            return
        tuning_records.save(())
        if self.writer:
            self.writer.check_writable()
        with open_runner(rpc) as runner, defer_ctrl_c() as stopped:
            can_measure = kit_path is None and self._profile(runner)
            if is_quick and not can_measure:
                return
            defaults = self._withdraw_beaten(runner) if can_measure and not is_quick else {}
            evaluator_of = partial(self.evaluator, runner=runner)
            scheduler = TaskScheduler(self.tasks, evaluator_of, can_measure, notify)
            scheduler.run(budget, stopped)
            new = {key: x for key, x in scheduler.winners().items() if not self._is_kept(key, x)}
            self._fill_report(scheduler.started, *self._keep_if_faster(runner, new))
            if kit_path is not None:
                write_kit(kit_path, scheduler.started.values())
            elif self.writer and can_measure:
                trials = {key: state.trials for key, state in scheduler.started.items()}
                self._verdicts.commit(self.writer, trials, defaults)
            elif self.writer:
                LOG.warning("the database gets no record, since nothing was measured")

    def _lower_kept(self) -> Lowering:
        is_tuned = any(self.kept(task.key) for task in self._all_tasks)
        return self.lower(self.kept) if is_tuned else self._untuned

    def _is_kept(self, key: Key, trial: TrialResult) -> bool:
        kept = self.kept(key)
        return kept is not None and kept[0].plan == trial.plan

    def _winner_or_kept(self, winners: Winners, key: Key) -> Found:
        winner = winners.get(dataclasses.replace(key, policy=self.policy))
        return (winner, self.policy) if winner else self.kept(key)

    def _times(self, lowering: Lowering, artifact: Artifact, sites: Sequence[float]) -> Times:
        return times_by_task(find_tasks(lowering, self.inputs.sizes, self.policy), artifact, sites)

    def _measure_models(self, runner: Runner, names: list[str], seconds: float) -> Measurement:
        # A stock MetaSchedule record may sum in another order, whatever this tuner's policy is.
        kept = ((task.key, self.kept(task.key)) for task in self._all_tasks)
        keys = [dataclasses.replace(key, policy=x[1]) for key, x in kept if x]
        job = Job(
            models=names,
            calls=self.inputs.write(runner.folder),
            threads=threads_of(self.options.target),
            seconds=seconds,
            tolerance=10 * max(map(tolerance_of, [*keys, *(x.key for x in self.tasks)]), default=0),
            timeout=MODEL_TIMEOUT,
        )
        return runner.run(job)

    def _profile(self, runner: Runner) -> bool:
        """Gives each task its measured time. Returns False if the runner cannot run the model."""
        if isinstance(self.options.target, GpuTarget) and self.options.target.emulated:
            LOG.warning("candidates are not measured: the emulator's times say nothing of a GPU")
            return False
        save_without_ir(self.artifact, runner.folder / "before")
        result = self._measure_models(runner, ["before"], 0.2)
        if result.code and not result.lacks_device and self.inputs.simplify():
            result = self._measure_models(runner, ["before"], 0.2)
        if result.lacks_device and isinstance(runner, Worker):
            LOG.warning("candidates are not measured: %s", result.error)
            return False
        if result.code:
            raise AutotuneError(
                f"the model does not run on the inputs that it is tuned with: {result.error}",
                where=self.imported.name,
                hints="give example_inputs that it accepts; tessera.triage finds other faults",
            )
        times = self._times(self._lowering, self.artifact, result.sites[0])
        for task in self._all_tasks:
            task.seconds = times[task.key]
        self.report.measured = True
        self.report.before = self.report.after = sum(times.values())
        return True

    @property
    def _model_seconds(self) -> float:
        return min(max(_MODEL_SECONDS, 2 * _MIN_MODEL_ROUNDS * self.report.before), 20)

    def _withdraw_beaten(self, runner: Runner) -> Times:
        """Withdraws the kept plans that the default now beats. Returns the defaults' times."""
        defaults: Times = {task.key: task.seconds for task in self._all_tasks}
        if self._lowering is self._untuned:
            return defaults
        artifact = assemble(self._untuned)
        save_without_ir(artifact, runner.folder / "default")
        beaten = {task.key for task in self.tasks if self._verdicts.is_in_use(task)}
        for _ in range(2):  # a plan has to lose twice, so that noise does not withdraw it
            result = self._measure_models(runner, ["before", "default"], self._model_seconds)
            if result.code:
                LOG.warning("the kept plans and the defaults cannot be compared: %s", result.error)
                return defaults
            kept = self._times(self._lowering, self.artifact, result.sites[0])
            defaults = self._times(self._untuned, artifact, result.sites[1])
            if not (beaten := {x for x in beaten if defaults[x] < (1 - MIN_GAIN) * kept[x]}):
                return defaults
        self._verdicts.withdraw(beaten)
        self._withdrawn |= beaten
        self._lowering = self._lower_kept()
        self._artifact = artifact if self._lowering is self._untuned else None
        save_without_ir(self.artifact, runner.folder / "standing")
        self._baseline = "standing"
        for task in self._all_tasks:
            task.seconds = (defaults if task.key in beaten else kept)[task.key]
        self.report.before = self.report.after = sum(x.seconds for x in self._all_tasks)
        return defaults

    def _keep_if_faster(self, runner: Runner, winners: Winners) -> tuple[Times, Times]:
        """Stores the winners if the whole model gains. Returns its times without and with them."""
        for attempt in ("after", "after-again"):
            if not winners:
                break
            lowering = self.lower(partial(self._winner_or_kept, winners))
            artifact = assemble(lowering)
            save_without_ir(artifact, runner.folder / attempt)
            result = self._measure_models(runner, [self._baseline, attempt], self._model_seconds)
            if result.code:
                LOG.warning("no plan is kept, since the tuned model failed: %s", result.error)
                break
            before = self._times(self._lowering, self.artifact, result.sites[0])
            after = self._times(lowering, artifact, result.sites[1])
            faster = {key: x for key, x in winners.items() if after[key] < before[key]}
            if faster != winners and attempt == "after":
                winners = faster  # a plan that wins by itself may lose among the other kernels
            elif result.is_gain(_MIN_MODEL_GAIN):
                self._verdicts.keep(winners)
                self._lowering, self._artifact = lowering, artifact
                self.report.before, self.report.after = sum(before.values()), sum(after.values())
                return before, after
            else:
                break
        return {}, {}

    def _fill_report(self, started: Mapping[Key, TaskState], before: Times, after: Times) -> None:
        rows = [
            Row(
                task.key,
                list(dict.fromkeys(task.kernels)),
                task.where,
                len(task.kernels),
                None if task.space.takes_traces else task.space.size,
                before.get(task.key, task.seconds),
                after.get(task.key, task.seconds),
                started[task.key].trials if task.key in started else [],
                (kept := self.kept(task.key)) and dataclasses.replace(kept[0], note=kept[1]),
                self._obstacles[task.key] or _found_nothing(started.get(task.key)),
                started[task.key].spent if task.key in started else 0.0,
                self._note(task),
            )
            for task in self._all_tasks
        ]
        self.report.rows = sorted(rows, key=lambda row: -row.before)

    def _note(self, task: Task) -> str:
        if task.key in self._withdrawn:
            return "its kept plan was withdrawn, since the default is faster now"
        if self.report.measured and not task.seconds:
            return "did not run on these inputs; give an example that reaches it"
        if not self._obstacles[task.key] and sizes_from_data(task, self.inputs.sizes[0]):
            return f"a size depends on the data, so candidates are timed with it at {TYPICAL_SIZE}"
        return ""
