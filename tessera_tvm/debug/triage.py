"""Triages one model: runs a trial, locates a mismatch, and writes a crash dump if asked to."""

import os
import re
from dataclasses import replace

from tessera_tvm.base import isolation
from tessera_tvm.base.dumps import check_destination
from tessera_tvm.base.errors import OptionError
from tessera_tvm.debug.cases import DEFAULT_TIMEOUT, DebugCase, open_case
from tessera_tvm.debug.crash_context import run_tracked
from tessera_tvm.debug.crash_dumps import save_dump
from tessera_tvm.debug.delta_debugging import OperatorSearch
from tessera_tvm.debug.operators import Operator
from tessera_tvm.debug.outcomes import at_operator
from tessera_tvm.debug.report import Report
from tessera_tvm.debug.supervision import preload, supervise
from tessera_tvm.debug.trial import Trial, attempt, run_trial
from tessera_tvm.verify.samples import SampleSpec

_TIES = "if its input has equal elements, both answers are right: the order of ties is unspecified"
_MISMATCHES = ("E_VERIFY_MISMATCH", "E_NAN_INF")


def triage(
    source: object,
    example_inputs: object = None,
    *,
    dump: str | os.PathLike[str] | None = None,
    **options: object,
) -> Report:
    """Exports, imports, compiles, runs and verifies a model in a child process, and reports on it.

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
    return triage_case(open_case(source, example_inputs, options), dump)


def triage_case(case: DebugCase, dump: str | os.PathLike[str] | None = None) -> Report:
    def work() -> Report:
        report, sample = attempt(case)
        if report.code not in _MISMATCHES:
            return report
        isolation.send(report)  # this process may not survive the search
        first = first_divergence(case, sample, report)
        if first and re.search(r"mode|median|kthvalue", first.kind, re.IGNORECASE):
            report = replace(report, hints=(*report.hints, _TIES))
        return at_operator(report, first) if first else report

    if dump is not None:
        check_destination(dump)
    preload(case)
    outcome, context = run_tracked(work, case.limits)
    trial = Trial.of(case, outcome, context)
    sent = [event for event in outcome.events if isinstance(event, Report)]
    report = sent[0] if outcome.death and sent else trial.report
    if dump is None or report.ok:
        return report
    if report.phase == "export":
        hints = ["no dump was written: there is no graph before export"]
    else:
        hints = save_dump(case, trial.sample, report, dump)
    return replace(report, hints=(*report.hints, *hints))


def first_divergence(case: DebugCase, sample: SampleSpec, mismatch: Report) -> Operator | None:
    """Finds the first operator whose result differs from the reference's on a sample."""
    if (graph := case.graph(sample)) is None:
        return None
    budget = case.limits.seconds or DEFAULT_TIMEOUT
    first = OperatorSearch(graph, case, mismatch, budget).first_failing()
    return None if first is None else graph.operators[first]


def scan_opt_levels(
    source: object, example_inputs: object = None, **options: object
) -> dict[int, Report]:
    """Triages a model at each opt level. The arguments are those of `triage`."""
    if "opt_level" in options:
        hint = "leave it out, or give it to triage"
        raise OptionError("the scan tries every opt level", where="opt_level", hints=hint)
    case = open_case(source, example_inputs, options)
    case.require_source("scan_opt_levels")
    levels = [case.with_options(opt_level=n) for n in range(4)]
    found = supervise(case, lambda: [run_trial(level).report for level in levels])
    reports = [found] * len(levels) if isinstance(found, Report) else found
    return {n: replace(x, options=x.options | {"opt_level": n}) for n, x in enumerate(reports)}
