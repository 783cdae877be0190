"""Records, reports, saves and compares profiles of compiled models."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from tessera_tvm.base import display
from tessera_tvm.base.display import Document, Heading, Part, Table, format_si
from tessera_tvm.base.errors import ArtifactError, OptionError
from tessera_tvm.base.files import write_text
from tessera_tvm.base.filetypes import refuse_placeholder
from tessera_tvm.profiling.roofline import Roofline
from tessera_tvm.profiling.runs import Row, Run, run_of
from tessera_tvm.runtime.recording import Recorder

_FORMAT, _VERSION = "tessera-profile", 1
_MOST_RUNS = 4


def _share(part: float | None, whole: float) -> str:
    return f"{part / whole:.0%}" if part is not None and whole else "-"


# For each metric, the titles of its columns and the functions that format their cells.
METRICS: dict[str, dict[str, Callable[[Row], str]]] = {
    "flops": {
        "FLOPs": lambda row: format_si(row.flops),
        "of peak": lambda row: _share(row.arithmetic_seconds, row.seconds),
    },
    "bandwidth": {
        "bytes": lambda row: format_si(row.bytes),
        "of bandwidth": lambda row: _share(row.memory_seconds, row.seconds),
    },
    "occupancy": {"occupancy": lambda row: _share(row.occupancy, 1)},
}


def check_metrics(metrics: str | Iterable[str] | None) -> list[str] | None:
    if metrics is None:
        return None
    is_list = isinstance(metrics, Iterable) and not isinstance(metrics, str)
    names = [str(x).strip() for x in (metrics if is_list else str(metrics).split(","))]
    if unknown := [name for name in names if name not in METRICS]:
        hint = f"use any of {', '.join(METRICS)}"
        raise OptionError(f"there is no metric {unknown[0]!r}", where="metrics", hints=hint)
    return names


def _check_top(top: object) -> None:
    if top is not None and not (isinstance(top, int) and top >= 0):
        raise OptionError(f"top cannot be {top!r}", hints="give a number of rows, or None for all")


def _parts(run: Run, metrics: list[str] | None, top: int | None) -> Iterator[Part]:
    on_gpu = any(row.occupancy is not None for row in run.rows)
    chosen = list(METRICS)[: 2 + on_gpu] if metrics is None else metrics
    columns = {title: cell for name in chosen for title, cell in METRICS[name].items()}

    def table(label: str, rows: dict[str, Row], last: str = "") -> Iterator[Part]:
        lines = [
            [name, f"{x.visits:g}", f"{1e3 * x.seconds:.3f}", _share(x.seconds, run.seconds)]
            + [cell(x) for cell in columns.values()]
            + [x.where.rpartition("/")[2]] * bool(last)
            for name, x in list(rows.items())[:top]
        ]
        header = [label, "launches", "ms", "of call", *columns, *[last] * bool(last)]
        yield Table(header, lines, "<" + ">" * (3 + len(columns)))
        if rest := len(rows) - len(lines):
            yield f"and {rest} more"

    covered = _share(sum(row.seconds for row in run.rows), run.seconds)
    yield Heading(f"{run.label}: {1e3 * run.seconds:.3f} ms a call, {covered} of it in kernels")
    limits = [f"{format_si(rate, 'FLOP/s')} in {dtype}" for dtype, rate in run.peak_flops.items()]
    limits += [f"{format_si(run.peak_bytes, 'B/s')} from memory"] if run.peak_bytes else []
    peak = f" Measured peak: {', '.join(limits)}." if limits else ""
    yield f"The mean of {run.calls} calls on {run.target}, threads={run.threads}.{peak}"
    yield from table("kernel", run.by_kernel(), "first used at")
    yield Roofline(run)
    if any(row.module for row in run.rows):
        yield Heading("By module")
        yield from table("module", run.by_module())


def _changes(label: str, before: dict[str, Row], after: dict[str, Row], top: int | None) -> Table:
    """Lists the times of two runs side by side, starting with the largest change."""
    pairs = {
        name: [1e3 * side[name].seconds if name in side else 0.0 for side in (before, after)]
        for name in before | after
    }
    ranked = sorted(pairs.items(), key=lambda item: -abs(item[1][1] - item[1][0]))[:top]
    rows = [[name, f"{old:.3f}", f"{new:.3f}", f"{new - old:+.3f}"] for name, (old, new) in ranked]
    return Table([label, "before, ms", "after, ms", "change"], rows, "<>>>")


def comparison_parts(before: Run, after: Run, top: int | None) -> Iterator[Part]:
    times = f"{1e3 * before.seconds:.3f} ms before, {1e3 * after.seconds:.3f} ms after"
    yield Heading(f"{after.label}: {times} ({before.seconds / after.seconds:.2f}x the speed)")
    yield _changes("kernels", before.by_kind(), after.by_kind(), top)
    if any(row.module for row in after.rows):
        yield Heading("By module")
        yield _changes("module", before.by_module(), after.by_module(), top)


class Profile(display.Displayed):
    """The costs of some calls. `runs` has one entry per model and set of sizes, longest first."""

    def __init__(self, name: str, runs: Iterable[Run] = ()) -> None:
        self.name, self._runs, self._was_shown = name, list(runs), False

    @property
    def runs(self) -> list[Run]:
        return self._runs

    def report(
        self, metrics: str | Iterable[str] | None = None, top: int | None = 15, show: bool = True
    ) -> Document:
        """Shows time, FLOPs, bytes and their shares of the peak, by kernel and by module.

        Args:
            metrics: Any of "flops", "bandwidth" and "occupancy". By default, all that apply.
            top: How many rows a table has; None for all.
            show: Whether to print or display the report, as well as return it.
        """
        _check_top(top)
        chosen, runs = check_metrics(metrics), self.runs
        shown = runs if top is None else runs[:_MOST_RUNS]
        parts = [part for run in shown for part in _parts(run, chosen, top)]
        if rest := len(runs) - len(shown):
            parts.append(f"and {rest} more models or sizes; top=None shows them")
        report = Document(f"Profile {self.name}".strip(), *parts or ["No model was called."])
        self._was_shown |= bool(show)
        return display.show(report) if show else report

    def roofline(self) -> Roofline:
        """Returns the roofline plot of the longest run."""
        if not self.runs:
            raise OptionError("no model was called", hints="call one inside the session")
        return Roofline(self.runs[0])

    def compare(self, earlier: Profile | str | os.PathLike[str], top: int | None = 10) -> Document:
        """Reports the changes since another profile or a saved one, pairing runs by their label."""
        _check_top(top)
        other = earlier if isinstance(earlier, Profile) else load(earlier)
        old, parts = other.runs[:], list[Part]()
        only_pair = len(old) == len(self.runs) == 1
        for run in self.runs:
            if match := next((x for x in old if only_pair or x.label == run.label), None):
                old.remove(match)
                parts += comparison_parts(match, run, top)
            else:
                parts.append(f"{run.label} ran only in this profile.")
        parts += (f"{run.label} ran only in the earlier profile." for run in old)
        return Document(f"Profile {self.name}".strip() + ", against an earlier one", *parts)

    def as_dict(self) -> dict[str, object]:
        runs = [dataclasses.asdict(run) for run in self.runs]
        return {"format": _FORMAT, "version": _VERSION, "name": self.name, "runs": runs}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the profile as JSON, which `profile.load` reads."""
        write_text(path, json.dumps(self.as_dict(), indent=1) + "\n")

    def __repr__(self) -> str:
        return str(self.report(show=False))

    def _repr_html_(self) -> str:
        return self.report(show=False)._repr_html_()


class Session(Profile):
    """Records every call of a compiled model, from any thread, within its `with` block."""

    def __init__(self, name: str, reports: bool) -> None:
        super().__init__(str(name))
        self._recorder, self._reports = Recorder(eager=True), reports

    def __enter__(self) -> Self:
        self._recorder.__enter__()
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        self._recorder.__exit__()
        if self._reports and failure is None and not self._was_shown:
            self.report()

    @property
    def runs(self) -> list[Run]:
        return [run_of(x) for x in sorted(self._recorder.totals(), key=lambda x: -x.duration)]

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes a Chrome trace, which Perfetto opens."""
        self._recorder.save_trace(path, self.name or "tessera")


def session(name: str = "") -> Session:
    """Records the calls within a `with` block. The session's `report()` shows them."""
    return Session(name, reports=False)


def reporting_session(name: str = "") -> Session:
    """Records like `profile.session`, and shows the report as the block ends if none was shown."""
    return Session(name, reports=True)


def load(path: str | os.PathLike[str]) -> Profile:
    """Reads a profile that `save` wrote."""
    try:
        refuse_placeholder(path)
        data = json.loads(Path(path).read_text())
        if (data["format"], data["version"]) != (_FORMAT, _VERSION):
            raise ValueError(f"this release reads version {_VERSION} of {_FORMAT}")
        runs = (Run(**x | {"rows": tuple(Row(**row) for row in x["rows"])}) for x in data["runs"])
        repr(profile := Profile(data["name"], runs))  # the report checks every field
        return profile
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        message = f"{path} is not a profile that can be read: {error}"
        raise ArtifactError(message, hints="give a JSON file that a profile's save wrote") from None
