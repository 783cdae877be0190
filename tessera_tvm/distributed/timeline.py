"""A rank's time, split between computing, waiting for other ranks, and transfers."""

from __future__ import annotations

import os
import time
from collections import defaultdict
from typing import Any, Self

from tessera_tvm.base import display
from tessera_tvm.base.display import Document, Table, fact_table, format_si
from tessera_tvm.runtime.collectives import KINDS
from tessera_tvm.runtime.comm.collectives import LISTENERS, Call, Event
from tessera_tvm.runtime.comm.launch import launch, named
from tessera_tvm.runtime.recording import Recorder


class Timeline(display.Displayed):
    """Records this rank's kernels and collectives within its `with` block."""

    def __init__(self) -> None:
        self._recorder, self._elapsed = Recorder(), 0
        self._totals: dict[Call, list[int]] = defaultdict(lambda: [0] * 4)

    def _add(self, event: Event) -> None:
        amounts = 1, event.bytes, event.met - event.arrived, event.ended - event.met
        totals = self._totals[event.call]
        totals[:] = map(sum, zip(totals, amounts, strict=True))

    def __enter__(self) -> Self:
        self._recorder.__enter__()
        LISTENERS.append(self._add)
        self._began: int | None = time.perf_counter_ns()
        return self

    def __exit__(self, *_: object) -> None:
        self._elapsed, self._began = self._so_far(), None
        LISTENERS.remove(self._add)
        self._recorder.__exit__()

    def _so_far(self) -> int:
        began = getattr(self, "_began", None)
        return self._elapsed + (time.perf_counter_ns() - began if began else 0)

    def report(self, show: bool = True) -> Document:
        """Show and return the split, and each collective with its bytes and its reason."""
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
        parts: list[Any] = [
            fact_table(*((label, f"{n / 1e6:.2f} ms") for label, n in shares.items()))
        ]
        rows = [
            [
                *(call.kind, named(call.ranks), str(count), format_si(size, "B")),
                *(f"{n / 1e6:.2f}" for n in times),
                *(call.reason, call.where),
            ]
            for call, (count, size, *times) in self._totals.items()
        ]
        header = [
            "collective",
            "among",
            "calls",
            "bytes",
            "wait, ms",
            "transfer, ms",
            "reason",
            "at",
        ]
        parts.append(Table(header, rows, "<<>>>>") if rows else "No collective ran.")
        report = Document(f"Rank {launch().rank} of {launch().size}", *parts)
        return display.show(report) if show else report

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write this rank's Chrome trace. Ranks on one machine share a clock."""
        self._recorder.save_trace(path, f"rank {launch().rank}")

    def __repr__(self) -> str:
        return str(self.report(show=False))

    def _repr_html_(self) -> str:
        return self.report(show=False)._repr_html_()
