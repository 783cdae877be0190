"""What the benchmarks share."""

from __future__ import annotations

import multiprocessing
import platform
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def fresh_process() -> ProcessPoolExecutor:
    """One new interpreter, which keeps its globals from one submitted function to the next."""
    return ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn"))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def cpu_name() -> str:
    text = Path("/proc/cpuinfo").read_text()
    name = re.search(r"^model name\s*:\s*(.*)$", text, re.MULTILINE)
    vectors = next((flag for flag in ("avx512f", "avx2", "asimd") if flag in text.split()), None)
    return (name[1] if name else platform.machine()) + (f" ({vectors})" if vectors else "")
