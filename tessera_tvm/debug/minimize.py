"""Shrinks a failing model to the few operators that its failure needs."""

from __future__ import annotations

import os
import tempfile
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tessera_tvm.base import dumps
from tessera_tvm.base.errors import OptionError
from tessera_tvm.debug.operators import Operator
from tessera_tvm.debug.replay import open_subject, write_dump
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.settings import DEFAULT_TIMEOUT, Settings
from tessera_tvm.debug.shrinking import Search
from tessera_tvm.debug.subject import Subject
from tessera_tvm.debug.trial import run_trial, simplest_settings, supervise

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
    report: Report  # of the small model, which fails as the original does
    operators: tuple[Operator, ...]  # with their places in the original
    original_size: int
    compiles: int
    _files: dict[str, bytes]

    def save(self, folder: str | os.PathLike[str]) -> Path:
        """Write a crash dump, with a script that reproduces the failure. Returns the script."""
        summary = textwrap.indent(repr(self), "# ", lambda _: True)
        with dumps.new_folder(folder) as new:
            for name, contents in self._files.items():
                (new / name).write_bytes(contents)
            (new / "repro.py").write_text(_SCRIPT.format(summary=summary))
        return Path(folder, "repro.py")

    def as_dict(self) -> dict[str, Any]:
        return {
            "operators": [{"kind": op.kind, "where": str(op.location)} for op in self.operators],
            "original_size": self.original_size,
            "compiles": self.compiles,
            "report": self.report.as_dict(),
        }

    def __repr__(self) -> str:
        title = f"It needs {len(self.operators)} of {self.original_size} operators:"
        return "\n".join([repr(self.report), title, *(f"  {op}" for op in self.operators)])


def minimize(
    source: Any, example_inputs: Any = None, *, budget: float = DEFAULT_TIMEOUT, **options: Any
) -> Reduction:
    """Shrink a PyTorch or ONNX model that fails. The other arguments are those of `triage`.

    What the removed operators computed becomes the inputs, so the values stay real. After `budget`
    seconds, the smallest failing model so far is returned.

    Raises:
        OptionError: If the model does not fail, or has no graph because its export does.
    """
    return shrink(*open_subject(source, example_inputs, options), budget)


def shrink(subject: Subject, settings: Settings, budget: float) -> Reduction:
    if isinstance(budget, bool) or not isinstance(budget, int | float) or not budget >= 0:
        raise OptionError(
            f"budget cannot be {budget!r}", where="budget", hints="give a number of seconds"
        )
    found = supervise(
        subject, settings, lambda: _shrink(subject, settings, budget), importing=False
    )
    if isinstance(found, Report):
        raise _no_graph(found)
    return found


def _no_graph(report: Report) -> OptionError:
    return OptionError(
        f"there is no graph to shrink: {report.message}",
        where=report.location or report.where,
        phase=report.phase,
        hints="`triage_components` finds the submodules that fail",
    )


def _shrink(subject: Subject, settings: Settings, budget: float) -> Reduction:
    trial = run_trial(subject, settings)
    failure = trial.report
    subject.focus(trial.recipe)
    if failure.ok:
        raise OptionError(
            "the model does not fail", hints="give the inputs and options that it fails with"
        )
    if failure.phase == "export":
        raise _no_graph(failure)
    if (
        graph := subject.graph if failure.phase != "import" else subject.graph_without_import
    ) is None:
        raise OptionError("only PyTorch and ONNX models can be shrunk", hints="try `bisect`")
    search = Search(graph, simplest_settings(subject, settings, failure), failure, budget)
    if (last := search.first_failing()) is not None:
        search.fewest(last)
    failing = [key for key in search.reports if search.fails(key) and last in (None, key[-1])]
    chosen = min(failing, key=len, default=None)
    small, report = (
        (search.subject(chosen), search.reports[chosen]) if chosen else (subject, failure)
    )
    with tempfile.TemporaryDirectory() as folder:
        write_dump(small, search.settings if chosen else settings, report, Path(folder))
        files = {file.name: file.read_bytes() for file in Path(folder).iterdir()}
    operators = tuple(graph.operators[n] for n in chosen or range(len(graph.operators)))
    return Reduction(report, operators, len(graph.operators), 1 + len(search.reports), files)
