"""Implements `bisect`, and its result: the passes or converters at fault, and a way around them."""

from dataclasses import asdict, dataclass
from typing import Any

from tessera_tvm.debug.cases import DebugCase, describe_options, open_case
from tessera_tvm.debug.fault_search import Fault, FaultSearch
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.supervision import supervise
from tessera_tvm.debug.suspects import Suspects
from tessera_tvm.debug.trial import RewriteRecord


@dataclass(frozen=True, repr=False)
class Bisection:
    """The result of `bisect`, with None for anything not found."""

    report: Report  # for the model with the options that were given
    faults: tuple[Fault, ...] = ()  # in the order in which they were found
    workaround: dict[str, Any] | None = None  # verified options to change; {} for a healthy model
    compiles: int = 1
    remedy: str = ""  # the workaround in words, or one that options cannot express

    @property
    def culprit(self) -> str | None:
        """The name of the first pass or converter that was found at fault."""
        return self.faults[0].culprit if self.faults else None

    @property
    def rewrite(self) -> RewriteRecord | None:
        """The first fault's rewrite, with its rule and its line."""
        return self.faults[0].rewrite if self.faults else None

    @property
    def culprits(self) -> tuple[str, ...]:
        """The names of all the passes and converters that take part in a fault."""
        names = (x for fault in self.faults for x in (fault.culprit, *fault.together_with))
        return tuple(dict.fromkeys(names))

    def as_dict(self) -> dict[str, object]:
        return {
            "culprit": self.culprit,
            "culprits": list(self.culprits),
            "rewrite": self.rewrite and asdict(self.rewrite),
            "faults": [asdict(fault) for fault in self.faults],
            "workaround": self.workaround and describe_options(self.workaround),
            "remedy": self.remedy,
            "compiles": self.compiles,
            "report": self.report.as_dict(),
        }

    def __repr__(self) -> str:
        if self.report.ok:
            return f"{self.report}\nThere is nothing to bisect."
        if not self.faults and (self.report.blame == "inputs" or self.report.phase == "export"):
            return f"{self.report}\nThere is nothing to bisect: no pass or converter is involved."
        rows = [] if self.faults else [("culprit", "no single pass was found")]
        for fault in self.faults:
            others = " and ".join(fault.together_with)
            rows.append(
                ("culprit", fault.culprit + f", only together with {others}" * bool(others))
            )
            if fault.rewrite and str(fault.rewrite) != fault.culprit:
                rows.append(("rewrite", str(fault.rewrite)))
            rows += [("converter", fault.converter)] if fault.converter else []
        remedy = f"{self.remedy} (run and verified)" if self.remedy else "none was found"
        rows += [("workaround", remedy), ("compiles", str(self.compiles))]
        return "\n".join([repr(self.report), *(f"{label:<11}{text}" for label, text in rows)])


def bisect(source: object, example_inputs: object = None, **options: object) -> Bisection:
    """Finds the passes or converters behind an error, a crash, a hang or a wrong answer.

    The arguments are those of `triage`. `timeout` and `memory_limit` apply to each compile.
    """
    return bisect_case(open_case(source, example_inputs, options))


def bisect_case(case: DebugCase) -> Bisection:
    case.require_source("bisect")
    found = supervise(case, FaultSearch(case).run)
    if isinstance(found, Report) and found.code == "E_CRASH" and found.phase == "import":
        found = supervise(case, FaultSearch(case).run, prepare="export")
    if isinstance(found, Report):
        return Bisection(found.without_tools("bisect"))
    report = found.report.without_tools("bisect")
    if found.removed is None:
        return Bisection(report, found.faults, None, found.compiles)
    options = Suspects(case).options(found.removed) | found.changes
    converters = [f"remove the converter {x.name}" for x in found.removed if x.kind == "converter"]
    settings = [f"{name}={value!r}" for name, value in describe_options(options).items()]
    remedy = ", ".join([*converters, *settings])
    return Bisection(report, found.faults, None if converters else options, found.compiles, remedy)
