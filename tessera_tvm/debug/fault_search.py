"""Searches for the rewrites, plans and converters behind a failure, and for a way around them.

The compiler numbers its optional rewrites, and can stop after any number of them, like LLVM's
`-opt-bisect-limit`. A binary search finds the first rewrite that brings the failure. Kernels' plans
are numbered and searched separately. If the failure needs neither, converters are the suspects.
"""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug.cases import DEFAULT_TIMEOUT, DebugCase
from tessera_tvm.debug.delta_debugging import OperatorSearch
from tessera_tvm.debug.operators import Operator
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.suspects import Part, Suspects
from tessera_tvm.debug.trial import RewriteRecord, Trial, run_trial
from tessera_tvm.passes.pipeline import LEVELS
from tessera_tvm.verify.verification import WITHOUT_PRECISION

_MAX_FAULTS = 6
_GRAPH_PASSES = {step.name for step in LEVELS["graph"]}
_NOT_THE_COMPILERS = ("E_REFERENCE_FAILED", "E_TOOLCHAIN")


@dataclass(frozen=True)
class Fault:
    """One cause of a failure."""

    culprit: str  # the name of a pass or a converter
    rewrite: RewriteRecord | None = None
    converter: str = ""  # for a converter, its operators and where it is defined
    together_with: tuple[str, ...] = ()  # without any one of these, the culprit does no harm


@dataclass(frozen=True)
class Findings:
    report: Report
    faults: tuple[Fault, ...] = ()
    removed: Sequence[Part] | None = None  # the model passes without these, and with `changes`
    changes: dict[str, int] = field(default_factory=dict)
    compiles: int = 1


@dataclass(frozen=True)
class _Lead:
    """A fault, the parts whose removal may avoid it, and the parts that came before it."""

    fault: Fault
    parts: Sequence[Part] = ()
    earlier: dict[Part, str] = field(default_factory=dict)  # each with its pass's name


class FaultSearch:
    """Runs one bisection, in the child that `supervise` starts."""

    def __init__(self, case: DebugCase) -> None:
        self._given, self._suspects = case, Suspects(case)
        self._compiles = 0

    def _case(self, removed: Sequence[Part], **changes: object) -> DebugCase:
        case = self._given.with_options(**self._suspects.options(removed) | changes)
        return replace(case, dropped_converters=self._suspects.dropped(removed))

    def _trial(self, case: DebugCase, **limits: int) -> Trial:
        self._compiles += 1
        return run_trial(case, limits)

    def _passes_without(self, removed: Sequence[Part], **changes: object) -> bool:
        return self._trial(self._case(removed, **changes)).report.ok

    def run(self) -> Findings:
        """Removes one fault after another, until the model passes."""
        first = failed = self._trial(self._given)
        if first.report.ok or not _may_be_the_compilers(first.report):
            return Findings(first.report, removed=() if first.report.ok else None)
        leads: list[_Lead] = []
        removed: list[Part] = []  # one part for each lead
        while len(leads) < _MAX_FAULTS and (lead := self._locate(removed, failed)):
            leads.append(lead)
            remaining = None
            for part in (part for part in lead.parts if part not in removed):
                trial = self._trial(self._case([*removed, part]))
                if trial.report.ok:
                    removed.append(part)
                    faults = [self._with_partners(x, n, removed) for n, x in enumerate(leads)]
                    return Findings(first.report, tuple(faults), removed, {}, self._compiles)
                is_needed = part.kind == "converter" and trial.report.code == "E_UNSUPPORTED_OP"
                if not is_needed and _may_be_the_compilers(trial.report):
                    remaining = remaining or (part, trial)
            if remaining is None:
                break
            removed.append(remaining[0])
            failed = remaining[1]
        found = Findings(first.report, tuple(dict.fromkeys(lead.fault for lead in leads)))
        own = [part for part in removed if part.kind != "rule"]
        top = min(check_options(**self._given.options).opt_level, 2)
        for level in reversed(range(0 if failed.report.phase == "import" else top)):
            if self._passes_without(own, opt_level=level):
                found = replace(found, removed=own, changes={"opt_level": level})
                break
        return replace(found, compiles=self._compiles)

    def _with_partners(self, lead: _Lead, index: int, removed: Sequence[Part]) -> Fault:
        """Puts one fault back, and finds the earlier parts without which it does no harm."""
        others = [part for n, part in enumerate(removed) if n != index]
        candidates = [x for x in lead.earlier if x not in removed and x not in lead.parts]
        if candidates and others and self._passes_without(others):
            return lead.fault
        partners: list[str] = []
        while candidates and self._passes_without([*others, *candidates]):
            n = _fewest(candidates, lambda some: self._passes_without([*others, *some]))
            if n > 1 and not self._passes_without([*others, candidates[n - 1]]):
                break
            partners.append(lead.earlier[candidates[n - 1]])
            candidates = candidates[n:]
        named = (x for x in dict.fromkeys(partners) if x != lead.fault.culprit)
        return replace(lead.fault, together_with=tuple(named))

    def _locate(self, removed: Sequence[Part], failed: Trial) -> _Lead | None:
        changes: dict[str, object] = {}
        if self._given.options.get("precision") and failed.report.phase == "verify":
            # The build without the precision is verified too, and has its own numbering.
            again = self._trial(self._case(removed, **WITHOUT_PRECISION))
            if again.report.same_failure(failed.report):
                changes, failed = dict(WITHOUT_PRECISION), again

        def report(more: Sequence[Part] = (), **limits: int) -> Report:
            return self._trial(self._case([*removed, *more], **changes), **limits).report

        def fails(more: Sequence[Part] = (), **limits: int) -> bool:
            return report(more, **limits).same_failure(failed.report)

        def first_bad(kind: str, count: int) -> int:
            """Finds the fewest rewrites of a kind that cause the failure, given that `count` do."""
            return bisect_left(range(count), True, key=lambda limit: fails((), **{kind: limit}))

        optional = [rewrite for rewrite in failed.rewrites if rewrite.kind == "optional"]
        plans = [rewrite for rewrite in failed.rewrites if rewrite.kind == "plan"]
        # A rule that never returned was not counted. It is at fault if stopping before it helps.
        if failed.in_progress and failed.in_progress.rule and not fails(optional=len(optional)):
            return self._rewrite_lead(failed.in_progress, optional)
        count = first_bad("optional", len(optional))
        rewrite = optional[count - 1] if count else None
        if rewrite and not rewrite.rule:  # it is a user's pass, and those are counted first
            members = self._suspects.members(optional[:count], removed)
            n = _fewest(members, lambda some: fails(members[len(some) :], optional=count))
            part = members[n - 1]
            before = [*self._suspects.replacements, *self._suspects.passes[: part.position]]
            fault = Fault(part.name, replace(rewrite, pass_name=part.name))
            return _Lead(fault, [part], {x: x.name for x in before})
        # A rewrite may only have made the kernel whose plan is at fault.
        if plans and not (rewrite and rewrite.pass_name in _GRAPH_PASSES) and not fails(plan=0):
            return self._rewrite_lead(plans[first_bad("plan", len(plans)) - 1], [])
        if rewrite:
            return self._rewrite_lead(rewrite, optional[: count - 1])
        if spare := [x for x in self._suspects.replacements if x not in removed]:
            without = report(spare, optional=0)
            if without.code != "E_UNSUPPORTED_OP" and not without.same_failure(failed.report):
                n = _fewest(spare, lambda some: not fails(some, optional=0))
                return self._converter_lead(spare[n - 1])
            spare = [] if without.code == "E_UNSUPPORTED_OP" else spare
        return self._required_lead([*removed, *spare], changes, failed)

    def _rewrite_lead(self, rewrite: RewriteRecord, before: Sequence[RewriteRecord]) -> _Lead:
        suspects = self._suspects
        earlier = {x: x.name for x in (*suspects.replacements, *suspects.passes)}
        passes = {x.rule: x.pass_name for x in before if x.pass_name != rewrite.pass_name}
        earlier |= {part: passes[part.name] for part in suspects.rules(*passes)}
        parts = suspects.rules(rewrite.rule, rewrite.pass_name)
        return _Lead(Fault(rewrite.pass_name, rewrite), parts, earlier)

    def _converter_lead(self, part: Part) -> _Lead:
        return _Lead(Fault(part.name, converter=str(self._suspects.converters[part])), [part])

    def _required_lead(
        self, removed: Sequence[Part], changes: dict[str, object], failed: Trial
    ) -> _Lead | None:
        """Blames the user's converter of the first operator that fails, or a required step."""
        own = {part: x for part, x in self._suspects.converters.items() if part not in removed}
        place, first = failed.report.location, None
        if own or failed.report.phase == "verify":
            first = self._first_failing(self._case(removed, **changes), failed)
        for part in (x for x in reversed(own) if first and own[x].serves(first.kind)):
            return self._converter_lead(part)
        if failed.in_progress:
            name = failed.report.pass_name or failed.in_progress.pass_name
            step = replace(failed.in_progress, pass_name=name, kind="required")
            return self._rewrite_lead(step, []) if name else None
        if failed.report.phase == "verify":
            place = first.location if first else None
        for step in (x for x in failed.rewrites if x.kind == "required" and x.location == place):
            return self._rewrite_lead(step, [])
        return None

    def _first_failing(self, case: DebugCase, failed: Trial) -> Operator | None:
        graph = None
        with contextlib.suppress(TesseraError):  # the model imports only without a converter
            graph = case.graph(failed.sample, has_imported=failed.report.phase != "import")
        if graph is None:
            return None
        search = OperatorSearch(graph, case, failed.report, case.limits.seconds or DEFAULT_TIMEOUT)
        first = search.first_failing()
        self._compiles += len(search.reports)
        return None if first is None else graph.operators[first]


def _fewest(parts: Sequence[Part], suffice: Callable[[Sequence[Part]], bool]) -> int:
    """Returns how many of the first parts suffice, given that none do not and all do."""
    return bisect_left(range(len(parts)), True, 1, key=lambda n: suffice(parts[:n]))


def _may_be_the_compilers(report: Report) -> bool:
    is_outside = report.blame == "inputs" or report.code in _NOT_THE_COMPILERS
    return not is_outside and report.phase != "export"
