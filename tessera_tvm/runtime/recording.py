"""Records the time that calls spend at each site, and writes it as a Chrome trace."""

from __future__ import annotations

import atexit
import json
import os
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import numpy as np

from tessera_tvm.base import config
from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.files import write_text
from tessera_tvm.base.logging import LOG
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.frame import Frame

ACTIVE: list[Recorder] = []

_MAX_EVENTS = 200_000  # in a trace; later calls count only towards the totals
_NO_WEIGHTS = np.empty(0, np.uint8)


@dataclass(frozen=True)
class CallStats:
    """The total times of one or more calls of a model with the same symbolic sizes."""

    artifact: Artifact
    threads: int
    sizes: tuple[int, ...]
    count: int
    duration: int  # nanoseconds
    nanoseconds: np.ndarray  # by site
    visits: np.ndarray  # by site


class Recorder:
    """Records the calls of all threads within its `with` block.

    With `only`, it records that model alone, and hides those calls from general recorders.
    """

    def __init__(self, only: Artifact | None = None, eager: bool = False) -> None:
        self.eager = eager  # whether lazy tensors are computed as soon as they are created
        self.only, self._lock = only, threading.Lock()
        self._totals: dict[tuple[int, int, tuple[int, ...]], CallStats] = {}
        self._timeline: list[tuple[int, int, CallStats]] = []  # end time, thread, call
        self._events = 0

    def __enter__(self) -> Self:
        ACTIVE.append(self)
        return self

    def __exit__(self, *_: object) -> None:
        ACTIVE.remove(self)

    def add(self, call: CallStats, end: int) -> None:
        key = id(call.artifact.sites), call.threads, call.sizes
        with self._lock:
            known = self._totals.get(key)
            # A record must not keep the weights alive.
            light = known.artifact if known else replace(call.artifact, weights=_NO_WEIGHTS)
            self._totals[key] = call = replace(call, artifact=light)
            if known:
                fields = ("count", "duration", "nanoseconds", "visits")
                sums = {name: getattr(known, name) + getattr(call, name) for name in fields}
                self._totals[key] = replace(call, **sums)
            if self._events < _MAX_EVENTS:
                self._events += len(call.visits) + 1
                self._timeline.append((end, threading.get_native_id(), call))

    def totals(self) -> list[CallStats]:
        with self._lock:
            return list(self._totals.values())

    def save_trace(self, path: str | os.PathLike[str], name: str) -> None:
        process = {"ph": "M", "name": "process_name", "pid": os.getpid(), "args": {"name": name}}
        events = [process, *(x for entry in list(self._timeline) for x in _events(*entry))]
        write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))


def _events(end: int, thread: int, call: CallStats) -> Iterator[dict[str, object]]:
    """Yields a call's trace events. Kernels are drawn end to end, and a site's visits as one."""

    def event(kind: str, name: str, start: int, length: int, **args: object) -> dict[str, object]:
        times = {"ts": start / 1e3, "dur": length / 1e3, "pid": os.getpid(), "tid": thread}
        return {"ph": "X", "cat": kind, "name": name, **times, "args": args}

    artifact, start = call.artifact, end - int(call.nanoseconds.sum())
    sizes = {x.name: n for x, n in zip(artifact.signature.symbols, call.sizes, strict=True)}
    yield event("call", artifact.name, end - call.duration, call.duration, sizes=sizes)
    for site, length, visits in zip(artifact.sites, call.nanoseconds, call.visits, strict=True):
        if length:
            where = str(site.locations[0]) if site.locations else ""
            shown = int(length) - 1  # so that rounding cannot make neighbours overlap
            yield event("kernel", site.kernel, start, shown, where=where, visits=int(visits))
            start += int(length)


@contextmanager
def record_call(
    artifact: Artifact, threads: int, frame: Frame, sizes: Sequence[int], began: int
) -> Iterator[None]:
    """Profiles the call that runs in the `with` block, and passes it to the active recorders."""
    with frame.profiling() as (nanoseconds, visits):
        yield
    end = time.perf_counter_ns()
    stats = CallStats(artifact, threads, tuple(sizes), 1, end - began, nanoseconds, visits)
    active = list(ACTIVE)
    for recorder in [x for x in active if x.only is artifact] or [x for x in active if not x.only]:
        recorder.add(stats, end)


def trace_if_asked() -> None:
    """Starts recording until the process exits, if TESSERA_PROF_TRACE names a file."""
    if path := config.variable("TESSERA_PROF_TRACE"):
        _trace_until_exit(os.path.abspath(path))


@cache
def _trace_until_exit(path: str) -> None:
    recorder, process = Recorder().__enter__(), os.getpid()

    @atexit.register
    def save() -> None:
        try:
            if recorder.totals() and os.getpid() == process:
                recorder.save_trace(path, "tessera")
        except TesseraError as error:
            LOG.warning("TESSERA_PROF_TRACE: %s", error.message)
