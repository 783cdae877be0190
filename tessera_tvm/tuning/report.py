"""What a tuning run did, as data and as a table."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any

from tessera_tvm.base.display import Document, Table, notebook_shell
from tessera_tvm.base.tuning_records import Key, TrialResult

_MOST_ROWS = 12


@dataclass(frozen=True)
class Row:
    key: Key
    where: str
    sites: int
    plans: int  # in its space, at most
    before: float  # seconds in a call of the model
    after: float
    trials: list[TrialResult]  # of this run
    kept: TrialResult | None


@dataclass
class Report:
    model: str
    sizes: list[dict[str, int]]
    measured: bool = False
    before: float = 0.0
    after: float = 0.0
    rows: list[Row] = field(default_factory=list)

    def as_dict(self) -> dict[str, Any]:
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
            lines.append(
                [name, str(row.sites), f"{1e3 * row.before:.3f}", second, *map(str, counts), plan]
            )
        rest = len(self.rows) - len(lines) + 1
        at = "".join(f" at {plan_text(sizes)}" for sizes in self.sizes if sizes)
        change = "not measured"
        if self.measured:
            change = f"{1e3 * self.before:.3f} ms before, {1e3 * self.after:.3f} ms after"
            change += f" ({self.before / self.after:.3f}x)"
        table, more = Table(lines[0], lines[1:], "<>>>>>"), f"and {rest} smaller kernels"
        return Document(f"{self.model}{at}: {change}", table, more * bool(rest))


def plan_text(fields: dict[str, Any]) -> str:
    return " ".join(f"{name}={str(value)[:24]}" for name, value in fields.items())


def is_watched() -> bool:
    return sys.stderr.isatty() or notebook_shell() is not None


Bar = Iterator[Callable[[float, str], None]]  # of the share that is done, and some words


@contextlib.contextmanager
def _terminal_bar() -> Bar:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    columns = BarColumn(), TextColumn("{task.description}", markup=False)
    # With no thread to refresh it, it neither disturbs a timing nor holds a lock at a fork.
    with Progress(
        *columns, console=Console(stderr=True), transient=True, auto_refresh=False
    ) as bar:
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
def showing_trials(budget: float, verbose: bool) -> Iterator[Callable[[Any, TrialResult], None]]:
    """Yields what to call after each trial. A bar is drawn where someone is watching."""
    start, count = time.monotonic(), 0
    bar = (
        _notebook_bar
        if notebook_shell()
        else _terminal_bar
        if is_watched()
        else contextlib.nullcontext
    )

    def notify(task: Any, trial: TrialResult) -> None:
        nonlocal count
        count += 1
        if verbose:
            outcome = trial.note or f"{trial.ratio:.3f}" + " (not measured)" * (not trial.measured)
            print(f"{task.key}: {plan_text(trial.plan)}: {outcome}", file=sys.stderr)
        if draw:
            draw(
                (time.monotonic() - start) / (budget or 1),
                f"{count} candidates; {str(task.key)[:50]}",
            )

    with bar() as draw:
        yield notify
