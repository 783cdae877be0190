"""Builds, checks and times the candidate plans of one task.

MetaSchedule's own builder and runner are not used. They start new interpreters for every batch,
whose imports take longer than our builds, and they never check a candidate's output.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tessera_tvm.base import config, isolation, progress
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult
from tessera_tvm.codegen.link import compile_runtime
from tessera_tvm.runtime import container
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.tuning.baseline import Baseline
from tessera_tvm.tuning.measurement.measure import Calls, Job
from tessera_tvm.tuning.measurement.results import SECONDS, Measurement
from tessera_tvm.tuning.runners import Runner
from tessera_tvm.tuning.tasks import Task

# The error that a reordered reduction may have, relative to an output's largest value.
_TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_BUILD_LIMITS = isolation.Limits(seconds=60, memory=None)
_TRACE_BUILD_LIMITS = isolation.Limits(seconds=20, memory=None)  # a longer one is over-unrolled
_file_numbers = itertools.count()


def tolerance_of(key: Key) -> float:
    rounded = "float16" if "/tf32" in key.arch and key.dtype == "float32" else key.dtype
    return 0.0 if key.policy == "stable" else _TOLERANCES.get(rounded, _TOLERANCES["float32"])


def threads_of(target: Target) -> int:
    return target.cores if isinstance(target, CpuTarget) else 1


def save_without_ir(artifact: Artifact, path: Path) -> None:
    container.write(dataclasses.replace(artifact, ir=lambda level: ""), path)


class Evaluation(NamedTuple):
    trial: TrialResult
    measurement: Measurement | None = None  # None if the candidate was not run


@dataclasses.dataclass
class Evaluator:
    """Compares plans with a task's default, in its kernel alone or in a model that contains it."""

    task: Task
    runner: Runner
    compile: Callable[[Fields], Artifact]
    calls: Callable[[Fields], Calls]  # gives the inputs on which to compare a plan with the default
    timeout: float  # for each candidate's job, in seconds
    baseline: Baseline | None = None  # what plans are compared with, if not always the default
    _files: dict[str, str] = dataclasses.field(default_factory=dict)  # by the plan's identity

    def evaluate(
        self, plans: Sequence[Fields], measure: bool, seconds: float = SECONDS
    ) -> list[Evaluation]:
        """Builds each plan, and then either checks and times it, or only estimates its time."""
        evaluations = []
        for plan, error in zip(plans, self.build(plans), strict=True):
            if error or not measure:
                ratio = None if error else self.task.space.estimate(plan)
                evaluations.append(Evaluation(TrialResult(plan, ratio, measure, error)))
            else:
                evaluations.append(self._compare(plan, seconds))
        return evaluations

    def build(self, plans: Sequence[Fields]) -> list[str]:
        """Builds the plans and the default in child processes. Returns each plan's error, or ""."""
        compile_runtime(self.task.options.target.triple)  # once, rather than in every child
        wanted = {self._file(plan): plan for plan in (*plans, self.task.default)}
        missing = [name for name in wanted if not (self.runner.folder / name).exists()]
        builds = [partial(self._build_in_child, wanted[name], name) for name in missing]
        limits = _TRACE_BUILD_LIMITS if self.baseline else _BUILD_LIMITS
        outcomes = isolation.isolated_many(builds, limits, config.usable_cores())
        errors = {name: _build_error(x) for name, x in zip(missing, outcomes, strict=True)}
        return [errors.get(self._file(plan), "") for plan in plans]

    def job(self, plan: Fields, seconds: float = SECONDS) -> Job:
        baseline = self.baseline.plan if self.baseline else self.task.default
        return Job(
            models=[self._file(baseline), self._file(plan)],
            calls=self.calls(plan),
            threads=threads_of(self.task.options.target),
            seconds=seconds,
            tolerance=tolerance_of(self.task.key),
            timeout=self.timeout,
        )

    def measure(self, plan: Fields, seconds: float = SECONDS) -> Measurement:
        """Checks and times a plan that has been built."""
        return self.runner.run(self.job(plan, seconds))

    def _compare(self, plan: Fields, seconds: float) -> Evaluation:
        measurement = self.measure(plan, seconds)
        if self.baseline is None or measurement.code:
            return Evaluation(measurement.trial(plan), measurement)
        if self.baseline.was_disturbed(measurement):
            measurement = self.measure(plan, seconds)
        trial = self.baseline.trial(plan, measurement)
        if self.baseline.plan is plan:  # beside a slow baseline, it ran with cold caches
            trial = self.baseline.trial(plan, measurement := self.measure(plan, seconds))
        return Evaluation(trial, measurement)

    def _file(self, plan: Fields) -> str:
        name = f"candidate-{next(_file_numbers)}.tessera"
        return self._files.setdefault(TrialResult(plan).identity, name)

    def _build_in_child(self, plan: Fields, name: str) -> str:
        try:
            with progress.listen(lambda *_: None):
                save_without_ir(self.compile(plan), self.runner.folder / name)
        except TesseraError as error:
            return f"{error.code}: {error.message}"
        except Exception as error:  # whatever a candidate breaks goes into its trial's note
            return f"E_UNKNOWN: {type(error).__name__}: {error}"
        return ""


def _build_error(outcome: isolation.Outcome) -> str:
    crash = f"E_CRASH: its build crashed or hung ({outcome.death})"
    return crash if outcome.death else outcome.value[:500]
