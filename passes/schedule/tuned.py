"""Looks up kernels' plans in the tuning records, and in a MetaSchedule database."""

from collections.abc import Sequence

from tvm import ir, tirx

from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import Target
from tessera_tvm.base.tuning_records import Key, TrialResult
from tessera_tvm.ir.types import type_shape
from tessera_tvm.passes.context import context
from tessera_tvm.passes.database import DatabaseView
from tessera_tvm.passes.schedule.stock_records import stock_trial
from tessera_tvm.schedules.cpu.register_tile import MAX_VECTORS
from tessera_tvm.schedules.family import Family, Subject
from tessera_tvm.schedules.keys import key_of
from tessera_tvm.schedules.plan import Plan

CHOICE = "tuned_plans"

Found = tuple[TrialResult, str] | None  # a trial, and the policy under which it was found


def from_database(
    view: DatabaseView,
    keys: Sequence[Key],
    kernel: tuple[str, ir.BaseFunc] | None,
    target: Target,
    cached: Found,
) -> Found:
    """Picks a stock record of the named `kernel`, or else a plan that `tune` kept under a key.

    The `cached` plan comes last. A plan that `tune` has withdrawn from the database is passed over.
    """
    entries = [view.entry(key, target) for key in keys]
    if kernel and isinstance(kernel[1], tirx.PrimFunc):
        stock = stock_trial(view, *kernel, target)
        if stock and not any(entry.has_withdrawn(stock) for entry in entries):
            return stock, "fast"
        if stock:
            why = "tessera.tune has measured a faster plan"
            view.warn(f"the best stock MetaSchedule record of {kernel[0]} is not applied: {why}")
    for entry in entries:
        if entry.kept:
            return entry.kept, entry.key.policy
    return None if cached and any(x.has_withdrawn(cached[0]) for x in entries) else cached


def _uses_records() -> bool:
    return context().opt_level >= 2 and CHOICE not in context().disabled


def _lookup(key: Key, kernel: tuple[str, ir.BaseFunc] | None = None) -> Found:
    shared = context()
    if not _uses_records():
        return None
    if key not in shared.records:  # so that packing and planning see the same record
        found = shared.tuned(key)
        is_chosen = found is not None and found[0].ratio is None  # by the user, and not by timing
        if shared.database and not is_chosen:
            found = from_database(shared.database, [key], kernel, shared.target, found)
        shared.records[key] = found
    return shared.records[key]


def tuned_vectors(key: Key) -> int | None:
    """Returns the tile width that a GEMM's record needs its weights to be packed for."""
    found = _lookup(key)
    vectors = found[0].plan.get("vectors") if found else None
    return vectors if type(vectors) is int and 1 <= vectors <= MAX_VECTORS else None


def tuned_plan(name: str, function: ir.BaseFunc, family: Family, subject: Subject) -> Plan | None:
    """Returns the recorded plan if it is in the kernel's space. A record may be out of date."""
    target = context().target
    key = key_of(function, family, subject, target)
    if not (found := _lookup(key, (name, function))):
        return None
    trial, policy = found
    reason = trial.note or "chosen"
    if trial.ratio:
        reason = f"tuned: {1 / trial.ratio:.2f} times the default's speed"
    plan = family.space(subject, target, policy).plan(trial.plan, reason)
    packed = family.on(target).packed_operand(subject, target)
    if plan and packed:
        width = trial.plan["vectors"] * packed.vector_width
        plan = plan if width == type_shape(packed.panels.ty)[-1] else None
    if plan is None:
        LOG.warning("skipping the tuning record of %s: its plan does not fit the kernel", key)
    return plan


def warn_of_unused_database() -> None:
    """Says why, if a database is in scope and planning has taken nothing from it."""
    shared = context()
    if not (view := shared.database):
        return
    if not _uses_records():
        why = f"{CHOICE} is disabled" if shared.opt_level >= 2 else "the opt level is below 2"
        why = why if shared.numerics == "fast" else f"the numerics profile is {shared.numerics}"
        view.warn(f"the MetaSchedule database in scope is not applied, since {why}")
    elif not view.has_matched and view.listed:
        view.warn(
            "no record of the MetaSchedule database in scope matches a kernel: a stock record needs"
            " the same TIR function, so tune the module that you compile, or its Schedule IR"
        )
