"""Finds which rank is at fault when a collective fails.

The engine says only that a neighbour went silent, and that one may have been waiting itself. So
each rank that gives up reports to the store. At fault is one that was awaited, and never reports.
"""

from __future__ import annotations

import json
import threading
import time
from typing import Any, NamedTuple

from tessera_tvm.comm.launch import named, polling

KEY = "reports"


class Report(NamedTuple):
    rank: int
    code: str  # empty, unless it is a verdict
    text: str  # the verdict, or what the rank was waiting in
    awaited: tuple[int, ...] = ()
    timeout: float = 0.0  # if it ran out


def _verdict(reports: list[Report], is_host_silent: bool) -> Report:
    if known := next((x for x in reports if x.code), None):
        return known
    own, heard = reports[0], {x.rank for x in reports}
    silent = {rank for x in reports for rank in x.awaited} - heard
    if is_host_silent and 0 not in heard:
        silent = {0}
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


def hold(store: Any, own: Report, seconds: float, is_in_rank_0: bool) -> tuple[str, str]:
    """The code and the message, which every rank that still can will repeat."""
    reports, answers = [own], list[float]()

    def listen() -> None:
        try:
            store.append(KEY, json.dumps(own) + "\n")
            for _ in polling(0.8 * seconds):
                heard = (Report(*json.loads(line)) for line in store.get(KEY).splitlines())
                reports[1:] = heard
                answers.append(time.monotonic())
                if any(x.code for x in reports):
                    return
            store.append(KEY, json.dumps(_verdict(reports, False)) + "\n")
        except RuntimeError:
            answers.clear()

    # The store's host may be the rank that has frozen, and then no call to it returns.
    listener = threading.Thread(target=listen, daemon=True)
    listener.start()
    listener.join(seconds)
    if is_in_rank_0 and own.rank == 0:
        time.sleep(seconds / 4)  # for the others to read the verdict
    verdict = _verdict(list(reports), is_in_rank_0 and (listener.is_alive() or not answers))
    return verdict.code, verdict.text
