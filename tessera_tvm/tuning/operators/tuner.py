"""Tunes a model of one operator, on the user's candidates and by the user's objectives."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from functools import partial

from tessera_tvm.base import tuning_records
from tessera_tvm.base.errors import AutotuneError, OptionError
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.options import check_options
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.evaluator import Evaluation, Evaluator
from tessera_tvm.tuning.inputs import TuningInputs
from tessera_tvm.tuning.measurement.results import FINAL_SECONDS
from tessera_tvm.tuning.operators import models
from tessera_tvm.tuning.operators.specs import COMPARISONS, Candidate, Plan
from tessera_tvm.tuning.runners import Runner, open_runner
from tessera_tvm.tuning.strategy import EvolutionarySearch, new_cost_model
from tessera_tvm.tuning.tuner import MODEL_TIMEOUT, Tuner

_SHORT_LIST = 6  # how many candidates are built, except in "measured" mode
_PROPOSALS = 12  # how many plans to try beside the default, if the user gives no candidates
_TIE = 1.02  # objectives this close count as equal, and the next objective decides

Config = Mapping[str, object]  # one value for each name in the user's `candidates`


def _is_fused(config: Config) -> bool:
    return bool(config.get("fuse_bias", True))


class OperatorTuner(Tuner):
    """A tuner with one task. It times the whole model, where a bias may be a separate kernel."""

    def __init__(self, request: Plan) -> None:
        self.request, signature = request, request.signature
        options = check_options(signature.arch, opt_level=2)
        check_toolchain(options.target)
        model = models.model_of(signature, "fuse_bias" in request.candidates)
        policy = "stable" if request.deterministic else signature.policy
        super().__init__(model, options, TuningInputs(model.signature), policy)
        task = max(self.tasks, key=lambda x: (not x.is_pointwise, estimates.seconds(x)))
        mesh = ",".join(f"{axis}={count}" for axis, count in signature.mesh)
        self.task = dataclasses.replace(task, key=dataclasses.replace(task.key, mesh=mesh))

    def rank(self, mode: str) -> list[Candidate]:
        """Returns the candidates that meet the constraints, best first, and stores a winner."""
        tuning_records.save(())
        estimated = self._sorted([self._candidate(*pair) for pair in self._plans()])
        if not estimated:
            raise self._space_empty("none fits the registers, the memory and the policy")
        estimated.sort(key=lambda x: not self._meets_constraints(x))
        chosen = estimated if mode == "measured" else estimated[:_SHORT_LIST]
        with open_runner() as runner:
            evaluated = list(self._evaluate(runner, chosen, mode))
        first = evaluated[0][1].trial
        if not any(x.trial.ratio or x.measurement for _, x in evaluated):
            raise self._space_empty(f"none builds: {first.note}")
        working = [candidate for candidate, x in evaluated if x.trial.ratio]
        if not working:
            raise self._not_measured(first.note)
        rest = [] if first.measured else estimated[len(chosen) :]
        ranking = self._sorted(list(filter(self._meets_constraints, working + rest)))
        # The record is that of the fused kernel, so it takes no other candidate's trial.
        fused = [pair for pair in evaluated if _is_fused(pair[0].config)]
        best = (self._new_best(x) for candidate, x in fused if ranking and candidate is ranking[0])
        self.task.save((x.trial for _, x in fused), next(best, None))
        if not ranking:
            raise self._space_empty("none meets the constraints")
        return ranking

    def _plans(self) -> Iterator[tuple[Config, Fields]]:
        """Yields each combination of the user's candidates that is a valid plan, with that plan."""
        given, task = self.request.candidates, self.task
        if unknown := set(given) - {"tiles", "fuse_bias", *task.default}:
            hint = f"use tiles, fuse_bias, or a field of the plan: {', '.join(task.default)}"
            message = f"there is no candidate {min(unknown)!r}"
            raise OptionError(message, where="candidates", hints=hint)
        if not given:
            proposals = EvolutionarySearch(task, (), new_cost_model(), _PROPOSALS).propose()
            yield from (({}, plan) for plan in (task.default, *proposals))
            return
        for values in itertools.product(*given.values()):
            config = dict(zip(given, values, strict=True))
            fields: Fields = {name: x for name, x in config.items() if name != "fuse_bias"}
            tile = fields.pop("tiles") if isinstance(fields.get("tiles"), list | tuple) else None
            base = self._with_tile(tile) if tile else task.default
            if base and task.space.plan(base | fields):
                yield config, base | fields

    def _with_tile(self, tile: tuple[int, ...]) -> Fields | None:
        if (tiling := self.task.implementation.tiling) is None:
            why = f"its {self.task.family.name} kernel has no tiles, only the default's fields"
            raise self._space_empty(why)
        return tiling.fit(tile, self.task.space, self.task.anchor)

    def _evaluate(
        self, runner: Runner, chosen: list[Candidate], mode: str
    ) -> Iterator[tuple[Candidate, Evaluation]]:
        """Yields each candidate, with its measured metrics if it has any, and its evaluation."""
        calls, measure = self.inputs.write(runner.folder), mode != "cost_model"
        for fused in dict.fromkeys(_is_fused(x.config) for x in chosen):
            # A fused bias may round differently, so each kind has a baseline of its own.
            compile_plan = partial(self._compile, fused)
            evaluator = Evaluator(self.task, runner, compile_plan, lambda _: calls, MODEL_TIMEOUT)
            group = [x for x in chosen if _is_fused(x.config) == fused]
            measure = measure and self._has_device(evaluator, required=mode == "measured")
            evaluations = evaluator.evaluate([x.plan for x in group], measure, FINAL_SECONDS)
            for candidate, x in zip(group, evaluations, strict=True):
                seconds = sum(x.measurement.sites[1]) if x.measurement and x.trial.ratio else None
                yield self._candidate(candidate.config, x.trial.plan, seconds), x

    def _has_device(self, evaluator: Evaluator, required: bool) -> bool:
        evaluator.build([self.task.default])
        probe = evaluator.measure(self.task.default, seconds=0)
        if probe.lacks_device and required:
            raise self._not_measured(f"{probe.code}: {probe.error}")
        return not probe.lacks_device

    def _compile(self, fused: bool, plan: Fields) -> Artifact:
        def tuned(key: Key) -> tuple[TrialResult, str] | None:
            # Most keys name the fused operators, so without fusion only the shape is the same.
            is_own = key.shape == self.task.key.shape and (key.op == self.task.key.op or not fused)
            return (TrialResult(plan), self.policy) if is_own else None

        return assemble(self.lower(tuned, () if fused else ("fuse",)))

    def _candidate(self, config: Config, plan: Fields, seconds: float | None = None) -> Candidate:
        """Returns a candidate with its metrics. Without measured `seconds`, they are estimates."""
        task, bandwidth = self.task, estimates.bandwidth(self.options.target)
        bias_bytes = 0 if _is_fused(config) else 2 * models.result_bytes(task)
        tensor_bytes = estimates.tensor_bytes(task)
        kernel = max(estimates.seconds(task) * task.space.estimate(plan), tensor_bytes / bandwidth)
        latency = kernel + bias_bytes / bandwidth if seconds is None else seconds
        metrics = {
            "latency": latency,
            "bytes_moved": models.bytes_moved(task, plan) + bias_bytes,
            "HBM_util": (tensor_bytes + bias_bytes) / latency / bandwidth,
        }
        return Candidate(config, plan, metrics, seconds is not None)

    def _sorted(self, candidates: list[Candidate]) -> list[Candidate]:
        left, ranking = candidates, []
        while best := left:
            for name in self.request.objectives:
                lowest = min(x.metrics[name] for x in best)
                best = [x for x in best if x.metrics[name] <= lowest * _TIE]
            ranking.append(min(best, key=lambda x: x.metrics[self.request.objectives[0]]))
            left = [x for x in left if x is not ranking[-1]]
        return ranking

    def _meets_constraints(self, candidate: Candidate) -> bool:
        limits = self.request.limits
        return all(COMPARISONS[how](candidate.metrics[name], n) for name, how, n in limits)

    def _new_best(self, evaluation: Evaluation) -> TrialResult | None:
        """Returns the trial if it was measured to beat both the default and any stored plan."""
        (trial, measurement), stored = evaluation, tuning_records.kept_plan(self.task.key)
        beats_stored = not stored or (trial.ratio or 1) < (stored[0].ratio or 1)
        return trial if measurement and measurement.is_gain() and beats_stored else None

    def _space_empty(self, why: str) -> AutotuneError:
        key, default = self.task.key, self.task.default
        hints = ["relax the constraints, or change the tile sizes", f"the default is {default}"]
        message = f"no valid tile configs for {key} on {key.arch}: {why}"
        return AutotuneError(message, code="E_TUNE_SPACE_EMPTY", where="candidates", hints=hints)

    def _not_measured(self, why: str) -> AutotuneError:
        message = f"no candidate for {self.task.key} could be measured: {why}"
        hint = 'mode="hybrid" or "cost_model" needs no device'
        return AutotuneError(message, where=self.task.key.arch, hints=hint)
