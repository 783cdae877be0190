"""Shrinks a failing model to the few operators that its failure needs."""

import os
import tempfile
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path

from tessera_tvm.base import dumps
from tessera_tvm.base.errors import OptionError
from tessera_tvm.base.options import check_number
from tessera_tvm.debug.cases import DEFAULT_TIMEOUT, DebugCase, open_case
from tessera_tvm.debug.crash_dumps import write_dump
from tessera_tvm.debug.delta_debugging import OperatorSearch
from tessera_tvm.debug.operators import Operator
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.supervision import supervise
from tessera_tvm.debug.trial import run_trial
from tessera_tvm.verify.samples import SampleSpec
from tessera_tvm.verify.verification import WITHOUT_PRECISION

_SCRIPT = """\
{summary}
#
# The model, its inputs and its options are in this folder. The exit status is 1 while
# it fails in this way, 2 if it fails in another, and 0 once it works.

import sys
from pathlib import Path

import tessera_tvm as tessera

folder = Path(__file__).parent
report = tessera.triage(folder)
print(report)
recorded = tessera.Report.load(folder / "report.json")
sys.exit(0 if report.ok else 1 if report.same_failure(recorded) else 2)
"""


@dataclass(frozen=True, repr=False)
class Reduction:
    """The result of `minimize`."""

    report: Report  # for the small model, which fails as the original does
    operators: tuple[Operator, ...]  # with their locations in the original model
    original_size: int
    compiles: int
    _files: dict[str, bytes]

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Writes a crash dump, with a script that reproduces the failure, and returns its path."""
        summary = textwrap.indent(repr(self), "# ", lambda _: True)
        with dumps.new_folder(folder) as new:
            for name, contents in self._files.items():
                (new / name).parent.mkdir(parents=True, exist_ok=True)
                (new / name).write_bytes(contents)
            (new / "repro.py").write_text(_SCRIPT.format(summary=summary))
        return Path(folder, "repro.py")

    def as_dict(self) -> dict[str, object]:
        return {
            "operators": [{"kind": op.kind, "where": str(op.location)} for op in self.operators],
            "original_size": self.original_size,
            "compiles": self.compiles,
            "report": self.report.as_dict(),
        }

    def __repr__(self) -> str:
        title = f"The failure needs {len(self.operators)} of {self.original_size} operators:"
        return "\n".join([repr(self.report), title, *(f"  {op}" for op in self.operators)])


def minimize(
    source: object,
    example_inputs: object = None,
    *,
    budget: float = DEFAULT_TIMEOUT,
    **options: object,
) -> Reduction:
    """Shrinks a PyTorch or ONNX model that fails. The other arguments are those of `triage`.

    The results of the removed operators become inputs, so the values stay real. After `budget`
    seconds, the smallest failing model so far is returned.

    Raises:
        OptionError: If the model does not fail, or has no graph because its export fails.
    """
    return minimize_case(open_case(source, example_inputs, options), budget)


def minimize_case(case: DebugCase, budget: float) -> Reduction:
    check_number("budget", budget, 0, finite=False)
    found = supervise(case, lambda: _reduce(case, budget), prepare="export")
    if isinstance(found, Report):
        raise _no_graph(found)
    return found


def _no_graph(report: Report) -> OptionError:
    is_known = report.blame == "inputs" or report.category == "environment"
    return OptionError(
        f"there is no graph to shrink: {report.message}",
        where=report.location or report.where,
        phase=report.phase,
        hints=report.hints if is_known else "`triage_components` finds the submodules that fail",
    )


def _reduce(case: DebugCase, budget: float) -> Reduction:
    trial = run_trial(case)
    report, sample = trial.report, trial.sample
    if report.ok:
        hint = "give the inputs and options that it fails with"
        raise OptionError("the model does not fail", hints=hint)
    if report.phase == "export":
        raise _no_graph(report)
    if (graph := case.graph(sample, has_imported=report.phase != "import")) is None:
        raise OptionError("only PyTorch and ONNX models can be shrunk", hints="try `bisect`")
    search = OperatorSearch(graph, _without_needless_precision(case, report), report, budget)
    if (last := search.first_failing()) is not None:
        search.remove_unneeded(last)
    failing = [key for key in search.reports if search.fails(key) and last in (None, key[-1])]
    if chosen := min(failing, key=len, default=None):
        case, sample, report = search.fragment(chosen), SampleSpec(), search.reports[chosen]
    with tempfile.TemporaryDirectory() as folder:
        report = report.without_tools("reduce")
        caveats = write_dump(case, sample, report, Path(folder))
        paths = filter(Path.is_file, Path(folder).rglob("*"))
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    report = replace(report, hints=(*report.hints, *caveats))
    operators = tuple(graph.operators[n] for n in chosen or range(len(graph.operators)))
    return Reduction(report, operators, len(graph.operators), 1 + len(search.reports), files)


def _without_needless_precision(case: DebugCase, failure: Report) -> DebugCase:
    """Drops a reduced precision if the model fails in the same way without it."""
    if not case.options.get("precision") or failure.phase != "verify":
        return case
    full = case.without(*WITHOUT_PRECISION)
    return full if run_trial(full).report.same_failure(failure) else case
