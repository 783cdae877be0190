"""The tuning driver, which profiles a model, searches, and keeps the plans that make it faster."""

import contextlib
import dataclasses
import signal
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from tessera_tvm.base import tuning_records
from tessera_tvm.base.errors import AutotuneError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tuning_records import Key, Lookup, TrialResult
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.passes.context import Options
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.bundle import write_kit
from tessera_tvm.tuning.evaluator import Evaluator, save_without_ir, threads_of, tolerance_of
from tessera_tvm.tuning.inputs import TuningInputs
from tessera_tvm.tuning.measurement.measure import Job
from tessera_tvm.tuning.measurement.results import Measurement
from tessera_tvm.tuning.measurement.worker import Worker
from tessera_tvm.tuning.report import Report, Row
from tessera_tvm.tuning.runners import Runner, open_runner
from tessera_tvm.tuning.scheduler import OnTrial, TaskScheduler, TaskState
from tessera_tvm.tuning.tasks import Task, find_tasks

MODEL_TIMEOUT = 900.0
_MIN_KERNEL_TIMEOUT = 10.0
_MIN_MODEL_GAIN = 0.005
_MODEL_SECONDS, _MIN_MODEL_ROUNDS = 1.5, 16  # how long the tuned model is timed, at least

Winners = dict[Key, TrialResult]
Times = Mapping[Key | None, float]  # a call's seconds in each task, and under None in other kernels


@contextlib.contextmanager
def _defer_ctrl_c() -> Iterator[Callable[[], bool]]:
    """Delays a first Ctrl-C to the end of the block, and yields a test for whether one came."""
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
        if pressed:  # this also replaces the error into which TVM turns a second Ctrl-C
            raise KeyboardInterrupt


class Tuner:
    """Tunes one model. Under the "fast" `policy`, unlike "stable", plans may reorder reductions."""

    def __init__(
        self, imported: ImportedModel, options: Options, inputs: TuningInputs, policy: str
    ) -> None:
        self.imported, self.options, self.inputs, self.policy = imported, options, inputs, policy
        untuned = self.lower(lambda key: None)
        self.tasks = find_tasks(untuned, inputs.sizes, policy)
        for task in self.tasks:
            task.seconds = estimates.seconds(task) * len(task.kernels)
        is_tuned = any(self._kept(task.key) for task in self.tasks)
        self._lowering = self.lower(self._kept) if is_tuned else untuned
        self._artifact: Artifact | None = None
        self.report = Report(imported.name, inputs.sizes)
        self._fill_report({}, {}, {})

    def lower(self, tuned: Lookup, disabled: Sequence[str] = ()) -> Lowering:
        """Lowers the model with the plans that `tuned` gives, and without the `disabled` passes."""
        all_disabled = self.options.disabled | frozenset(disabled)
        options = dataclasses.replace(self.options, tuned=tuned, disabled=all_disabled)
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
        needs_device: bool = False,
    ) -> None:
        """Searches for `budget` seconds, stores the results, and updates `artifact` and `report`.

        Where no candidate can run, they are only built and ranked, or with `needs_device` skipped.
        """
        if not self.tasks or not budget:
            return
        tuning_records.save(())
        with open_runner(rpc) as runner, _defer_ctrl_c() as stopped:
            can_measure = kit_path is None and self._profile(runner)
            if needs_device and not can_measure:
                return
            evaluator_of = partial(self.evaluator, runner=runner)
            scheduler = TaskScheduler(self.tasks, evaluator_of, can_measure, notify)
            scheduler.run(budget, stopped)
            new = {key: x for key, x in scheduler.winners().items() if not self._is_kept(key, x)}
            self._fill_report(scheduler.started, *self._keep_if_faster(runner, new))
            if kit_path is not None:
                write_kit(kit_path, scheduler.started.values())

    def _kept(self, key: Key) -> tuple[TrialResult, str] | None:
        """Looks up a stored plan under this tuner's policy, or else under the stable one."""
        keys = (dataclasses.replace(key, policy=x) for x in dict.fromkeys((self.policy, "stable")))
        return next(filter(None, map(tuning_records.kept_plan, keys)), None)

    def _is_kept(self, key: Key, trial: TrialResult) -> bool:
        kept = self._kept(key)
        return kept is not None and kept[0].plan == trial.plan

    def _winner_or_kept(self, winners: Winners, key: Key) -> tuple[TrialResult, str] | None:
        winner = winners.get(dataclasses.replace(key, policy=self.policy))
        return (winner, self.policy) if winner else self._kept(key)

    def _times(self, lowering: Lowering, artifact: Artifact, sites: Sequence[float]) -> Times:
        tasks = find_tasks(lowering, self.inputs.sizes, self.policy)
        keys = {kernel: task.key for task in tasks for kernel in task.kernels}
        totals = defaultdict[Key | None, float](float)
        for site, seconds in zip(artifact.sites, sites, strict=True):
            totals[keys.get(site.kernel)] += seconds
        return totals

    def _measure_models(self, runner: Runner, names: list[str], seconds: float) -> Measurement:
        job = Job(
            models=names,
            calls=self.inputs.write(runner.folder),
            threads=threads_of(self.options.target),
            seconds=seconds,
            tolerance=10 * max((tolerance_of(task.key) for task in self.tasks), default=0),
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
        for task in self.tasks:
            task.seconds = times[task.key]
        self.report.measured = True
        self.report.before = self.report.after = sum(times.values())
        return True

    def _keep_if_faster(self, runner: Runner, winners: Winners) -> tuple[Times, Times]:
        """Stores the winners if the whole model gains. Returns its times without and with them."""
        seconds = min(max(_MODEL_SECONDS, 2 * _MIN_MODEL_ROUNDS * self.report.before), 20)
        for attempt in ("after", "after-again"):
            if not winners:
                break
            lowering = self.lower(partial(self._winner_or_kept, winners))
            artifact = assemble(lowering)
            save_without_ir(artifact, runner.folder / attempt)
            result = self._measure_models(runner, ["before", attempt], seconds)
            if result.code:
                LOG.warning("no plan is kept, since the tuned model failed: %s", result.error)
                break
            before = self._times(self._lowering, self.artifact, result.sites[0])
            after = self._times(lowering, artifact, result.sites[1])
            faster = {key: x for key, x in winners.items() if after[key] < before[key]}
            if faster != winners and attempt == "after":
                winners = faster  # a plan that wins by itself may lose among the other kernels
            elif result.is_gain(_MIN_MODEL_GAIN):
                tuning_records.save(tuning_records.TuningRecord(*x) for x in winners.items())
                self._lowering, self._artifact = lowering, artifact
                self.report.before, self.report.after = sum(before.values()), sum(after.values())
                return before, after
            else:
                break
        return {}, {}

    def _fill_report(self, started: Mapping[Key, TaskState], before: Times, after: Times) -> None:
        self.report.rows = [
            Row(
                task.key,
                task.where,
                len(task.kernels),
                task.space.size,
                before.get(task.key, task.seconds),
                after.get(task.key, task.seconds),
                started[task.key].trials if task.key in started else [],
                (kept := self._kept(task.key)) and dataclasses.replace(kept[0], note=kept[1]),
            )
            for task in sorted(self.tasks, key=lambda task: -task.seconds)
        ]
