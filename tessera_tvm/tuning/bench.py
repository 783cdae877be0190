"""Where one task's candidates are built and measured."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule.runner.local_runner import LocalRunnerFuture

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult
from tessera_tvm.schedules.plan import fields_of
from tessera_tvm.tuning.building import Builder
from tessera_tvm.tuning.measurement import judging
from tessera_tvm.tuning.measurement.measure import Job
from tessera_tvm.tuning.strategy import as_candidate
from tessera_tvm.tuning.tasks import Task

# What reordering may change, relative to an output's largest value.
_TOLERANCES = {"float64": 1e-12, "float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}
_LEAST_TIMEOUT = 10.0


class Machine(Protocol):
    """A `Worker` or a `Remote`."""

    folder: Path

    def run(self, job: Job) -> dict[str, Any]: ...

    def close(self) -> None: ...


def tolerance_of(key: Key) -> float:
    rounded = "float16" if "/tf32" in key.arch and key.dtype == "float32" else key.dtype
    return 0.0 if key.policy == "stable" else _TOLERANCES.get(rounded, _TOLERANCES["float32"])


def new_job(models: Sequence[Path], calls: Any, target: Target, **rest: float) -> Job:
    threads = target.cores if isinstance(target, CpuTarget) else 1
    return {"models": [path.name for path in models], "calls": calls, "threads": threads, **rest}


@derived_object
class _Runner(ms.runner.PyRunner):
    """MetaSchedule's runner, which checks before it times. Its times are ratios to the default."""

    def __init__(self, bench: Bench) -> None:
        self.bench = bench

    def run(self, inputs: Any) -> list[Any]:
        plans = [self.bench.plans[str(x.artifact_path)] for x in inputs]
        trials = [judging.trial_of(plan, self.bench.measure(plan)) for plan in plans]
        return [LocalRunnerFuture([x.ratio] if x.ratio else None, x.note or None) for x in trials]


class Bench:
    def __init__(self, task: Task, machine: Machine, model_bytes: int) -> None:
        self.task, self.machine, self._model_bytes = task, machine, model_bytes
        self.default = fields_of(task.space.default)
        self.builder, self.plans = Builder(task, machine.folder), dict[str, Fields]()
        self.lost: Exception | None = None

    def build(self, plans: Sequence[Fields]) -> list[str]:
        """What went wrong with each. The default is built along with the first."""
        wanted = [*plans, *([] if self.plans else [self.default])]
        target = self.task.options.target.llvm
        built = self.builder.build(
            [ms.builder.BuilderInput(as_candidate(x).sch.mod, target) for x in wanted]
        )
        self.plans |= {str(x.artifact_path): plan for x, plan in zip(built, wanted, strict=True)}
        return [str(x.error_msg or "") for x in built[: len(plans)]]

    def job(self, plan: Fields, seconds: float = judging.SECONDS) -> Job:
        task = self.task
        return new_job(
            [self.builder.file_of(x) for x in (self.default, plan)],
            task.inputs(plan, self._model_bytes),
            task.options.target,
            seconds=seconds,
            tolerance=tolerance_of(task.key),
            timeout=_LEAST_TIMEOUT + 200 * task.seconds / len(task.kernels),
        )

    def measure(self, plan: Fields, seconds: float = judging.SECONDS) -> dict[str, Any]:
        try:
            return self.machine.run(self.job(plan, seconds))
        except Exception as error:
            self.lost = error  # TVM passes on only a copy of its text
            raise

    def measure_again(self, trial: TrialResult) -> dict[str, Any]:
        return self.measure(trial.plan, judging.SECONDS_AGAIN)

    def results(self, plans: Sequence[Fields]) -> list[Any]:
        """Build, check and time plans, for `notify_runner_results`."""
        problems = self.build(plans)
        paths = [
            str(self.builder.file_of(x)) for x, bad in zip(plans, problems, strict=True) if not bad
        ]
        try:
            futures = iter(_Runner(self).run([ms.runner.RunnerInput(x, "cpu", []) for x in paths]))
        except Exception as copy:
            raise self.lost or copy from None
        return [ms.runner.RunnerResult(None, x) if x else next(futures).result() for x in problems]
