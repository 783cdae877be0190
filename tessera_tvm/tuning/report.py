"""Shows a tuning run's progress, and reports its results as data and as a table."""

import contextlib
import dataclasses
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from html import escape

from tessera_tvm.base import progress
from tessera_tvm.base.display import Document, Table
from tessera_tvm.base.notebook import notebook_shell
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult
from tessera_tvm.tuning.scheduler import OnTrial
from tessera_tvm.tuning.tasks import Task

_NOTABLE_SHARE = 0.25  # of the model's time; a warning says so if this much cannot be searched


@dataclass(frozen=True)
class Row:
    """The results for the kernels that share one workload."""

    key: Key
    kernels: list[str]  # their names in Schedule IR and in profiles
    where: str
    sites: int
    plans: int | None  # an upper bound on the size of its search space; None if it takes traces
    before: float  # the seconds that one call of the model spends in it
    after: float
    trials: list[TrialResult]  # those of this run only
    kept: TrialResult | None  # its `note` is the policy under which it was found
    obstacle: str = ""  # why it cannot be tuned
    spent: float = 0.0  # the seconds of the budget that it took
    note: str = ""  # anything else to know of it, such as that its kept plan was withdrawn

    @property
    def name(self) -> str:
        return ", ".join(self.kernels)

    @property
    def trouble(self) -> str:
        """Says why tuning could do nothing for it, if that is so."""
        if self.obstacle:
            return f"cannot be tuned: {self.obstacle}"
        if self.trials and not any(trial.ratio for trial in self.trials):
            return f"had no candidate that works; the first failed with {self.trials[0].note}"
        return ""

    def plan(self, verbose: bool) -> str:
        if self.kept is None:
            return "not tunable" if self.obstacle else "default"
        return plan_text(self.kept.plan) if verbose else "tuned" if self.kept.ratio else "database"


@dataclass
class Report:
    """The results for a model. `before` and `after` are the seconds of one call."""

    model: str
    sizes: list[dict[str, int]]
    measured: bool = False
    before: float = 0.0
    after: float = 0.0
    rows: list[Row] = field(default_factory=list)

    def as_dict(self) -> dict[str, object]:
        return dataclasses.asdict(self)

    def table(self, verbose: bool = False) -> str:
        return str(self.document(verbose))

    def share(self, row: Row) -> float:
        return row.before / (sum(x.before for x in self.rows) or 1)

    def warning(self) -> str:
        """Names the kernels that tuning could not help, if they take much of the time."""
        rows = [row for row in self.rows if row.trouble]
        if (share := sum(map(self.share, rows))) < _NOTABLE_SHARE:
            return ""
        return (
            f"{share:.1%} of the time of {self.model} is in kernels that were not tuned, "
            f"above all {rows[0].name}, which {rows[0].trouble}"
        )

    def document(self, verbose: bool = False) -> Document:
        times = ["before ms", "after ms"] if self.measured else ["estimated ms", "plans"]
        counts = ["budget s", "tried", "failed"] * any(row.trials for row in self.rows)
        header = ["kernel", "workload", "sites", "share", *times, *counts, "plan"]
        lines = []
        for row in self.rows:
            plans = "traces" if row.plans is None else f"{row.plans:,}"
            workload = str(row.key) if verbose else _shortened(row.key)
            line = [row.name, workload, str(row.sites), f"{self.share(row):.1%}"]
            line += [
                f"{1e3 * row.before:.3f}",
                f"{1e3 * row.after:.3f}" if self.measured else plans,
            ]
            failed = sum(not trial.ratio for trial in row.trials)
            line += [f"{row.spent:.1f}", str(len(row.trials)), str(failed)] * bool(counts)
            lines.append([*line, row.plan(verbose)])
        at = "".join(f" at {plan_text(sizes)}" for sizes in self.sizes if sizes)
        change = "not measured"
        if self.measured:
            change = f"{1e3 * self.before:.3f} ms before, {1e3 * self.after:.3f} ms after"
            change += f" ({self.before / self.after:.3f}x)" if self.after else ""
        table = Table(header, lines, "<<" + ">" * (len(header) - 3))
        return Document(f"{self.model}{at}: {change}", table, *self._remarks())

    def _remarks(self) -> list[str]:
        """Returns a sentence for each distinct remark, with the kernels that it is about."""
        names = defaultdict[str, list[str]](list)
        for row in self.rows:
            for remark in filter(None, (row.trouble, row.note)):
                names[remark] += row.kernels
        return [f"{', '.join(kernels)}: {remark}" for remark, kernels in names.items()]


def _shortened(key: Key) -> str:
    """Describes a workload by its sizes. The kernel's name has its operators already."""
    shape = key.shape if len(key.shape) <= 32 else f"{key.shape[:29]}..."
    return f"{key.op} {shape} {key.dtype}" if "#" not in key.op else f"{shape} {key.dtype}"


def plan_text(fields: Fields) -> str:
    return " ".join(f"{name}={str(value)[:24]}" for name, value in fields.items())


def is_interactive() -> bool:
    return sys.stderr.isatty() or notebook_shell() is not None


Bar = Iterator[Callable[[float, str], None]]  # yields a function of the share done and a caption


@contextlib.contextmanager
def _terminal_bar() -> Bar:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    console = Console(stderr=True)
    # A refresh thread would disturb timings, and might hold a lock at a fork.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        line = bar.add_task("profiling", total=1)
        yield lambda done, text: bar.update(line, completed=done, description=text, refresh=True)


@contextlib.contextmanager
def _notebook_bar() -> Bar:
    from IPython.display import HTML, display

    handle = display(HTML("<progress></progress> profiling"), display_id=True)
    try:
        yield lambda done, text: handle.update(
            HTML(f'<progress value="{done}"></progress> {escape(text)}')
        )
    finally:
        handle.update(HTML(""))


@contextlib.contextmanager
def trial_progress(budget: float, verbose: bool) -> Iterator[OnTrial]:
    """Yields a function to call after each trial. A terminal or a notebook gets a progress bar."""
    start, count = time.monotonic(), 0
    bar = _notebook_bar if notebook_shell() else _terminal_bar

    def notify(task: Task, trial: TrialResult) -> None:
        nonlocal count
        count += 1
        if verbose:
            outcome = trial.note or f"{trial.ratio:.3f}" + " (not measured)" * (not trial.measured)
            print(f"{task.kernels[0]}: {plan_text(trial.plan)}: {outcome}", file=sys.stderr)
        if draw:
            done = (time.monotonic() - start) / (budget or 1)
            draw(done, f"{count} candidates; {task.kernels[0]}")

    with progress.hidden(), bar() if is_interactive() else contextlib.nullcontext() as draw:
        yield notify
