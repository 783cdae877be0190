"""Splits a rank's time between computing, waiting for other ranks, and transfers."""

import os
import time
from collections import defaultdict
from typing import Self

from tessera_tvm.base import display
from tessera_tvm.base.display import Document, Table, fact_table, format_si
from tessera_tvm.runtime.collectives import KINDS
from tessera_tvm.runtime.comm.collectives import LISTENERS, Call, Event
from tessera_tvm.runtime.comm.launch import launch, name_ranks
from tessera_tvm.runtime.recording import Recorder

_COLUMNS = ["collective", "among", "calls", "bytes", "wait, ms", "transfer, ms", "reason", "at"]


class Timeline(display.Displayed):
    """Records this rank's kernels and collectives within its `with` block."""

    def __init__(self) -> None:
        self._recorder, self._elapsed = Recorder(), 0
        self._began: int | None = None
        # Each collective has its count, its bytes, and its nanoseconds of waiting and of transfer.
        self._totals: dict[Call, list[int]] = defaultdict(lambda: [0] * 4)

    def _add(self, event: Event) -> None:
        amounts = 1, event.bytes, event.started - event.arrived, event.ended - event.started
        totals = self._totals[event.call]
        totals[:] = map(sum, zip(totals, amounts, strict=True))

    def __enter__(self) -> Self:
        self._recorder.__enter__()
        LISTENERS.append(self._add)
        self._began = time.perf_counter_ns()
        return self

    def __exit__(self, *_: object) -> None:
        self._elapsed, self._began = self._so_far(), None
        LISTENERS.remove(self._add)
        self._recorder.__exit__()

    def _so_far(self) -> int:
        return self._elapsed + (time.perf_counter_ns() - self._began if self._began else 0)

    def report(self, show: bool = True) -> Document:
        """Shows and returns where the time went, and each collective's bytes and reason."""
        computing = sum(
            int(spent)
            for calls in self._recorder.totals()
            for site, spent in zip(calls.artifact.sites, calls.nanoseconds, strict=True)
            if site.kernel not in KINDS
        )
        waiting, moving = (sum(x[n] for x in self._totals.values()) for n in (2, 3))
        rest = max(self._so_far() - computing - waiting - moving, 0)
        shares = {"computing": computing, "waiting for others": waiting, "transferring": moving}
        shares["Python and compiling"] = rest
        summary = fact_table(*((label, f"{n / 1e6:.2f} ms") for label, n in shares.items()))
        rows = []
        for call, (count, size, *times) in self._totals.items():
            amounts = str(count), format_si(size, "B"), *(f"{n / 1e6:.2f}" for n in times)
            rows.append([call.kind, name_ranks(call.ranks), *amounts, call.reason, call.where])
        table = Table(_COLUMNS, rows, "<<>>>>") if rows else "No collective ran."
        report = Document(f"Rank {launch().rank} of {launch().size}", summary, table)
        return display.show(report) if show else report

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Writes this rank's Chrome trace. Ranks on one machine share a clock."""
        self._recorder.save_trace(path, f"rank {launch().rank}")

    def __repr__(self) -> str:
        return str(self.report(show=False))

    def _repr_html_(self) -> str:
        return self.report(show=False)._repr_html_()


def profile() -> Timeline:
    """Returns a context manager that records where this rank's time goes."""
    return Timeline()
