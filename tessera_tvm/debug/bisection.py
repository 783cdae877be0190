"""Finds the one rewrite or plan behind a failure, and options that avoid it.

The compiler numbers its optional rewrites, and can stop after any number of them, like LLVM's
`-opt-bisect-limit`. A binary search finds the first rewrite that brings the failure. Kernels' plans
are numbered and searched separately.
"""

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from tessera_tvm.base.errors import OptionError
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug.cases import DebugCase, describe_options, open_case
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.triage import first_divergence
from tessera_tvm.debug.trial import RewriteRecord, Trial, run_trial, supervise
from tessera_tvm.passes.pipeline import LEVELS, disabled_names
from tessera_tvm.verify.verification import WITHOUT_PRECISION

_Changes = dict[str, Any]  # arguments for `compile` that override the user's

_MAX_FAULTS = 4
_GRAPH_PASSES = {step.name for step in LEVELS["graph"]}


@dataclass(frozen=True, repr=False)
class Bisection:
    """The result of `bisect`, with None for anything not found."""

    report: Report  # for the model with the options that were given
    culprit: str | None = None  # the pass's name
    rewrite: RewriteRecord | None = None
    workaround: _Changes | None = None  # verified options to change; {} for a healthy model
    compiles: int = 1

    def as_dict(self) -> dict[str, object]:
        return {
            "culprit": self.culprit,
            "rewrite": self.rewrite and asdict(self.rewrite),
            "workaround": self.workaround and describe_options(self.workaround),
            "compiles": self.compiles,
            "report": self.report.as_dict(),
        }

    def __repr__(self) -> str:
        if self.report.ok:
            return f"{self.report}\nThere is nothing to bisect."
        workaround = describe_options(self.workaround or {})
        options = ", ".join(f"{name}={value!r}" for name, value in workaround.items())
        rows = {
            "culprit": self.culprit or "no single pass was found",
            "rewrite": self.rewrite,
            "workaround": f"{options} (run and verified)" if options else "none was found",
            "compiles": self.compiles,
        }
        return "\n".join([repr(self.report), *(f"{k:<11}{v}" for k, v in rows.items() if v)])


def bisect(source: object, example_inputs: object = None, **options: object) -> Bisection:
    """Finds the pass and the rewrite behind an error, a crash, a hang or a wrong answer.

    The arguments are those of `triage`. `timeout` and `memory_limit` apply to each compile.
    """
    return bisect_case(open_case(source, example_inputs, options))


def bisect_case(case: DebugCase) -> Bisection:
    case.require_source("bisect")
    found = supervise(case, _Bisector(case).run)
    if isinstance(found, Report):
        return Bisection(found)
    if found.workaround and "extra_passes" in found.workaround:  # the child sent their positions
        passes = check_options(**case.options).extra_passes
        found.workaround["extra_passes"] = [passes[n] for n in found.workaround["extra_passes"]]
    return found


@dataclass(frozen=True)
class _Suspect:
    rewrite: RewriteRecord | None
    extra_pass: int | None = None  # the position of the user's pass, if it is one


class _Bisector:
    """Runs one bisection. `changes` override the options, with `extra_passes` given by index."""

    def __init__(self, case: DebugCase) -> None:
        self._given = case
        self._passes = check_options(**case.options).extra_passes
        self._compiles = 0

    def _trial(self, changes: _Changes, **limits: int) -> Trial:
        self._compiles += 1
        return run_trial(self._case(changes), limits)

    def _case(self, changes: _Changes) -> DebugCase:
        passes = [self._passes[n] for n in self._kept_passes(changes)]
        case = self._given.with_options(**changes)
        return case.with_options(extra_passes=passes) if self._passes else case

    def _kept_passes(self, changes: _Changes) -> list[int]:
        return list(changes.get("extra_passes", range(len(self._passes))))

    def run(self) -> Bisection:
        first = self._trial({})
        if first.report.ok or first.report.phase in ("export", "import"):
            return Bisection(first.report, workaround={} if first.report.ok else None)
        fault = self._locate({}, first)
        culprit = fault.rewrite.pass_name if fault.rewrite else first.report.pass_name or None
        workaround = self._work_around(fault, first)
        return Bisection(first.report, culprit, fault.rewrite, workaround, self._compiles)

    def _locate(self, changes: _Changes, failed: Trial) -> _Suspect:
        if self._case(changes).options.get("precision") and failed.report.phase == "verify":
            # The build without the precision is verified too, and has its own numbering.
            plain = changes | WITHOUT_PRECISION
            if (again := self._trial(plain)).report.same_failure(failed.report):
                changes, failed = plain, again

        def fails(**limits: int) -> bool:
            return self._trial(changes, **limits).report.same_failure(failed.report)

        def first_bad(kind: str, count: int) -> int:
            """Finds the fewest rewrites of a kind that cause the failure, given that `count` do."""
            return bisect_left(range(count), True, key=lambda limit: fails(**{kind: limit}))

        optional = [rewrite for rewrite in failed.rewrites if rewrite.kind == "optional"]
        plans = [rewrite for rewrite in failed.rewrites if rewrite.kind == "plan"]
        # A rule that never returned was not counted. It is at fault if stopping before it helps.
        if failed.in_progress and failed.in_progress.rule and not fails(optional=len(optional)):
            return _Suspect(failed.in_progress)
        count = first_bad("optional", len(optional))
        rewrite = optional[count - 1] if count else None
        if rewrite and not rewrite.rule:  # it is a user's pass, and those are counted first
            return _Suspect(rewrite, self._kept_passes(changes)[count - 1])
        # A rewrite may only have made the kernel whose plan is at fault.
        if plans and not (rewrite and rewrite.pass_name in _GRAPH_PASSES) and not fails(plan=0):
            return _Suspect(plans[first_bad("plan", len(plans)) - 1])
        return _Suspect(rewrite or self._required_step(changes, failed))

    def _required_step(self, changes: _Changes, failed: Trial) -> RewriteRecord | None:
        """Blames a required step: the one that failed, or one where the values diverge."""
        if failed.in_progress:
            name = failed.report.pass_name or failed.in_progress.pass_name
            return replace(failed.in_progress, pass_name=name, kind="required")
        place = failed.report.location
        if failed.report.phase == "verify":
            first = first_divergence(self._case(changes), failed.sample, failed.report)
            place = first.location if first else None
        required = (x for x in failed.rewrites if x.kind == "required" and x.location == place)
        return next(required, None)

    def _workarounds(self, fault: _Suspect, changes: _Changes) -> Iterator[_Changes]:
        if fault.extra_pass is not None:
            others = [n for n in self._kept_passes(changes) if n != fault.extra_pass]
            yield changes | {"extra_passes": others}
        elif fault.rewrite:
            disabled = sorted(check_options(**self._case(changes).options).disabled)
            for name in dict.fromkeys((fault.rewrite.rule, fault.rewrite.pass_name)):
                if name not in disabled and _is_optional(name):
                    yield changes | {"disabled_passes": [*disabled, name]}

    def _work_around(self, fault: _Suspect, failed: Trial) -> _Changes | None:
        """Disables the rule, or else its pass. If another fault then shows, bisects that too."""
        changes: _Changes = {}
        for _ in range(_MAX_FAULTS):
            remaining = None
            for candidate in self._workarounds(fault, changes):
                trial = self._trial(candidate)
                if trial.report.ok:
                    return candidate
                remaining = remaining or (candidate, trial)
            if remaining is None:
                break
            changes, failed = remaining
            fault = self._locate(changes, failed)
        needed = {name: value for name, value in changes.items() if name == "extra_passes"}
        for level in reversed(range(min(check_options(**self._given.options).opt_level, 2))):
            if self._trial(needed | {"opt_level": level}).report.ok:
                return needed | {"opt_level": level}
        return None


def _is_optional(name: str) -> bool:
    try:
        return bool(disabled_names([name]))
    except OptionError:
        return False
