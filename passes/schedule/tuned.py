"""Looks up kernels' plans in the tuning records."""

from tvm import ir

from tessera_tvm.base.logging import LOG
from tessera_tvm.base.tuning_records import Key, TrialResult
from tessera_tvm.ir.types import type_shape
from tessera_tvm.passes.context import context
from tessera_tvm.schedules.cpu.register_tile import MAX_VECTORS
from tessera_tvm.schedules.family import Family, Subject
from tessera_tvm.schedules.keys import key_of
from tessera_tvm.schedules.plan import Plan

CHOICE = "tuned_plans"


def _lookup(key: Key) -> tuple[TrialResult, str] | None:
    shared = context()
    if shared.opt_level < 2 or CHOICE in shared.disabled:
        return None
    if key not in shared.records:  # so that packing and planning see the same record
        shared.records[key] = shared.tuned(key)
    return shared.records[key]


def tuned_vectors(key: Key) -> int | None:
    """Returns the tile width that a GEMM's record needs its weights to be packed for."""
    found = _lookup(key)
    vectors = found[0].plan.get("vectors") if found else None
    return vectors if type(vectors) is int and 1 <= vectors <= MAX_VECTORS else None


def tuned_plan(function: ir.BaseFunc, family: Family, subject: Subject) -> Plan | None:
    """Returns the recorded plan if it is in the kernel's space. A record may be out of date."""
    target = context().target
    key = key_of(function, family, subject, target)
    if not (found := _lookup(key)):
        return None
    trial, policy = found
    reason = f"tuned: {1 / trial.ratio:.2f} times the default's speed" if trial.ratio else "chosen"
    plan = family.space(subject, target, policy).plan(trial.plan, reason)
    packed = family.on(target).packed_operand(subject, target)
    if plan and packed:
        width = trial.plan["vectors"] * packed.vector_width
        plan = plan if width == type_shape(packed.panels.ty)[-1] else None
    if plan is None:
        LOG.warning("skipping the tuning record of %s: its plan does not fit the kernel", key)
    return plan
