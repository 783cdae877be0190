"""`triage` and `scan_opt_levels`."""

from __future__ import annotations

import dataclasses
import os
import re
from typing import Any

from tessera_tvm.base import isolation
from tessera_tvm.base.dumps import check_destination
from tessera_tvm.base.errors import OptionError
from tessera_tvm.debug.crash_context import run_tracked
from tessera_tvm.debug.operators import Operator
from tessera_tvm.debug.replay import open_subject, save_dump
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.settings import DEFAULT_TIMEOUT, Settings
from tessera_tvm.debug.shrinking import Search
from tessera_tvm.debug.subject import Subject
from tessera_tvm.debug.trial import (
    at_operator,
    attempt,
    last_sample,
    preload,
    report_of,
    run_trial,
    supervise,
)

_TIES = "if its input has equal elements, both answers are right: the order of ties is unspecified"
_MISMATCHES = ("E_VERIFY_MISMATCH", "E_NAN_INF")


def triage(
    source: Any,
    example_inputs: Any = None,
    *,
    dump: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Export, import, compile, run and verify a model in a child process, and say what happened.

    Args:
        source: Anything that `compile` takes, an artifact, or the folder of a crash dump.
        example_inputs: As for `compile`. A file's inputs are made up if none are given.
        dump: A folder for a crash dump, which is written only if the model fails after export.
        **options: Those of `compile`, except that `timeout` (default 600) limits the whole
            attempt. `samples` is a list of further calls, each a tuple or a dict of arguments.
            Other values and sizes are tried too, from `seed`, unless `vary` is False. There are
            also `memory_limit` in bytes, `tolerance` and `plugins`.

    Raises:
        OptionError: If an option is wrong. A failure of the model is a report, never an exception.
    """
    return examine(*open_subject(source, example_inputs, options), dump)


def examine(
    subject: Subject, settings: Settings, dump: str | os.PathLike[str] | None = None
) -> Report:
    def work() -> Report:
        report = attempt(subject, settings)
        if report.code not in _MISMATCHES:
            return report
        isolation.send(report)  # in case the search is the end of this process
        first = first_divergence(subject, settings, report)
        if first and re.search(r"mode|median|kthvalue", first.kind, re.IGNORECASE):
            report = dataclasses.replace(report, hints=(*report.hints, _TIES))
        return at_operator(report, first) if first else report

    if dump is not None:
        check_destination(dump)
    preload(subject)
    outcome, context = run_tracked(work, settings.limits)
    found = [event for event in outcome.events if isinstance(event, Report)]
    report = found[0] if outcome.death and found else report_of(outcome, context, subject, settings)
    if dump is None or report.ok:
        return report
    if report.phase == "export":
        hint = "no dump was written: there is no graph before export"
        return dataclasses.replace(report, hints=(*report.hints, hint))
    if last := last_sample(outcome):
        subject.focus(last.recipe)
    return dataclasses.replace(
        report, hints=(*report.hints, save_dump(subject, settings, report, dump))
    )


def first_divergence(subject: Subject, settings: Settings, report: Report) -> Operator | None:
    if subject.graph is None:
        return None
    search = Search(subject.graph, settings, report, settings.limits.seconds or DEFAULT_TIMEOUT)
    first = search.first_failing()
    return None if first is None else subject.graph.operators[first]


def scan_opt_levels(source: Any, example_inputs: Any = None, **options: Any) -> dict[int, Report]:
    """A report for each opt level. The arguments are those of `triage`."""
    if "opt_level" in options:
        hint = "leave it out, or give it to triage"
        raise OptionError("the scan tries every opt level", where="opt_level", hints=hint)
    subject, settings = open_subject(source, example_inputs, options)
    subject.require_source("scan_opt_levels")

    def work() -> list[Report]:
        return [run_trial(subject, settings.changed(opt_level=n)).report for n in range(4)]

    found = supervise(subject, settings, work)
    reports = [found] * 4 if isinstance(found, Report) else found
    return {
        level: dataclasses.replace(report, options=report.options | {"opt_level": level})
        for level, report in enumerate(reports)
    }
