"""A plan holds every scheduling decision for one kernel. A space is the set of plans to tune over.

Tuning records store plans by field name, so renaming a field invalidates users' records.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass
from typing import ClassVar, Generic, Self, TypeVar

from tvm import ir

from tessera_tvm.base.tuning_records import Fields
from tessera_tvm.ir.plan import PLAN
from tessera_tvm.ir.types import Dim

TYPICAL_SIZE = 256  # the value that cost models assume for a symbolic size

Knobs = dict[str, Sequence[int]]  # bools are ints too


def typical(size: Dim) -> int:
    """Returns a size as a positive number that a cost model can use."""
    return max(size, 1) if isinstance(size, int) else TYPICAL_SIZE


def powers_of_two(first: int, last: int) -> list[int]:
    return [1 << n for n in range(first.bit_length() - 1, last.bit_length())]


@dataclass(frozen=True)
class Plan:
    """The base class of plans. A family adds fields that are ints, bools or strings."""

    reason: str  # why this plan was chosen; shown in Schedule IR and by `explain`

    PLAIN: ClassVar[Fields] = {}  # the field values that turn the family's optimizations off
    ABSENT: ClassVar[Fields] = {}  # what a record means by leaving out a field, if not the usual

    def plain(self) -> Self:
        return dataclasses.replace(self, reason="plain loops, as a reference", **self.PLAIN)


P = TypeVar("P", bound=Plan)


def fields_of(plan: Plan) -> Fields:
    return {name: value for name, value in vars(plan).items() if name != "reason"}


def with_plan(function: ir.BaseFunc, family: str, plan: Plan) -> ir.BaseFunc:
    return function.with_attr(PLAN, {"family": family, **dataclasses.asdict(plan)})


@dataclass(frozen=True)
class Space(Generic[P]):
    """The plans that one kernel may have."""

    default: P
    knobs: Knobs  # the values that each tunable field may take
    fits: Callable[[P], bool] = lambda plan: True  # whether a combination of those is valid
    ordering: Sequence[str] = ()  # the fields that change the order of a reduction, and so its bits
    cycles: Callable[[P], float] | None = None  # the cost model
    takes_traces: bool = False  # whether the field `trace` may hold any MetaSchedule trace

    @staticmethod
    def listing(
        default: P, plans: Iterable[P], cycles: Callable[[P], float], ordering: Sequence[str] = ()
    ) -> Space[P]:
        """Returns the space that consists of exactly these plans."""
        rows = [fields_of(plan) for plan in plans]
        allowed = {tuple(row.values()) for row in rows}
        knobs: Knobs = {name: sorted({row[name] for row in rows}) for name in fields_of(default)}
        return Space(
            default, knobs, lambda x: tuple(fields_of(x).values()) in allowed, ordering, cycles
        )

    @property
    def size(self) -> int:
        """An upper bound on the number of plans."""
        return math.prod(map(len, self.knobs.values()))

    def estimate(self, fields: Fields) -> float:
        """Returns a plan's estimated time relative to the default's, or 1 without a cost model."""
        if self.cycles is None:
            return 1.0
        plan = dataclasses.replace(self.default, **fields)
        return round(self.cycles(plan) / self.cycles(self.default), 4)

    def best(self, choices: Iterable[Fields], *free: str) -> Fields | None:
        """Returns the fields of the fastest plan that has one of `choices`, by the cost model.

        The knobs named in `free` may take any value, and the others keep their defaults.
        """
        settings = [
            dict(zip(free, x, strict=True))
            for x in itertools.product(*(self.knobs[name] for name in free))
        ]
        plans = (fields_of(self.default) | choice | x for choice in choices for x in settings)
        return min(filter(self.plan, plans), key=self.estimate, default=None)

    def stable(self) -> Space[P]:
        """Returns the subspace whose plans all give the same bits as the default."""
        knobs = {name: values for name, values in self.knobs.items() if name not in self.ordering}
        return dataclasses.replace(self, knobs=knobs)

    def plan(self, fields: Fields, reason: str = "") -> P | None:
        """Returns the plan with these fields, or None if it is not in the space."""
        usual = fields_of(self.default)
        # A record may predate a field that has a default.
        optional = (x.name for x in dataclasses.fields(self.default) if x.default is not MISSING)
        fields = {name: usual[name] for name in optional} | self.default.ABSENT | fields
        if fields.keys() != usual.keys():
            return None
        for name, value in fields.items():
            allowed = value in self.knobs.get(name, ()) or (name == "trace" and self.takes_traces)
            if type(value) is not type(usual[name]) or not (allowed or value == usual[name]):
                return None
        plan = type(self.default)(reason=reason, **fields)
        return plan if fields == usual or self.fits(plan) else None
