"""Turns an exception in a user's code into a `TesseraError` that points at the user's line."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tessera_tvm.base.errors import ExportError, Location, TesseraError
from tessera_tvm.base.user_code import is_user_code

T = TypeVar("T")


def innermost_user_line(frames: Iterable[tuple[str, int]]) -> Location | str:
    """Returns the last (file, line) that lies outside Python, Tessera, TVM and PyTorch, or ""."""
    places = [Location(file, line) for file, line in frames if is_user_code(file)]
    return places[-1] if places else ""


@contextmanager
def wrap_errors(
    action: str, phase: str = "export", code: str = "E_EXPORT_FAILED"
) -> Iterator[None]:
    """Re-raises any other exception as a `TesseraError`, with the original as its cause."""
    try:
        yield
    except TesseraError:
        raise
    except (Exception, SystemExit) as error:
        frames = [(f.filename, f.lineno or 0) for f in traceback.extract_tb(error.__traceback__)]
        if isinstance(error, SyntaxError) and error.filename:
            frames.append((error.filename, error.lineno or 0))
        raise (ExportError if code == "E_EXPORT_FAILED" else TesseraError)(
            f"{action} raised {type(error).__name__}: {error}",
            code="E_OOM" if isinstance(error, MemoryError) else code,
            where=innermost_user_line(frames),
            hints="the traceback is in a report's details, and --traceback shows it",
            phase=phase,
        ) from error


def result_or_error(work: Callable[[], T]) -> T | TesseraError:
    """Returns an error instead of raising it, so that a child process can send it to its parent."""
    try:
        return work()
    except TesseraError as error:
        return error
