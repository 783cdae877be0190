"""Shows the compiler's current step on a terminal."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tessera_tvm.base.progress import listen


@contextmanager
def show_progress(name: str) -> Iterator[None]:
    """Keeps one line on standard error up to date with the current step, and then erases it."""
    if not sys.stderr.isatty():
        yield
        return
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = (SpinnerColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(f"{name}: starting", total=None)

        def show(phase: str, step: str) -> None:
            progress.update(task, description=f"{name}: {phase}: {step}")

        with listen(show):
            yield
