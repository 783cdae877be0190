"""Failure attribution: finds which rank is at fault when a collective fails.

gloo and NCCL say only that a neighbour went silent, and that rank may itself have been waiting. So
each rank that gives up writes a report to the store. A rank is at fault if another was waiting for
it and it never reports.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from tessera_tvm.runtime.comm.launch import name_ranks, polling

KEY = "reports"


class Report(NamedTuple):
    rank: int
    code: str  # an error code if the report is a verdict, and otherwise empty
    text: str  # the verdict, or the collective in which the rank was waiting
    awaited: tuple[int, ...] = ()
    timeout: float = 0.0  # in seconds, if the wait timed out


def _silent(reports: list[Report]) -> set[int]:
    return {rank for x in reports for rank in x.awaited} - {x.rank for x in reports}


def _verdict(reports: list[Report], is_host_silent: bool) -> Report:
    if known := next((x for x in reports if x.code), None):
        return known
    own, heard = reports[0], {x.rank for x in reports}
    silent = {0} if is_host_silent and 0 not in heard else _silent(reports)
    witness = next((x for x in reports if silent.intersection(x.awaited)), own)
    timeout = max(x.timeout for x in reports)
    if not silent:
        waits = " and in ".join(dict.fromkeys(x.text for x in reports))
        text = f"{name_ranks(heard)} waited for each other, in {waits}"
    elif timeout:
        text = f"{name_ranks(silent)} did not reach {witness.text} within {timeout:g} s"
    else:
        text = f"{name_ranks(silent)} exited or died, before the end of {witness.text}"
    is_deadlock = not silent and len({x.text for x in reports}) > 1
    return Report(own.rank, "E_DESYNC" if is_deadlock else "E_TIMEOUT_COMM", text)


def _is_conclusive(reports: list[Report]) -> bool:
    """Tells whether the reports name the fault: an error, or one silent rank with no timeout."""
    has_died = len(_silent(reports)) == 1 and not any(x.timeout for x in reports)
    return has_died or any(x.code for x in reports)


def attribute(
    store: dist.Store, own: Report, close: Callable[[], None], seconds: float, rank_0_hosts: bool
) -> tuple[str, str]:
    """Reports a failure, calls `close`, and returns the code and message that all ranks share."""
    reports, reported, concluded = [own], threading.Event(), threading.Event()

    def post(report: Report) -> None:
        store.append(KEY, json.dumps(report) + "\n")  # type: ignore[attr-defined]

    def listen() -> None:
        with contextlib.suppress(RuntimeError):  # the store has gone, which `concluded` shows
            post(own)
            reported.set()
            for _ in polling(0.7 * seconds):
                reports[1:] = [Report(*json.loads(x)) for x in store.get(KEY).splitlines()]
                if _is_conclusive(reports):
                    break
            concluded.set()
            post(_verdict(reports, False))
        reported.set()

    # The store's host may be the rank that has frozen, and then no call to it returns.
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    reported.wait(0.1 * seconds)
    close()
    listener.join(0.8 * seconds)
    if rank_0_hosts and own.rank == 0:
        time.sleep(seconds / 4)  # keeps the store up while the others read the verdict
    verdict = _verdict(list(reports), rank_0_hosts and not concluded.is_set())
    return verdict.code, verdict.text
