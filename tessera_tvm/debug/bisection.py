"""Finds the one rewrite or plan behind a failure, and options that avoid it.

The compiler numbers its optional rewrites, and can stop making them after any number. A binary
search finds the first whose making brings the failure. Plans are numbered and searched apart.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tessera_tvm.base.errors import OptionError
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug.replay import open_subject
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.settings import Settings
from tessera_tvm.debug.subject import Subject
from tessera_tvm.debug.triage import first_divergence
from tessera_tvm.debug.trial import Change, Trial, run_trial, supervise
from tessera_tvm.passes.pipeline import LEVELS, disabled_names

_MOST_FAULTS = 4
_GRAPH_PASSES = {step.name for step in LEVELS["graph"]}


@dataclass(frozen=True, repr=False)
class Bisection:
    """`culprit` and `workaround` are None if there is none. A healthy model's workaround is {}."""

    report: Report  # of the model with the options that were given
    culprit: str | None = None  # the pass's name
    rewrite: Change | None = None
    workaround: dict[str, Any] | None = None  # options to change; they were run and verified
    compiles: int = 1

    def _shown_workaround(self) -> dict[str, Any] | None:
        return self.workaround and Settings.of(**self.workaround).described()

    def as_dict(self) -> dict[str, Any]:
        return {
            "culprit": self.culprit,
            "rewrite": self.rewrite and dataclasses.asdict(self.rewrite),
            "workaround": self._shown_workaround(),
            "compiles": self.compiles,
            "report": self.report.as_dict(),
        }

    def __repr__(self) -> str:
        if self.report.ok:
            return f"{self.report}\nThere is nothing to bisect."
        options = ", ".join(f"{k}={v!r}" for k, v in (self._shown_workaround() or {}).items())
        rows = {
            "culprit": self.culprit or "no pass that can be told apart",
            "rewrite": self.rewrite,
            "workaround": f"{options} (run and verified)" if options else "none was found",
            "compiles": self.compiles,
        }
        return "\n".join([repr(self.report), *(f"{k:<11}{v}" for k, v in rows.items() if v)])


def bisect(source: Any, example_inputs: Any = None, **options: Any) -> Bisection:
    """Find the pass and the rewrite behind an error, a crash, a hang or a wrong answer.

    The arguments are those of `triage`. `timeout` and `memory_limit` apply to each compile.
    """
    return search(*open_subject(source, example_inputs, options))


def search(subject: Subject, settings: Settings) -> Bisection:
    subject.require_source("bisect")
    found = supervise(subject, settings, _Bisector(subject, settings).run)
    if isinstance(found, Report):
        return Bisection(found)
    if found.workaround and "extra_passes" in found.workaround:  # passes cross over as positions
        passes = check_options(**settings.options).extra_passes
        found.workaround["extra_passes"] = [passes[n] for n in found.workaround["extra_passes"]]
    return found


@dataclass(frozen=True)
class _Fault:
    change: Change | None
    extra_pass: int | None = None  # the position of the user's pass, if it is one


class _Bisector:
    def __init__(self, subject: Subject, settings: Settings) -> None:
        self._subject, self._given = subject, settings
        self._passes = check_options(**settings.options).extra_passes
        self._compiles = 0

    def _trial(self, changes: dict[str, Any], **limits: int) -> Trial:
        self._compiles += 1
        return run_trial(self._subject, self._settings(changes), limits)

    def _settings(self, changes: dict[str, Any]) -> Settings:
        passes = [self._passes[n] for n in self._kept(changes)]
        return self._given.changed(**changes | ({"extra_passes": passes} if self._passes else {}))

    def _kept(self, changes: dict[str, Any]) -> list[int]:
        return list(changes.get("extra_passes", range(len(self._passes))))

    def run(self) -> Bisection:
        first = self._trial({})
        if first.report.ok or first.report.phase in ("export", "import"):
            return Bisection(first.report, workaround={} if first.report.ok else None)
        fault = self._locate({}, first)
        culprit = fault.change.pass_name if fault.change else first.report.pass_name or None
        workaround = self._work_around(fault, first)
        return Bisection(first.report, culprit, fault.change, workaround, self._compiles)

    def _locate(self, changes: dict[str, Any], failed: Trial) -> _Fault:
        if self._settings(changes).options.get("precision") and failed.report.phase == "verify":
            # The build without the precision is verified too, and numbers its rewrites otherwise.
            plain = changes | {"precision": None, "keep_float32": ()}
            if (again := self._trial(plain)).report.same_failure(failed.report):
                changes, failed = plain, again

        def fails(**limits: int) -> bool:
            return self._trial(changes, **limits).report.same_failure(failed.report)

        def first_bad(kind: str, count: int) -> int:
            """The fewest changes of a kind that fail. `count` of them are known to."""
            good, bad = -1, count
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (good, middle) if fails(**{kind: middle}) else (middle, bad)
            return bad

        made = [change for change in failed.changes if change.kind == "optional"]
        plans = [change for change in failed.changes if change.kind == "plan"]
        # A rule that never returned was not counted. If stopping just before it helps, it is that.
        if failed.trying and failed.trying.rule and not fails(optional=len(made)):
            return _Fault(failed.trying)
        count = first_bad("optional", len(made))
        change = made[count - 1] if count else None
        if change and not change.rule:
            return _Fault(change, self._kept(changes)[count - 1])  # they are the first changes
        # A rewrite may only have made the kernel whose plan is at fault.
        if plans and not (change and change.pass_name in _GRAPH_PASSES) and not fails(plan=0):
            return _Fault(plans[first_bad("plan", len(plans)) - 1])
        return _Fault(change or self._required(changes, failed))

    def _required(self, changes: dict[str, Any], failed: Trial) -> Change | None:
        """What no option can leave out: the step that failed, or a repair where values diverge."""
        if failed.trying:
            name = failed.report.pass_name or failed.trying.pass_name
            return dataclasses.replace(failed.trying, pass_name=name, kind="required")
        place = failed.report.location
        if failed.report.phase == "verify":
            self._subject.focus(failed.recipe)
            first = first_divergence(self._subject, self._settings(changes), failed.report)
            place = first.location if first else None
        return next(
            (c for c in failed.changes if c.kind == "required" and c.location == place), None
        )

    def _avoiding(self, fault: _Fault, changes: dict[str, Any]) -> Iterator[dict[str, Any]]:
        if fault.extra_pass is not None:
            yield changes | {
                "extra_passes": [n for n in self._kept(changes) if n != fault.extra_pass]
            }
        elif fault.change:
            disabled = sorted(check_options(**self._settings(changes).options).disabled)
            for name in dict.fromkeys((fault.change.rule, fault.change.pass_name)):
                if name not in disabled and _is_optional(name):
                    yield changes | {"disabled_passes": [*disabled, name]}

    def _work_around(self, fault: _Fault, failed: Trial) -> dict[str, Any] | None:
        """Leave out the rule, or else its pass. If another fault shows, go on to that one."""
        changes: dict[str, Any] = {}
        for _ in range(_MOST_FAULTS):
            remaining = None
            for candidate in self._avoiding(fault, changes):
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
