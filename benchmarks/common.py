"""Helpers for the benchmarks, which print Markdown and send their progress to standard error."""

from __future__ import annotations

import multiprocessing
import platform
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


def fresh_process() -> ProcessPoolExecutor:
    """Starts a new interpreter, which keeps its globals between submitted functions."""
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def in_fresh_process(function: Callable[..., T], *arguments: object) -> T:
    with fresh_process() as process:
        return process.submit(function, *arguments).result()


def progress(*words: object) -> None:
    print(*words, file=sys.stderr, flush=True)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def cpu_flags() -> set[str]:
    return set(Path("/proc/cpuinfo").read_text().split())


def cpu_name() -> str:
    text = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*:\s*(.*)$", text, re.MULTILINE)
    known = ("avx2", "avx512f", "avx_vnni", "avx512_vnni", "avx512_bf16", "asimd")
    flags = ", ".join(flag for flag in known if flag in cpu_flags())
    return f"{name[1] if name else platform.machine()} ({flags})"
