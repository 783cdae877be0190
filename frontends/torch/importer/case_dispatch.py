"""Chooses among a model's cases at run time, and refuses a call that none of them serves."""

from collections.abc import Callable, Sequence

import sympy
from tvm import ir
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.torch.exported_model import Case, Region
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes, require_assumption
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.frontends.torch.tracing.size_conditions import Condition
from tessera_tvm.ir import builder, control
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Value

_HINT = "compile with an example that has these sizes, which shows why they could not be traced"


class CaseDispatch:
    """Emits the branches over the cases. `stage` holds the model's stage, if it has several."""

    def __init__(self, cases: Sequence[Case], sizes: Sizes, stage: Value | None) -> None:
        self._cases, self._sizes, self._stage = cases, sizes, stage
        regions = [region for case in cases for region in case.regions]
        self._conditions = list(dict.fromkeys(x for region in regions for x in region))
        self._common = [x for x in self._conditions if all(_implies(y, x) for y in regions)]

    def run(self, convert: Callable[[Case], list[Value]]) -> list[Value]:
        """Returns the results of whichever case applies.

        Each is converted inside its own branch.
        """
        for condition in self._common:
            with builder.current().at(_span([condition])):
                self._sizes.assume(condition.expr)
        others = [x for x in self._conditions if x not in self._common]
        with builder.current().at(_span(others)):
            if others:
                self._require_any()
            return self._choose(self._cases, convert)

    def _formula(self, case: Case) -> sympy.Basic:
        own = ([x.expr for x in region if x not in self._common] for region in case.regions)
        return sympy.Or(*(sympy.And(*exprs) for exprs in own))

    def _applies(self, case: Case) -> Value:
        fits = self._sizes.truth(self._formula(case))
        if self._stage is None:
            return fits
        return builder.emit(R.logical_and(P.eq(self._stage, case.stage), fits))

    def _require_any(self) -> None:
        whole = sympy.Or(*map(self._formula, self._cases))
        if self._stage is None and self._sizes.is_certain(whole):
            return
        served = self._applies(self._cases[0])
        for case in self._cases[1:]:
            served = builder.emit(R.logical_or(served, self._applies(case)))
        require_assumption(served, self._sizes.describe(whole), _HINT)

    def _choose(self, cases: Sequence[Case], convert: Callable[[Case], list[Value]]) -> list[Value]:
        if len(cases) == 1:
            return convert(cases[0])
        first, *rest = cases
        return control.cond(
            self._applies(first), lambda: convert(first), lambda: self._choose(rest, convert)
        )


def _implies(region: Region, condition: Condition) -> bool:
    """Whether a region states a condition, or fixes the sizes at values that satisfy it."""
    equalities = (x.expr.args for x in region if isinstance(x.expr, sympy.Eq))
    numbers = {a: b for a, b in equalities if a.is_Symbol and b.is_Integer}
    try:
        wanted = condition.expr.xreplace(numbers)
        return wanted is sympy.true or any(x.expr in (wanted, condition.expr) for x in region)
    except (ArithmeticError, AssertionError):  # the condition is undefined at these sizes
        return False


def _span(conditions: Sequence[Condition]) -> ir.Span:
    return to_span(next((x.where for x in conditions if x.where.file), locations.INPUT_SIZES))
