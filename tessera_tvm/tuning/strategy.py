"""Proposes candidate plans by evolutionary search, ranked by MetaSchedule's XGBoost model.

A candidate is a plan rather than a schedule trace, since a trace cannot change how a weight is
packed. A kernel that arrives as TIR does take traces, from the search in `metaschedule/`.
"""

import json
import math
import random
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base.tuning_records import Fields, TrialResult
from tessera_tvm.schedules.plan import fields_of
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.measurement.results import fastest_first
from tessera_tvm.tuning.metaschedule.context import new_context
from tessera_tvm.tuning.tasks import Task

_POOL, _PARENTS = 64, 4  # each round ranks this many new plans, bred from this many of the best
_WARM_UP = 12  # the measurements that the learned model needs before it is asked

CostModel: TypeAlias = ms.cost_model.XGBModel


def _as_candidate(plan: Fields) -> ms.MeasureCandidate:
    """Wraps a plan for MetaSchedule, as an attribute of an empty module."""
    module = tvm.IRModule({}, attrs={"plan": json.dumps(plan)})
    return ms.MeasureCandidate(s_tir.Schedule(module), [])


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):
    """Gives the logarithms of a plan's fields, of their pairwise products and of the task size."""

    def extract_from(
        self, context: ms.TuneContext, candidates: Sequence[ms.MeasureCandidate]
    ) -> list[tvm.runtime.Tensor]:
        rows = []
        for candidate in candidates:
            plan = json.loads(candidate.sch.mod.attrs["plan"])
            own = [math.log2(x + 0.5) for _, x in sorted(plan.items()) if isinstance(x, int)]
            pairs = [a + b for n, a in enumerate(own) for b in own[:n]]
            rows.append([*own, *pairs, *json.loads(context.mod.attrs["size"])])
        return [tvm.runtime.tensor(np.array([row], np.float32)) for row in rows]


def new_cost_model() -> CostModel:
    """Returns an untrained cost model, which the tasks of one kernel family can share."""
    return ms.cost_model.XGBModel(
        extractor=_Features(),
        config=ms.cost_model.xgb_model.XGBConfig(max_depth=5, eta=0.3, min_child_weight=1),
        num_warmup_samples=_WARM_UP,
        early_stopping_rounds=2,
        verbose_eval=0,
        num_tuning_cores=1,
    )


class EvolutionarySearch:
    """Mutates and crosses the best plans so far, and lets a cost model pick those to measure."""

    def __init__(
        self, task: Task, earlier: Sequence[TrialResult], cost_model: CostModel, batch: int
    ) -> None:
        self.task, self.cost_model, self.batch = task, cost_model, batch
        self.default = TrialResult(task.default, 1.0)
        self.trials = {x.identity: x for x in earlier if x.measured and task.space.plan(x.plan)}
        self.seen = {*self.trials, self.default.identity}
        self.random = random.Random(f"{task.key} {len(earlier)}")
        size = [math.log2(1 + x) for x in (estimates.flops(task), estimates.tensor_bytes(task))]
        attributes = {"key": str(task.key), "size": json.dumps(size)}
        self.context = new_context(tvm.IRModule({}, attrs=attributes))
        estimated = fastest_first(x for x in earlier if not x.measured)
        self.seeds = [*self._defaults_by_width(), *(x.plan for x in estimated[:batch])]
        self._train([self.default, *self.trials.values()])

    def propose(self) -> list[Fields]:
        """Returns a batch of new plans, or none once all near the best ones have been tried."""
        self.seeds = list(self._unseen(self.seeds).values())
        chosen = self.seeds[: self.batch - 1]
        self.seen |= {TrialResult(x).identity for x in chosen}
        ranked = self._ranked_children()
        if len(ranked) > self.batch:  # one random plan lets the cost model learn of other regions
            ranked.insert(self.batch - 1, ranked.pop(self.random.randrange(len(ranked))))
        chosen += ranked[: self.batch - len(chosen)]
        self.seen |= {TrialResult(x).identity for x in chosen}
        return chosen

    def update(self, trials: Sequence[TrialResult]) -> None:
        """Learns from the measurements of plans that were proposed."""
        self.trials |= {trial.identity: trial for trial in trials}
        self._train(trials)

    def _defaults_by_width(self) -> list[Fields]:
        """Returns the default plan for each nearby panel width, on which most fields depend."""
        task = self.task
        widths = (n for n in task.space.knobs.get("vectors", ()) if n > 1)
        nearest = sorted(widths, key=lambda n: abs(n - task.default["vectors"]))[:4]
        anchors = (task.repacked(n).anchor for n in nearest)
        return [fields_of(task.implementation.choose(x, task.options.target)) for x in anchors]

    def _train(self, trials: Sequence[TrialResult]) -> None:
        results = [ms.runner.RunnerResult([x.ratio] if x.ratio else None, None) for x in trials]
        self.cost_model.update(self.context, [_as_candidate(x.plan) for x in trials], results)

    def _mutate(self, name: str, value: int | str) -> object:
        values: list[object] = [x for x in self.task.space.knobs[name] if x != value] or [value]
        if isinstance(value, str):
            return self.random.choice(values)
        # A number is as likely to double as to halve, and rarely moves much further.
        sizes = np.array(values, float) + 0.5
        weights = np.exp(-1.5 * np.abs(np.log(sizes / (value + 0.5)))) / sizes
        return self.random.choices(values, weights.tolist())[0]

    def _child(self, parents: list[Fields]) -> Fields:
        """Copies a parent, most likely the best, and mutates or crosses over a few fields."""
        rank = min(int(self.random.expovariate(0.8)), len(parents) - 1)
        child, other = dict(parents[rank]), self.random.choice(parents)
        knobs = self.task.space.knobs
        names = [name for name, values in knobs.items() if list(values) != [child[name]]]
        count = min(self.random.choice((1, 1, 2, 2, 3, 4)), len(names))
        for name in self.random.sample(names, count):
            crosses = other[name] != child[name] and self.random.random() < 0.3
            child[name] = other[name] if crosses else self._mutate(name, child[name])
        return child

    def _unseen(self, plans: Sequence[Fields]) -> dict[str, Fields]:
        """Returns those plans that are valid and were not yet proposed, by their identity."""
        pairs = ((TrialResult(plan).identity, plan) for plan in plans)
        return {name: x for name, x in pairs if name not in self.seen and self.task.space.plan(x)}

    def _ranked_children(self) -> list[Fields]:
        parents = [x.plan for x in fastest_first([self.default, *self.trials.values()])[:_PARENTS]]
        pool: dict[str, Fields] = {}
        for _ in range(_POOL * 20):
            pool |= self._unseen([self._child(parents)])
            if len(pool) >= _POOL:
                break
        plans = list(pool.values())
        if plans and self.cost_model.data_size >= _WARM_UP:
            scores = self.cost_model.predict(self.context, [_as_candidate(x) for x in plans])
            return [plans[n] for n in np.argsort(-scores, kind="stable")]
        return sorted(plans, key=self.task.space.estimate)
