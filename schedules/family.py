"""What a kernel family is, and how its plans ride on functions."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from tessera_tvm.ir.plan import PLAN

FAILURE = "tessera.failure"  # on a kernel that can fail: the code, message and hint to report

TYPICAL_SIZE = 256  # what plans assume of a symbolic size


def typical(size: Any) -> int:
    return max(size, 1) if isinstance(size, int) else TYPICAL_SIZE


@dataclass(frozen=True)
class Plan:
    """Every decision about one kernel. Families add fields of plain values."""

    reason: str

    PLAIN: ClassVar[dict[str, Any]] = {}  # the fields that make it the simplest plan of its family

    def plain(self) -> Self:
        return dataclasses.replace(self, reason="plain loops, as a reference", **self.PLAIN)


@dataclass(frozen=True)
class Family:
    """Kernels around one kind of anchor.

    `choose(call, target)` gives the default plan for an anchor and `emit(kernel, plan)` carries any
    plan out. Producers are fused into the `inlined` arguments (None: all of them), and elementwise
    consumers into the result if `epilogue`. `takes(call, target)` may decline an anchor.

    A family of kernels that arrive as TIR chooses by the function, and has
    `emit(function, plan, target)` return a new one.
    """

    name: str
    anchors: Collection[str]
    plan: type[Plan]
    choose: Callable[..., Plan]
    emit: Callable[..., Any]
    inlined: Collection[int] | None = None
    epilogue: bool = True
    takes: Callable[[Any, Any], bool] = lambda call, target: True


def by_name(*families: Family) -> dict[str, Family]:
    return {family.name: family for family in families}


def with_plan(function: Any, family: str, plan: Plan) -> Any:
    return function.with_attr(PLAN, {"family": family, **dataclasses.asdict(plan)})
