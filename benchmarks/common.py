"""Helpers for the benchmarks, which print Markdown and send their progress to standard error."""

from __future__ import annotations

import argparse
import multiprocessing
import platform
import re
import statistics
import sys
import time
import timeit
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


def median_seconds(call: Callable[[], object], duration: float) -> float:
    """Calls a function once to warm up and then for about `duration`, and returns the median."""
    calls = max(2, round(duration / timeit.timeit(call, number=1)))
    return statistics.median(timeit.repeat(call, number=1, repeat=calls))


def seconds_in_turns(
    calls: Sequence[Callable[[], object]], turns: int, duration: float, pause: float
) -> list[float]:
    """Returns each function's best turn. A `pause` lets the last one's threads stop spinning."""
    best = [float("inf")] * len(calls)
    for _ in range(turns):
        for number, call in enumerate(calls):
            time.sleep(pause)
            best[number] = min(best[number], median_seconds(call, duration))
    return best


def add_search_options(parser: argparse.ArgumentParser) -> None:
    """Adds the options of the two benchmarks that search for slow kernels."""
    from tessera_tvm.base.config import usable_cores  # other benchmarks time this import

    parser.add_argument("--symbolic", action="store_true", help="leave every size free that can be")
    parser.add_argument("--channels-last", action="store_true", help="give images as NHWC")
    parser.add_argument("--threads", type=int, default=usable_cores())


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
    flags = ", ".join(filter(cpu_flags().__contains__, known))
    return f"{name[1] if name else platform.machine()} ({flags})"
