"""Shows a tuning run's progress, and reports its results as data and as a table."""

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from html import escape

from tessera_tvm.base import progress
from tessera_tvm.base.display import Document, Table
from tessera_tvm.base.notebook import notebook_shell
from tessera_tvm.base.tuning_records import Fields, Key, TrialResult
from tessera_tvm.tuning.scheduler import OnTrial
from tessera_tvm.tuning.tasks import Task

_MOST_ROWS = 12


@dataclass(frozen=True)
class Row:
    """The results for one task."""

    key: Key
    where: str
    sites: int
    plans: int  # an upper bound on the size of its search space
    before: float  # the seconds that one call of the model spends in it
    after: float
    trials: list[TrialResult]  # those of this run only
    kept: TrialResult | None  # its `note` is the policy under which it was found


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

    def document(self, verbose: bool = False) -> Document:
        times = ["before ms", "after ms"] if self.measured else ["estimated ms", "plans"]
        lines = [["kernel", "sites", *times, "tried", "failed", "plan"]]
        for row in self.rows if verbose else self.rows[:_MOST_ROWS]:
            second = f"{1e3 * row.after:.3f}" if self.measured else f"{row.plans:,}"
            counts = len(row.trials), sum(not x.ratio for x in row.trials)
            plan = (plan_text(row.kept.plan) if verbose else "tuned") if row.kept else "default"
            name = str(row.key)[: None if verbose else 56]
            first = f"{1e3 * row.before:.3f}"
            lines.append([name, str(row.sites), first, second, *map(str, counts), plan])
        rest = len(self.rows) - len(lines) + 1
        at = "".join(f" at {plan_text(sizes)}" for sizes in self.sizes if sizes)
        change = "not measured"
        if self.measured:
            change = f"{1e3 * self.before:.3f} ms before, {1e3 * self.after:.3f} ms after"
            change += f" ({self.before / self.after:.3f}x)"
        table, more = Table(lines[0], lines[1:], "<>>>>>"), f"and {rest} smaller kernels"
        return Document(f"{self.model}{at}: {change}", table, more * bool(rest))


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
            print(f"{task.key}: {plan_text(trial.plan)}: {outcome}", file=sys.stderr)
        if draw:
            done = (time.monotonic() - start) / (budget or 1)
            draw(done, f"{count} candidates; {str(task.key)[:50]}")

    with progress.hidden(), bar() if is_interactive() else contextlib.nullcontext() as draw:
        yield notify
