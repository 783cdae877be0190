"""Makes MetaSchedule's tuning contexts, and describes our targets to it."""

import logging

import tvm
from tvm.s_tir import meta_schedule as ms

from tessera_tvm.base.target import CpuTarget, Target
from tessera_tvm.passes.database import tvm_target

_LOG = logging.getLogger("tessera_tvm.meta_schedule")
_LOG.setLevel(logging.ERROR)


def describe(target: Target) -> tvm.target.Target:
    """Returns the TVM target from which MetaSchedule's rules read the device's limits."""
    if isinstance(target, CpuTarget):
        return tvm_target(target)
    # The rules are the same for both vendors, and TVM generates no code from this. Its "rocm" kind
    # warns where ROCm is not installed, and from sm_80 on the rules would add software pipelines,
    # which we do not lower.
    limits = {
        "max_threads_per_block": target.max_threads,
        "max_num_threads": target.max_threads,
        "thread_warp_size": target.warp,
        "max_shared_memory_per_block": target.shared_bytes,
    }
    return tvm.target.Target({"kind": "cuda", "arch": "sm_75", **limits})


def new_context(
    module: tvm.IRModule,
    target: tvm.target.Target | None = None,
    space: ms.SpaceGenerator | None = None,
    strategy: ms.SearchStrategy | None = None,
    threads: int = 1,
    seed: int = 1,
) -> ms.TuneContext:
    """Bypasses `TuneContext.__init__`, which takes a minute to import TVM's tensor intrinsics."""
    context, log = ms.TuneContext.__new__(ms.TuneContext), ms.logging.get_logging_func(_LOG)
    arguments = module, target, space, strategy, "task", threads, seed, log
    context.__init_handle_by_constructor__(ms._ffi_api.TuneContext, *arguments)
    ms._ffi_api.TuneContextInitialize(context)
    return context
