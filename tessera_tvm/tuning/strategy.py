"""MetaSchedule's search strategy and cost model, over plans.

A candidate is a plan, not a trace: a trace cannot change how a weight is packed. Kernels that have
no family do take traces, from MetaSchedule's generic rules, as one field of their plan.
"""

from __future__ import annotations

import json
import logging
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.base.tuning_records import Fields, TrialResult
from tessera_tvm.schedules.plan import fields_of
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.tasks import Task

_POOL, _PARENTS = 64, 4
_WARM_UP = 12  # measurements, before the learned model is asked
_PLAN = "plan"
_LOG = logging.getLogger("tessera_tvm.meta_schedule")
_LOG.setLevel(logging.ERROR)


def _module(**attrs: str) -> Any:
    return tvm.IRModule({}, attrs=attrs)


def as_candidate(plan: Fields) -> Any:
    return ms.MeasureCandidate(s_tir.Schedule(_module(**{_PLAN: json.dumps(plan)})), [])


def plan_in(module: Any) -> Fields:
    return dict(json.loads(module.attrs[_PLAN]))


def _context(
    module: Any, target: Any = None, space: Any = None, strategy: Any = None, seed: int = 1
) -> Any:
    """`TuneContext`'s own constructor imports TVM's tensor intrinsics, which takes a minute."""
    context = ms.TuneContext.__new__(ms.TuneContext)
    logger = ms.logging.get_logging_func(_LOG)
    arguments = module, target, space, strategy, "task", 1, seed, logger
    context.__init_handle_by_constructor__(ms._ffi_api.TuneContext, *arguments)
    ms._ffi_api.TuneContextInitialize(context)
    return context


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    """The logarithms of a plan's fields, of their products in pairs, and of its task's size."""

    def extract_from(self, context: Any, candidates: Any) -> list[Any]:
        rows = []
        for candidate in candidates:
            plan = plan_in(candidate.sch.mod)
            own = [math.log2(x + 0.5) for _, x in sorted(plan.items()) if isinstance(x, int)]
            pairs = [a + b for n, a in enumerate(own) for b in own[:n]]
            rows.append([*own, *pairs, *json.loads(context.mod.attrs["size"])])
        return [tvm.runtime.tensor(np.array([row], np.float32)) for row in rows]


def new_cost_model() -> Any:
    """For the tasks of one family."""
    return ms.cost_model.XGBModel(
        extractor=_Features(),
        config=ms.cost_model.xgb_model.XGBConfig(max_depth=5, eta=0.3, min_child_weight=1),
        num_warmup_samples=_WARM_UP,
        early_stopping_rounds=2,
        verbose_eval=0,
        num_tuning_cores=1,
    )


def _generic_traces(task: Task, seed: int) -> Iterator[str]:
    target, rules = task.options.target, ms.schedule_rule
    if isinstance(target, CpuTarget):
        described = tvm.target.Target(dict(target.llvm.export()) | {"num-cores": target.cores})
        reordering = (rules.AddRFactor,) if task.key.policy == "stable" else ()
        left_out = (rules.ParallelizeVectorizeUnroll, *reordering)
        chosen = [x for x in ms.ScheduleRule.create("llvm") if not isinstance(x, left_out)]
        # The stock rule unrolls up to 512 steps of 64 lanes, on which LLVM can spend minutes.
        chosen.insert(-1, rules.ParallelizeVectorizeUnroll(16, 2 * target.lanes(), [0, 16], True))
        after = [
            x for x in ms.Postproc.create("llvm") if not isinstance(x, ms.postproc.RewriteLayout)
        ]
    else:
        described = tvm.target.Target(
            {"kind": "cuda", "arch": "sm_80", "max_threads_per_block": 512}
        )
        chosen = [rules.AutoInline(False, True, True, False, False, False)]
        chosen.append(rules.AutoBind(1 << 16, [target.warp << n for n in range(4)]))
        after = [ms.postproc.DisallowDynamicLoop(), ms.postproc.RewriteUnboundBlock(1 << 16)]
    space = ms.space_generator.PostOrderApply(sch_rules=chosen, postprocs=after, mutator_probs={})
    module = tvm.IRModule({"main": task.function.with_attr("global_symbol", "main")})
    context = _context(module, described, space, ms.search_strategy.ReplayTrace(), seed)
    context.pre_tuning(1 << 20, 1, context.generate_design_space())
    while candidates := context.generate_measure_candidates():
        yield json.dumps(candidates[0].sch.trace.as_json(), default=lambda x: x.value)
        context.notify_runner_results(candidates, [ms.runner.RunnerResult([1.0], None)])


@derived_object
class Evolution(ms.search_strategy.PySearchStrategy):
    """Mutates and crosses the best plans so far, and lets a cost model pick those to measure."""

    def __init__(
        self, task: Task, earlier: Sequence[TrialResult], cost_model: Any, batch: int
    ) -> None:
        self.task, self.cost_model, self.batch = task, cost_model, batch
        self.default = fields_of(task.space.default)
        self.trials = {x.identity: x for x in earlier if x.measured and task.space.plan(x.plan)}
        self.seen = {*self.trials, TrialResult(self.default).identity}
        self.random = random.Random(f"{task.key} {len(earlier)}")
        size = [math.log2(1 + x) for x in (estimates.flops(task), estimates.least_bytes(task))]
        self.context = _context(_module(key=str(task.key), size=json.dumps(size)))
        self.traces = _generic_traces(task, len(earlier) + 1) if task.space.takes_traces else None
        ranked = sorted(
            (x for x in earlier if not x.measured and x.ratio), key=lambda x: x.ratio or 1
        )
        self.seeds = [*self._defaults_by_width(), *(x.plan for x in ranked[:batch])]
        self._learn([TrialResult(self.default, 1.0), *self.trials.values()])

    def _defaults_by_width(self) -> list[Fields]:
        """The cost model's choice for each way to pack, since most other fields depend on that."""
        task = self.task
        widths = (n for n in task.space.knobs.get("vectors", ()) if n > 1)
        nearest = sorted(widths, key=lambda n: abs(n - self.default["vectors"]))[:4]
        anchors = (task.for_width(n).anchor for n in nearest)
        return [fields_of(task.implementation.choose(x, task.options.target)) for x in anchors]

    def _learn(self, trials: Sequence[TrialResult]) -> None:
        results = [ms.runner.RunnerResult([x.ratio] if x.ratio else None, None) for x in trials]
        self.cost_model.update(self.context, [as_candidate(x.plan) for x in trials], results)

    def _near(self, name: str, value: Any) -> Any:
        values = [x for x in self.task.space.knobs[name] if x != value] or [value]
        if isinstance(value, str):
            return self.random.choice(values)
        # As likely to double as to halve, and rarely much further.
        weights = [
            math.exp(-1.5 * abs(math.log((x + 0.5) / (value + 0.5)))) / (x + 0.5) for x in values
        ]
        return self.random.choices(values, weights)[0]

    def _child(self, parents: list[Fields]) -> Fields:
        rank = min(int(self.random.expovariate(0.8)), len(parents) - 1)
        child, other = dict(parents[rank]), self.random.choice(parents)
        names = [
            name for name, values in self.task.space.knobs.items() if list(values) != [child[name]]
        ]
        for name in self.random.sample(
            names, min(self.random.choice((1, 1, 2, 2, 3, 4)), len(names))
        ):
            crosses = other[name] != child[name] and self.random.random() < 0.3
            child[name] = other[name] if crosses else self._near(name, child[name])
        return child

    def _is_new(self, plan: Fields) -> bool:
        return (
            TrialResult(plan).identity not in self.seen and self.task.space.plan(plan) is not None
        )

    def _ranked(self) -> list[Fields]:
        space, known = self.task.space, [TrialResult(self.default, 1.0), *self.trials.values()]
        best = sorted((x for x in known if x.ratio), key=lambda x: x.ratio or 1)[:_PARENTS]
        pool: dict[str, Fields] = {}
        for _ in range(self.batch * 2 if self.traces else _POOL * 20):
            child = self._child([x.plan for x in best])
            if self.traces and (trace := next(self.traces, None)):
                child = self.default | {"trace": trace} if self.random.random() < 0.8 else child
            if self._is_new(child):
                pool[TrialResult(child).identity] = child
            if len(pool) >= _POOL:
                break
        plans = list(pool.values())
        if plans and self.cost_model.data_size >= _WARM_UP and not self.traces:
            scores = self.cost_model.predict(self.context, [as_candidate(x) for x in plans])
            return [plans[n] for n in np.argsort(-scores, kind="stable")]
        return sorted(plans, key=space.estimate)

    def generate_measure_candidates(self) -> list[Any] | None:
        """None once the neighbourhood of the best plans is used up."""
        self.seeds = list(
            {TrialResult(x).identity: x for x in self.seeds if self._is_new(x)}.values()
        )
        chosen = self.seeds[: self.batch - 1]
        self.seen |= {TrialResult(x).identity for x in chosen}
        ranked = self._ranked()
        if len(ranked) > self.batch:  # one that the models would not pick, for them to learn from
            ranked.insert(self.batch - 1, ranked.pop(self.random.randrange(len(ranked))))
        chosen += ranked[: self.batch - len(chosen)]
        self.seen |= {TrialResult(x).identity for x in chosen}
        return [as_candidate(plan) for plan in chosen] or None

    def notify_runner_results(self, candidates: Any, results: Any) -> None:
        trials = [
            TrialResult(
                plan_in(x.sch.mod),
                float(y.run_secs[0]) if y.run_secs else None,
                note=str(y.error_msg or ""),
            )
            for x, y in zip(candidates, results, strict=True)
        ]
        self.trials |= {trial.identity: trial for trial in trials}
        self._learn(trials)
