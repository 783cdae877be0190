"""Carries a search out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tessera_tvm.base.errors import OptionError
from tessera_tvm.tuning.operators.requests import Plan

MODES = ("cost_model", "measured", "hybrid")


@dataclass(frozen=True)
class Candidate:
    config: Mapping[str, Any]  # one value of each of the plan's candidates
    plan: Mapping[str, Any]  # the kernel's, as Schedule IR prints it
    metrics: Mapping[str, float]  # latency in seconds, bytes_moved and HBM_util
    measured: bool  # if not, the latency is an estimate


@dataclass(frozen=True)
class Result(Candidate):
    """The best candidate."""

    ranking: tuple[Candidate, ...]  # all that meet the constraints, from the best


def search(plan: Plan, mode: str = "hybrid") -> Result:
    """Find the best candidate. One that is measured faster than the default goes into the cache.

    Args:
        mode: "cost_model" only estimates. "measured" checks and times every candidate, and needs
            the device. "hybrid" times the best few by the cost model, if the device is here.

    Raises:
        AutotuneError: E_TUNE_SPACE_EMPTY, E_TUNE_MEASURE_FAIL or E_CACHE_IO.
    """
    from tessera_tvm.tuning.operators.tuner import Contest

    chosen = str(mode).replace(" ", "_").replace("-", "_")
    if chosen not in MODES:
        raise OptionError(
            f"there is no mode {mode!r}", where="mode", hints=f"use {', '.join(MODES)}"
        )
    if not isinstance(plan, Plan):
        raise OptionError(f"{plan!r} is not a plan", where="plan", hints="use autotune.plan")
    ranking = Contest(plan).run(chosen)
    return Result(**vars(ranking[0]), ranking=tuple(ranking))
