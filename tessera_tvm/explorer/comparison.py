"""Compares two builds of a model side by side."""

from collections import Counter
from dataclasses import dataclass

from tessera_tvm.base.display import Displayed, Document, Heading, Table, format_si
from tessera_tvm.base.errors import OptionError
from tessera_tvm.explorer import builds
from tessera_tvm.explorer.diffs import diff_lines
from tessera_tvm.profiling import profiles
from tessera_tvm.profiling.runs import Run, kernel_kind
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.listing import check_level, highlighted

_ROWS = 12


@dataclass(frozen=True, repr=False)
class Diff(Displayed):
    text: str

    def __str__(self) -> str:
        return self.text

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return highlighted(self.text or "No differences.", "diff")


def _summary(artifact: Artifact, run: Run | str) -> dict[str, str]:
    return {
        "target": (artifact.device or artifact.machine).name,
        "kernels": str(len({site.kernel for site in artifact.sites})),
        "launches": str(len(artifact.sites)),
        "weights": format_si(artifact.weights.nbytes, "B"),
        "arena": format_si(artifact.arena_bytes, "B"),
        "a call": f"{1e3 * run.seconds:.3f} ms" if isinstance(run, Run) else "not measured",
    }


class Comparison(Document):
    """A report on the kernels, memory and times of two builds."""

    def __init__(self, artifacts: list[Artifact], runs: list[Run | str]) -> None:
        self._artifacts = artifacts
        first, second = map(_summary, artifacts, runs)
        old, new = (Counter(kernel_kind(site.kernel) for site in x.sites) for x in artifacts)
        kinds = sorted(old | new, key=lambda kind: -abs(old[kind] - new[kind]))[:_ROWS]
        launches = [[kind, str(old[kind]), str(new[kind])] for kind in kinds]
        timed = [run for run in runs if isinstance(run, Run)]
        super().__init__(
            f"Two builds of {artifacts[0].name}",
            Table(["", "before", "after"], [[x, first[x], second[x]] for x in first], "<>>"),
            *(f"Not measured: {run}" for run in runs if isinstance(run, str) and run),
            Heading("Launches"),
            Table(["kernels", "before", "after"], launches, "<>>"),
            *(profiles.comparison_parts(timed[0], timed[1], _ROWS) if len(timed) == 2 else ()),
        )

    def diff(self, level: str = "schedule") -> Diff:
        """Returns the two builds' IR at one level, as a unified diff."""
        check_level(level)
        before, after = (x.ir(level).splitlines() for x in self._artifacts)
        return Diff("\n".join(diff_lines(before, after)))


def compare(
    before: object, after: object, example_inputs: object = None, measure: bool = True
) -> Comparison:
    """Compares the kernels, memory, times and IR of two compiled models, or of two saved ones.

    A model that can run here is timed, on `example_inputs` or else on random inputs.
    """
    models = [model for x in (before, after) if (model := builds.compiled_model(x, {}))]
    if len(models) < 2:
        raise OptionError("only compiled models can be compared", hints="call compile for each")
    runs = [builds.build(x, example_inputs, {}).measure() if measure else "" for x in models]
    return Comparison([model._artifact for model in models], runs)
