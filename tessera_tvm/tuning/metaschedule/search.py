"""Proposes the schedules of a TIR kernel with MetaSchedule's `EvolutionarySearch`."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import tvm
import tvm_ffi
from tvm import s_tir
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base import config
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.base.tuning_records import Fields, TrialResult
from tessera_tvm.schedules.common import blocks, traces
from tessera_tvm.tuning.estimates import symbol_values
from tessera_tvm.tuning.measurement.results import fastest_first
from tessera_tvm.tuning.metaschedule.context import describe, new_context
from tessera_tvm.tuning.metaschedule.gpu_tiles import with_tiles
from tessera_tvm.tuning.metaschedule.register_tiling import Variant
from tessera_tvm.tuning.metaschedule.rules import SearchSpace
from tessera_tvm.tuning.tasks import Task

_POPULATION_PER_TRIAL, _GENERATIONS = 2, 2  # replaying a trace costs a tenth of a trial
_WARM_UP = 16  # the measurements that the cost model needs before it is asked
_LAYOUTS, _DEPTHS = range(3), (0, 12, 32)  # of `RegisterTiling`'s variants
_SEED_TILES, _MOST_SEEDS = 8, 48  # for each variant, and in all
_POOR = 1.3  # a variant that is this much slower than the best trial gets no more seeds
_MOST_RESUMED = 128  # stored trials that the cost model learns from again
_ATTEMPTS = 3  # rounds without a new candidate, after which the search ends
_AT_ROOT, _IN_TASK = -1, 0  # decisions on where a producer is computed


def _as_json(trace: s_tir.Trace) -> str:
    return traces.as_json(trace.simplified(False))


class TraceSearch:
    """Searches for a kernel's best trace at the task's first set of sizes.

    The first candidates are the untraced plans and tiles that are derived from the target.
    The best measured ones then join each population, and the cost model learns from them all.
    """

    def __init__(self, task: Task, earlier: Sequence[TrialResult], batch: int) -> None:
        self.task, self.batch, self.values = task, batch, symbol_values(task)
        self.function = traces.specialized(task.function, self.values)
        self.trials = {x.identity: x for x in earlier if x.measured and self._is_ours(x.plan)}
        self.seen = {*self.trials, TrialResult(task.default).identity}
        self.database = ms.database.MemoryDatabase()
        self.cost_model = ms.cost_model.XGBModel(
            config=ms.cost_model.xgb_model.XGBConfig(max_depth=6, eta=0.3, gamma=0.003),
            num_warmup_samples=_WARM_UP,
            early_stopping_rounds=3,
            verbose_eval=0,
            num_tuning_cores=1,
        )
        self._schedules: dict[str, s_tir.Schedule] = {}  # of the plans that await their trials
        self._modules: set[int] = set()  # hashes, since several traces may give one program
        self._ratios: dict[int, float] = {}  # by those hashes
        self._seeds: Iterator[s_tir.Schedule] = iter(())
        knobs = (task.default | {name: x} for name, xs in task.space.knobs.items() for x in xs)
        estimated = [x.plan for x in earlier if not x.measured and self._is_ours(x.plan)]
        self._waiting = [*knobs, *estimated[:batch]]
        self.context: ms.TuneContext | None = None
        try:
            with tvm.transform.PassContext():
                self._start(seed=len(earlier) + 1)
        except traces.TVM_ERRORS as error:
            self.context = None
            LOG.warning("MetaSchedule cannot schedule %s: %s", task.key, _first_line(error))

    def propose(self) -> list[Fields]:
        """Returns a batch of new plans, or none once the search finds no more."""
        plans, self._waiting = [*filter(self._is_new, self._waiting)], []
        wanted = len(plans) + self.batch
        with tvm.transform.PassContext():
            for attempt in range(_ATTEMPTS + 1):
                try:
                    new = self._plans(self._evolve() if attempt else self._seeds)
                    plans += itertools.islice(new, wanted - len(plans))
                except traces.TVM_ERRORS as error:
                    LOG.debug("MetaSchedule failed on %s: %s", self.task.key, error)
                if len(plans) > wanted - self.batch:
                    break
        return plans

    def update(self, trials: Sequence[TrialResult]) -> None:
        """Learns from the measurements of plans that were proposed."""
        self.trials |= {trial.identity: trial for trial in trials}
        with tvm.transform.PassContext():
            self._learn(trials)

    def _start(self, seed: int) -> None:
        task, target = self.task, self.task.options.target
        space = SearchSpace(self.function, target, task.key.policy != "stable", seed)
        strategy = ms.search_strategy.EvolutionarySearch(
            population_size=_POPULATION_PER_TRIAL * self.batch,
            init_measured_ratio=0.7,
            init_min_unmeasured=1,
            max_fail_count=10,
            genetic_num_iters=_GENERATIONS,
            genetic_max_fail_count=4,
            eps_greedy=0.15,
        )
        threads = min(config.usable_cores(), 8)
        self.context = context = new_context(
            space.module, describe(target), space.generator, strategy, threads, seed
        )
        designs = space.stock_designs()
        for layout, depth in itertools.product(_LAYOUTS, _DEPTHS[:2]):
            designs += space.register_tiled(Variant(layout, 0, depth))
        context.pre_tuning(1 << 30, self.batch, designs, self.database, self.cost_model)
        is_gpu = isinstance(target, GpuTarget)
        seeds = _gpu_seeds(space, designs[0]) if is_gpu else self._cpu_seeds(space)
        self._seeds = itertools.islice(seeds, _MOST_SEEDS)
        best = fastest_first(self.trials.values())
        half, step = _MOST_RESUMED // 2, len(best) // _MOST_RESUMED * 2 + 1
        self._learn([*best[:half], *best[half::step]])

    def _cpu_seeds(self, space: SearchSpace) -> Iterator[s_tir.Schedule]:
        """Yields the best register tiles, with their producers computed first and in each task."""
        tried = defaultdict[tuple[int, int], list[int]](list)  # the programs of each variant
        for tile, depth, layout in itertools.product(range(_SEED_TILES), _DEPTHS, _LAYOUTS):
            ratios = [self._ratios[x] for x in tried[layout, depth] if x in self._ratios]
            if tile > 1 and ratios and min(ratios) > _POOR * min(self._ratios.values()):
                continue
            designs = space.register_tiled(Variant(layout, tile, depth))
            for design, place in itertools.product(designs, (_AT_ROOT, _IN_TASK)):
                if schedule := space.finished(_with_producers_at(design.trace, place)):
                    tried[layout, depth].append(program := _program_hash(schedule))
                    if program not in self._modules:
                        yield schedule

    def _evolve(self) -> list[s_tir.Schedule]:
        candidates = self.context.generate_measure_candidates() if self.context else None
        return [candidate.sch for candidate in candidates or ()]

    def _plans(
        self, schedules: Iterator[s_tir.Schedule] | list[s_tir.Schedule]
    ) -> Iterator[Fields]:
        for schedule in schedules:
            if (program := _program_hash(schedule)) not in self._modules:
                self._modules.add(program)
                trace = traces.joined({self.values: _as_json(schedule.trace)})
                if self._is_new(plan := self.task.default | {"trace": trace}):
                    self._schedules[TrialResult(plan).identity] = schedule
                    yield plan

    def _is_new(self, plan: Fields) -> bool:
        is_new = (identity := TrialResult(plan).identity) not in self.seen
        self.seen.add(identity)
        return is_new

    def _is_ours(self, plan: Fields) -> bool:
        """Tells whether a stored plan is one that this search could have proposed."""
        try:
            own_sizes = set(traces.by_sizes(plan.get("trace", ""))) <= {self.values}
        except (ValueError, AttributeError):
            return False
        return own_sizes and self.task.space.plan(plan | {"trace": ""}) is not None

    def _learn(self, trials: Sequence[TrialResult]) -> None:
        if self.context is None:
            return
        workload = self.database.commit_workload(self.context.mod)
        candidates, results = [], []
        for trial in (x for x in trials if x.plan.get("trace")):
            try:
                schedule = self._schedules.pop(trial.identity, None) or blocks.replay(
                    self.context.mod["main"], traces.by_sizes(trial.plan["trace"])[self.values]
                )
            except traces.TVM_ERRORS:  # the record is stale
                del self.trials[trial.identity]
                continue
            self._modules.add(program := _program_hash(schedule))
            self._ratios[program] = trial.ratio or math.inf
            seconds = [trial.ratio] if trial.ratio else None
            candidates.append(ms.MeasureCandidate(schedule, []))
            results.append(ms.runner.RunnerResult(seconds, None))
            if seconds:
                record = ms.database.TuningRecord(schedule.trace, workload, seconds)
                self.database.commit_tuning_record(record)
        try:
            self.cost_model.update(self.context, candidates, results)
        except traces.TVM_ERRORS as error:  # a failed candidate may have no features either
            LOG.debug("the cost model cannot learn from %s: %s", self.task.key, error)


def _with_producers_at(trace: s_tir.Trace, loop: int) -> s_tir.Trace:
    for step in (x for x in trace.insts if x.kind.name == "SampleComputeLocation"):
        trace = trace.with_decision(step, loop, remove_postproc=True)
    return trace


def _gpu_seeds(space: SearchSpace, design: s_tir.Schedule) -> Iterator[s_tir.Schedule]:
    for depth, work, threads in itertools.product((16, 32), (4, 2, 1), (256, 128)):
        if schedule := space.finished(with_tiles(design.trace, threads, work, depth)):
            yield schedule


def _program_hash(schedule: s_tir.Schedule) -> int:
    return int(tvm_ffi.structural_hash(schedule.mod["main"]))


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:200]
