"""Finds which rank is at fault when a collective fails.

The engine says only that a neighbour went silent, and that one may have been waiting itself. So
each rank that gives up reports to the store. At fault is one that was awaited, and never reports.
"""

from __future__ import annotations

import contextlib
import json
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from tessera_tvm.runtime.comm.launch import named, polling

KEY = "reports"


class Report(NamedTuple):
    rank: int
    code: str  # empty, unless it is a verdict
    text: str  # the verdict, or what the rank was waiting in
    awaited: tuple[int, ...] = ()
    timeout: float = 0.0  # if it ran out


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
        text = f"{named(heard)} waited for each other, in " + " and in ".join(
            dict.fromkeys(x.text for x in reports)
        )
    elif timeout:
        text = f"{named(silent)} did not reach {witness.text} within {timeout:g} s"
    else:
        text = f"{named(silent)} exited or died, before the end of {witness.text}"
    is_tangled = not silent and len({x.text for x in reports}) > 1
    return Report(own.rank, "E_DESYNC" if is_tangled else "E_TIMEOUT_COMM", text)


def _is_plain(reports: list[Report]) -> bool:
    """A rank reports before it closes its connections, so without a timeout someone has died."""
    has_died = len(_silent(reports)) == 1 and not any(x.timeout for x in reports)
    return has_died or any(x.code for x in reports)


def hold(
    store: Any, own: Report, close: Callable[[], None], seconds: float, is_in_rank_0: bool
) -> tuple[str, str]:
    """The code and the message, which every rank that still can will repeat."""
    reports, reported, concluded = [own], threading.Event(), threading.Event()

    def listen() -> None:
        with contextlib.suppress(RuntimeError):
            store.append(KEY, json.dumps(own) + "\n")
            reported.set()
            for _ in polling(0.7 * seconds):
                reports[1:] = [Report(*json.loads(x)) for x in store.get(KEY).splitlines()]
                if _is_plain(reports):
                    break
            concluded.set()
            store.append(KEY, json.dumps(_verdict(reports, False)) + "\n")
        reported.set()

    # The store's host may be the rank that has frozen, and then no call to it returns.
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    reported.wait(0.1 * seconds)
    close()
    listener.join(0.8 * seconds)
    if is_in_rank_0 and own.rank == 0:
        time.sleep(seconds / 4)  # for the others to read the verdict
    verdict = _verdict(list(reports), is_in_rank_0 and not concluded.is_set())
    return verdict.code, verdict.text
