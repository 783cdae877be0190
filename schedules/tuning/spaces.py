"""The plans that a kernel may have."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tessera_tvm.base.target import CpuTarget, GpuTarget, Target
from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.types import is_one, type_shape
from tessera_tvm.schedules.common import blocks
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common.rows import as_rows
from tessera_tvm.schedules.cpu import gemm as cpu_gemm
from tessera_tvm.schedules.cpu import products
from tessera_tvm.schedules.cpu.dots import spare_registers
from tessera_tvm.schedules.family import Family, Plan, typical
from tessera_tvm.schedules.gpu import attention as gpu_attention
from tessera_tvm.schedules.gpu import gemm as gpu_gemm

MOST_VECTORS = 6
_STACK_BYTES = 256 << 10
_EITHER = (False, True)

Knobs = dict[str, Sequence[Any]]


def fields_of(plan: Plan) -> Fields:
    return {name: value for name, value in vars(plan).items() if name != "reason"}


@dataclass(frozen=True)
class Space:
    default: Plan
    knobs: Knobs  # the values of each field that may change
    fits: Callable[[Any], bool] = lambda plan: True  # whether they work together
    ordering: Sequence[str] = ()  # the fields that decide the order of a reduction
    cycles: Callable[[Any], float] | None = None  # the family's cost model
    takes_traces: bool = False  # from MetaSchedule's generic rules

    @property
    def size(self) -> int:
        """At most."""
        return math.prod(map(len, self.knobs.values()))

    def estimate(self, fields: Fields) -> float:
        """A plan's time as a ratio to the default's, by the cost model; 1 if there is none."""
        if self.cycles is None:
            return 1.0
        return round(self.cycles(self.plan(fields)) / self.cycles(self.default), 4)

    def stable(self) -> Space:
        knobs = {name: values for name, values in self.knobs.items() if name not in self.ordering}
        return dataclasses.replace(self, knobs=knobs)

    def plan(self, fields: Mapping[str, Any], reason: str = "") -> Plan | None:
        """The plan with these fields, if it is one of the space's."""
        usual = fields_of(self.default)
        if fields.keys() != usual.keys():
            return None
        for name, value in fields.items():
            allowed = value in self.knobs.get(name, ()) or (name == "trace" and self.takes_traces)
            if type(value) is not type(usual[name]) or not (allowed or value == usual[name]):
                return None
        plan = type(self.default)(reason=reason, **fields)
        return plan if fields == usual or self.fits(plan) else None


def _powers(least: int, most: int) -> list[int]:
    return [1 << n for n in range(least.bit_length() - 1, most.bit_length())]


def _cpu_product(default: Any, call: Any, target: CpuTarget) -> Space:
    product = products.describe(call)
    rows = product.rows if isinstance(product.rows, int) else 1 << 12
    segments = [n for n in (product.segments,) if isinstance(n, int)]
    knobs: Knobs = {
        "rows": range(1, min(rows, 14) + 1),
        "vectors": range(1, MOST_VECTORS + 1),
        "tiles": range(1, min(rows, 1024) + 1),
        "panels": range(1, 65),
        "passes": range(1, 9) if is_one(product.segments) else [1, *segments],
        "prefetches": range(9),
        "parallel": _EITHER,
    }
    if call.args[3:]:  # its scales are packed too
        del knobs["vectors"]

    def fits(plan: Any) -> bool:
        width = plan.vectors * plan.lanes
        held = plan.rows * (plan.tiles if plan.passes > 1 else 1) * plan.panels * width
        return (
            (plan.rows + 1) * plan.vectors + spare_registers(plan.dot, plan.vectors)
            < target.registers
            and held * target.vector_bytes // plan.lanes <= _STACK_BYTES
            and plan.tiles <= ix.ceil_div(rows, plan.rows)
            and plan.panels <= ix.ceil_div(typical(product.columns), width)
        )

    return Space(default, knobs, fits, cycles=lambda plan: cpu_gemm.cycles(call, target, plan))


def _cpu_attention(default: Any, call: Any, target: CpuTarget) -> Space:
    _, queries, _, features = type_shape(call.ty)
    depth = type_shape(call.args[1].ty)[-1]
    knobs: Knobs = dict.fromkeys(("key_rows", "value_rows"), range(1, 13))
    knobs |= {"panels": range(1, 33), "keys": range(8, 513)}
    if len(type_shape(call.args[-1].ty)) != 5:  # a packed mask has fixed the width
        knobs["vectors"] = range(1, MOST_VECTORS + 1)

    def fits(plan: Any) -> bool:
        width, tallest = plan.vectors * plan.lanes, max(plan.key_rows, plan.value_rows)
        held = (plan.panels * width + plan.keys) * (depth + features) + plan.keys * width
        return (
            (tallest + 1) * plan.vectors < target.registers
            and plan.keys % plan.key_rows == 0
            and plan.value_rows <= features
            and held * target.vector_bytes // plan.lanes <= 2 * _STACK_BYTES
            and plan.panels <= ix.ceil_div(typical(queries), width)
        )

    return Space(default, knobs, fits, ordering=("keys",))


def _on_cpu(name: str, default: Any, subject: Any, target: CpuTarget) -> Space:
    if name in ("matmul", "convolution"):
        return _cpu_product(default, subject, target)
    if name == "attention":
        return _cpu_attention(default, subject, target)
    lanes = target.lanes(str(subject.ty.dtype))
    knobs: Knobs = {"grain": [0, *_powers(256, 1 << 18)], "lanes": _powers(lanes // 2, 4 * lanes)}
    if name == "rows":
        length = as_rows(subject)[1]
        knobs["staged"] = _EITHER if isinstance(length, int) and 0 < length <= 1 << 13 else [False]
        return Space(default, knobs, ordering=("lanes",))
    if name in ("reduction", "window") and not default.along:
        knobs |= {"rows": range(1, 9), "unroll": [False]}
    return Space(default, knobs, ordering=("lanes",) if getattr(default, "along", False) else ())


def _listed(default: Any, plans: Any, cycles: Any, ordering: Sequence[str] = ()) -> Space:
    rows = [fields_of(plan) for plan in plans]
    allowed = {tuple(row.values()) for row in rows}
    knobs: Knobs = {name: sorted({row[name] for row in rows}) for name in fields_of(default)}
    return Space(
        default, knobs, lambda x: tuple(fields_of(x).values()) in allowed, ordering, cycles
    )


def _on_gpu(name: str, default: Any, subject: Any, target: GpuTarget) -> Space:
    if name in ("matmul", "convolution", "attention"):
        module: Any = gpu_attention if name == "attention" else gpu_gemm
        plans, ordering = module.candidates(subject, target), ("keys",) * (name == "attention")
        return _listed(default, plans, lambda x: module.cycles(subject, target, x), ordering)
    threads, lanes = _powers(target.warp, target.max_threads), _powers(1, 8)
    if name == "scan":
        return Space(default, {"threads": [1, *threads]}, ordering=("threads",))
    if name in ("sort", "scatter"):
        return Space(default, {"threads": threads, "run": _powers(16, 4096)})
    knobs: Knobs = {"threads": threads, "lanes": lanes}
    if name == "rows":
        length = as_rows(subject)[1]

        def fits(plan: Any) -> bool:
            small = isinstance(length, int) and length <= 32 * plan.group
            return plan.group <= plan.threads and (small or not plan.staged)

        knobs |= {"group": _powers(1, target.max_threads), "staged": _EITHER}
        return Space(default, knobs, fits, ("group", "lanes"))
    if name in ("reduction", "window", "gemv"):
        knobs["splits"] = _powers(1, target.max_threads)
        ordering = ("splits", "lanes") if default.along else ("splits",)
        return Space(default, knobs, lambda plan: plan.splits <= plan.threads, ordering)
    return Space(default, knobs)


def _fallback(default: Any, function: Any, target: Target) -> Space:
    knobs: Knobs = {}
    if isinstance(target, GpuTarget) and default.threads:
        knobs = {"threads": _powers(target.warp, 512)}
    if not blocks.is_open_to_rules(function) or not vars(default).get("threads", 1):
        return Space(default, knobs)
    knobs |= {"parallel": _EITHER} if isinstance(target, CpuTarget) else {}
    return Space(default, knobs, lambda x: blocks.replays(function, x.trace), takes_traces=True)


def space_of(family: Family, subject: Any, target: Target, policy: str = "stable") -> Space:
    """Under the "stable" policy, every plan gives the default's bits."""
    default = family.choose(subject, target)
    if family.name == "check":  # on made-up values it would fail
        return Space(default, {})
    if family.name == "fallback":
        return _fallback(default, subject, target)
    if isinstance(target, CpuTarget):
        space = _on_cpu(family.name, default, subject, target)
    else:
        space = _on_gpu(family.name, default, subject, target)
    return space.stable() if policy == "stable" else space
