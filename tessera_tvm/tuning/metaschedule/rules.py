"""Chooses MetaSchedule's schedule rules, postprocessors and mutators for a kernel and a target.

These of its rules are left out, since our back ends do not lower what they make: tensor intrinsics,
layout rewrites of weights, reductions across a GPU's threads, and software pipelines.
"""

from functools import partial

import tvm
from tvm import s_tir, tirx
from tvm.s_tir import meta_schedule as ms
from tvm.s_tir.meta_schedule import mutator, postproc, schedule_rule

from tessera_tvm.base.target import CpuTarget, GpuTarget, Target
from tessera_tvm.schedules.common.traces import TVM_ERRORS
from tessera_tvm.schedules.plan import powers_of_two
from tessera_tvm.tuning.metaschedule import extensions
from tessera_tvm.tuning.metaschedule.context import describe, new_context
from tessera_tvm.tuning.metaschedule.register_tiling import Ranking, RegisterTiling, Variant

_JOBS_PER_CORE = 16
_MOST_BLOCKS = 1 << 16  # of a launch that `AutoBind` makes


def _gpu_tiling() -> ms.ScheduleRule:
    return schedule_rule.MultiLevelTiling(
        "SSSRRSRS",
        ["blockIdx.x", "vthread.x", "threadIdx.x"],
        max_innermost_factor=16,
        vector_load_lens=[1, 2, 4, 8],
        reuse_read=schedule_rule.ReuseType("must", [4], "shared"),
        reuse_write=schedule_rule.ReuseType("must", [3], "local"),
    )


class SearchSpace:
    """The schedules of a static function. Unless `reorder` is set, they keep its bits."""

    def __init__(self, function: tirx.PrimFunc, target: Target, reorder: bool, seed: int) -> None:
        self.module = tvm.IRModule({"main": function.with_attr("global_symbol", "main")})
        self.target, self.reorder, self.seed = target, reorder, seed
        self._rankings: dict[str, list[Ranking]] = {}
        # TVM keeps a cache of bfloat16 accumulators in float32, so they would round less often.
        writes = (x for nest in extensions.reductions(function.body) for x in nest[0].block.writes)
        self._may_cache = reorder or all(str(x.source.dtype) != "bfloat16" for x in writes)
        self.generator = ms.space_generator.PostOrderApply(
            None, [], self._postprocs(function), self._mutators()
        )

    def stock_designs(self) -> list[s_tir.Schedule]:
        """Returns the designs of MetaSchedule's rules for the target."""
        if isinstance(self.target, CpuTarget):
            return self._designs(self._cpu_rules(self.target, self._cpu_tiling()))
        try:
            return self._designs([_gpu_tiling(), *self._gpu_rules(self.target)])
        except TVM_ERRORS:  # a gather's reads have no bounds, and so fit in no shared memory
            return self._designs(self._gpu_rules(self.target))

    def register_tiled(self, variant: Variant) -> list[s_tir.Schedule]:
        """Returns a variant's design, or none if no reduction has so many layouts."""
        if not isinstance(target := self.target, CpuTarget) or not self._may_cache:
            return []
        tiling = RegisterTiling(target, variant, self._rankings)
        designs = self._designs(self._cpu_rules(target, [tiling]))
        return designs if any(variant.layout < len(x) for x in self._rankings.values()) else []

    def finished(self, trace: s_tir.Trace) -> s_tir.Schedule | None:
        """Replays a design's trace and postprocesses it, unless it is not valid."""
        try:
            trace.apply_to_schedule(schedule := s_tir.Schedule(self.module), remove_postproc=True)
            schedule.enter_postproc()
            return schedule if all(x.apply(schedule) for x in self.generator.postprocs) else None
        except TVM_ERRORS:
            return None

    def _designs(self, rules: list[ms.ScheduleRule]) -> list[s_tir.Schedule]:
        space = ms.space_generator.PostOrderApply(None, rules, [], {})
        context = new_context(self.module, describe(self.target), space, seed=self.seed)
        return list(context.generate_design_space())

    def _inlining(self, into_producer: bool) -> list[ms.ScheduleRule]:
        """Inlines as MetaSchedule does: only cheap blocks on a CPU, and any on a GPU."""
        is_cpu = isinstance(self.target, CpuTarget)
        costly = ["tirx.exp"] if is_cpu else None
        rules = []
        for backward in (False, True) if into_producer else (False,):
            rule = schedule_rule.AutoInline(
                backward, not backward, True, is_cpu, is_cpu, is_cpu, costly
            )
            rules.append(rule if self.reorder else extensions.ExactInline(rule, backward))
        return [schedule_rule.InlineConstantScalars(), *rules]

    def _cpu_tiling(self) -> list[ms.ScheduleRule]:
        cached = schedule_rule.ReuseType("may", [1, 2], "global") if self._may_cache else None
        tiling = schedule_rule.MultiLevelTiling("SSRSRS", None, 64, reuse_write=cached)
        splitting = [schedule_rule.AddRFactor(_JOBS_PER_CORE, 64)] if self.reorder else []
        return [*splitting, tiling, extensions.Strips()]

    def _cpu_rules(self, target: CpuTarget, tiling: list[ms.ScheduleRule]) -> list[ms.ScheduleRule]:
        # The stock rule also unrolls 512 steps of 64 lanes, on which LLVM can spend minutes.
        loops = schedule_rule.ParallelizeVectorizeUnroll(
            _JOBS_PER_CORE, 4 * target.lanes(), [0, 16, 64], True
        )
        return [*self._inlining(False), *tiling, loops, schedule_rule.RandomComputeLocation()]

    def _gpu_rules(self, target: GpuTarget) -> list[ms.ScheduleRule]:
        unrolling = schedule_rule.ParallelizeVectorizeUnroll(-1, -1, [0, 16, 64, 512], False)
        threads = powers_of_two(target.warp, target.max_threads)
        return [*self._inlining(True), unrolling, schedule_rule.AutoBind(_MOST_BLOCKS, threads)]

    def _postprocs(self, function: tirx.PrimFunc) -> list[ms.Postproc]:
        checks = [postproc.DisallowDynamicLoop()]
        # Tiling two reduction axes interleaves them, which changes a float's bits.
        orders = {
            nest[0].block.name_hint: extensions.reduction_order(nest)
            for nest in extensions.reductions(function.body)
            if any("float" in str(x.source.dtype) for x in nest[0].block.writes)
        }

        def keeps_order(nest: extensions.Nest) -> bool:
            order = orders.get(nest[0].block.name_hint, [])
            return len(order) < 2 or order == extensions.reduction_order(nest)

        if not self.reorder and any(len(order) > 1 for order in orders.values()):
            checks.append(extensions.Require(keeps_order))
        rewrites = [postproc.RewriteParallelVectorizeUnroll(), postproc.RewriteReductionBlock()]
        if isinstance(self.target, CpuTarget):
            fits = extensions.Require(partial(extensions.fits_registers, self.target))
            return [*checks, fits, *rewrites]
        binding = [postproc.RewriteCooperativeFetch(), postproc.RewriteUnboundBlock(_MOST_BLOCKS)]
        return [*checks, *binding, *rewrites, postproc.VerifyGPUCode()]

    def _mutators(self) -> dict[ms.Mutator, float]:
        if isinstance(self.target, GpuTarget):
            return ms.Mutator.create("cuda")
        return {
            mutator.MutateTileSize(): 0.5,
            extensions.MutateChoice(self.seed): 0.35,
            mutator.MutateComputeLocation(): 0.08,
            mutator.MutateUnroll(): 0.04,
            mutator.MutateParallel(_JOBS_PER_CORE): 0.03,
        }
