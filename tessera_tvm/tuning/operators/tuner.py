"""Ranks one operator's candidates."""

from __future__ import annotations

import dataclasses
import itertools
import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any

from tessera_tvm.base import tuning_records
from tessera_tvm.base.errors import AutotuneError, OptionError
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult, TuningRecord
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.schedules.plan import fields_of
from tessera_tvm.tuning import estimates
from tessera_tvm.tuning.bench import Machine, new_job, tolerance_of
from tessera_tvm.tuning.building import in_children, save_bare
from tessera_tvm.tuning.feeds import Feeds
from tessera_tvm.tuning.measurement import judging
from tessera_tvm.tuning.measurement.measure import LEAST_GAIN, is_gain
from tessera_tvm.tuning.operators import models
from tessera_tvm.tuning.operators.requests import COMPARISONS, Plan
from tessera_tvm.tuning.operators.results import Candidate
from tessera_tvm.tuning.session import NO_DEVICE, open_machine
from tessera_tvm.tuning.strategy import Evolution, new_cost_model, plan_in
from tessera_tvm.tuning.tasks import find_tasks

_SHORT_LIST, _OWN_CANDIDATES = 6, 12
_TIE = 1.02  # objectives this close are equal, and the next one decides
_TIMEOUT = 600.0


class Contest:
    def __init__(self, request: Plan) -> None:
        self.request, signature = request, request.signature
        self.options = dataclasses.replace(
            check_options(signature.arch, opt_level=2), tuned=lambda key: None
        )
        check_toolchain(self.options.target)
        self.model = models.model_of(signature, "fuse_bias" in request.candidates)
        policy = "stable" if request.deterministic else signature.policy
        tasks = find_tasks(Lowering(self.model, self.options), [{}], policy)
        self.task = max(tasks, key=lambda x: (x.family.name != "pointwise", estimates.seconds(x)))
        mesh = ",".join(f"{axis}={count}" for axis, count in signature.mesh)
        self.key = dataclasses.replace(self.task.key, mesh=mesh)
        self.default = fields_of(self.task.space.default)

    def _configs(self) -> Iterator[tuple[dict[str, Any], Fields | None]]:
        given, space = self.request.candidates, self.task.space
        if unknown := set(given) - {"tiles", "fuse_bias", *self.default}:
            hint = f"use tiles, fuse_bias, or a field of the plan: {', '.join(self.default)}"
            raise OptionError(
                f"there is no candidate {min(unknown)!r}", where="candidates", hints=hint
            )
        if not given:
            near = Evolution(
                self.task, (), new_cost_model(), _OWN_CANDIDATES
            ).generate_measure_candidates()
            yield from (({}, x) for x in (self.default, *(plan_in(x.sch.mod) for x in near or ())))
            return
        for values in itertools.product(*given.values()):
            config = dict(zip(given, values, strict=True))
            fields = {name: x for name, x in config.items() if name != "fuse_bias"}
            tile = fields.pop("tiles") if isinstance(fields.get("tiles"), list | tuple) else None
            tiling = self.task.implementation.tiling
            if tile and not tiling:
                raise self._empty(
                    f"its {self.task.family.name} kernel has no tiles, only the default's fields"
                )
            base = tiling.fit(tile, space, self.task.anchor) if tile and tiling else self.default
            plan = base and base | fields
            yield config, plan if plan and space.plan(plan) else None

    def _candidate(self, config: Any, plan: Fields, seconds: float | None = None) -> Candidate:
        task, rate = self.task, estimates.bandwidth(self.options.target)
        extra = 0 if config.get("fuse_bias", True) else 2 * models.result_bytes(task)
        least = estimates.least_bytes(task)
        guess = (
            max(estimates.seconds(task) * task.space.estimate(plan), least / rate) + extra / rate
        )
        latency = guess if seconds is None else seconds
        moved = models.bytes_moved(task, plan) + extra
        metrics = {
            "latency": latency,
            "bytes_moved": moved,
            "HBM_util": (least + extra) / latency / rate,
        }
        return Candidate(config, plan, metrics, seconds is not None)

    def _ranked(self, candidates: list[Candidate]) -> list[Candidate]:
        left, ranking = list(candidates), []
        while best := left:
            for name in self.request.objectives:
                lowest = min(x.metrics[name] for x in best)
                best = [x for x in best if x.metrics[name] <= lowest * _TIE]
            ranking.append(min(best, key=lambda x: x.metrics[self.request.objectives[0]]))
            left = [x for x in left if x is not ranking[-1]]
        return ranking

    def _allowed(self, candidate: Candidate) -> bool:
        return all(
            COMPARISONS[how](candidate.metrics[name], n) for name, how, n in self.request.limits
        )

    def _build(self, candidate: Candidate | None, path: Any) -> None:
        options = self.options
        if candidate:
            own, policy = self.task.key, self.task.key.policy

            def tuned(key: Key) -> tuple[TrialResult, str] | None:
                # Unfused, only a product's or an attention's key stays the same.
                is_own = key.shape == own.shape and (key.op == own.op or not fused)
                return (TrialResult(dict(candidate.plan)), policy) if is_own else None

            fused = candidate.config.get("fuse_bias", True)
            disabled = frozenset(() if fused else ("fuse",))
            options = dataclasses.replace(options, tuned=tuned, disabled=disabled)
        save_bare(assemble(Lowering(self.model, options)), path)

    def _empty(self, why: str) -> AutotuneError:
        return AutotuneError(
            f"no valid tile configs for {self.key} on {self.key.arch}: {why}",
            code="E_TUNE_SPACE_EMPTY",
            where="candidates",
            hints=[
                "relax the constraints, or change the tile sizes",
                f"the default is {self.default}",
            ],
        )

    def run(self, mode: str) -> list[Candidate]:
        tuning_records.save(())
        candidates = [self._candidate(config, plan) for config, plan in self._configs() if plan]
        if not candidates:
            raise self._empty("none fits the registers, the memory and the policy")
        ranking = sorted(self._ranked(candidates), key=lambda x: not self._allowed(x))
        chosen = ranking if mode == "measured" else ranking[:_SHORT_LIST]
        with open_machine(None) as machine:
            paths = [machine.folder / f"candidate{n}" for n in range(len(chosen) + 1)]
            pairs = zip((None, *chosen), paths, strict=True)
            _, *problems = in_children([partial(self._build, *pair) for pair in pairs])
            built = [
                (x, path)
                for x, path, bad in zip(chosen, paths[1:], problems, strict=True)
                if not bad
            ]
            if not built:
                raise self._empty(f"none builds: {problems[0]}")
            measured = (
                None if mode == "cost_model" else self._measure(machine, paths[0], built, mode)
            )
        if measured is None:
            ranking = [*(x for x, _ in built), *ranking[len(chosen) :]]
            trials = (
                TrialResult(dict(x.plan), self.task.space.estimate(dict(x.plan)), False)
                for x, _ in built
            )
            tuning_records.save([TuningRecord(self.key, None, tuple(trials))])
        ranking = self._ranked(list(filter(self._allowed, measured or ranking)))
        if not ranking:
            raise self._empty("none meets the constraints")
        if measured and (kept := self._gains.get(id(ranking[0]))):
            tuning_records.save([TuningRecord(self.key, kept)])
        return ranking

    def _measure(
        self, machine: Machine, baseline: Any, built: Any, mode: str
    ) -> list[Candidate] | None:
        calls = Feeds(self.model.signature, None, None).write(machine.folder)
        rest = {
            "seconds": judging.SECONDS_AGAIN,
            "timeout": _TIMEOUT,
        }
        earlier = getattr(tuning_records.find(self.key), "kept", None)
        found, trials = [], []
        self._gains: dict[int, TrialResult] = {}
        for candidate, path in built:
            fused = candidate.config.get("fuse_bias", True)
            # A fused bias may join the last multiplication, which then rounds once less.
            rest["tolerance"] = tolerance_of(
                self.key if fused else dataclasses.replace(self.key, policy="fast")
            )
            result = machine.run(new_job([baseline, path], calls, self.options.target, **rest))
            if result.get("code") in NO_DEVICE and mode == "hybrid":
                return None
            trial = judging.trial_of(dict(candidate.plan), result)
            if result.get("code") in NO_DEVICE:
                break
            trials += [trial] if fused else []
            if trial.ratio:
                found.append(self._candidate(candidate.config, trial.plan, sum(result["sites"][1])))
                better = not earlier or statistics.median(result["ratios"]) < (earlier.ratio or 1)
                if fused and better and is_gain(result["ratios"], LEAST_GAIN):
                    self._gains[id(found[-1])] = trial
        if not found:
            raise AutotuneError(
                f"no candidate for {self.key} could be measured: {trial.note}",
                where=self.key.arch,
                hints='mode="hybrid" or "cost_model" needs no device',
            )
        tuning_records.save([TuningRecord(self.key, None, tuple(trials))])
        return found
