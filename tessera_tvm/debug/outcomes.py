"""Words the end of a trial that raised no error: the model passed, or the process died."""

from __future__ import annotations

import re
from dataclasses import replace

from tessera_tvm.base import isolation
from tessera_tvm.base.errors import Severity, TesseraError
from tessera_tvm.base.isolation import Outcome
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug.advice import crash_hints
from tessera_tvm.debug.cases import DebugCase
from tessera_tvm.debug.crash_context import CrashContext
from tessera_tvm.debug.operators import Operator
from tessera_tvm.debug.report import Report
from tessera_tvm.verify.user_errors import innermost_user_line
from tessera_tvm.verify.verification import LEVEL_ZERO, VerificationResult


def report_success(case: DebugCase, result: VerificationResult) -> Report:
    """Reports a model that passed, with a warning if the check was weaker than usual."""
    report = Report(case.name, message=result.summary(), inputs=tuple(result.samples))
    if not result.reference:
        caveat = "an artifact has no source"
    elif result.reference == LEVEL_ZERO and _is_level_zero(case):
        caveat = "that is the same program, so it was only run"
    elif case.model.draws_random_numbers:
        caveat = "it was not verified against its source, which draws other random numbers"
    elif result.reference == LEVEL_ZERO and case.model.kind == "onnx":
        caveat = "opt level 0 stands in because no reference knows all of its operators"
    elif result.unchecked:
        caveat = result.unchecked
    elif result.by_rounding:
        caveat = "that is more than the tolerance, but rounding explains it"
    elif result.with_nan:
        caveat = "both give NaN"
        if (graph := case.graph(result.with_nan)) and (first := graph.first_with_nan()):
            report = at_operator(report, first)
    else:
        return report
    return replace(report, message=f"{report.message}; {caveat}", severity=Severity.WARNING)


def _is_level_zero(case: DebugCase) -> bool:
    options = check_options(**case.options)
    is_plain = not options.extra_passes and not options.precision
    return is_plain and options.opt_level == 0 and "target" not in case.options


def at_operator(report: Report, operator: Operator) -> Report:
    place = operator.location
    return replace(report, operator=operator.kind, where=str(place), location=place)


def explain_death(outcome: Outcome, context: CrashContext, case: DebugCase) -> TesseraError:
    """Returns the error for a child that crashed, hung or ran out of memory."""
    code, message = "E_CRASH", f"the process crashed with {outcome.death}"
    passes = check_options(**case.options).extra_passes
    blame = "pass" if any(x.info.name == context.pass_name for x in passes) else ""
    hint: str | list[str] = crash_hints(context.phase, blame)
    if outcome.death == "timeout":
        code, message = "E_TIMEOUT", f"the trial took over {case.limits.seconds} s"
        hint = "raise timeout, if the model is only slow"
    elif outcome.death == "memory":
        code, hint = "E_OOM", "raise memory_limit, or use smaller inputs"
        message = f"the trial needed more than the {outcome.memory:,} bytes that it was allowed"
    elif outcome.death == "SIGKILL":
        code, hint = "E_OOM", "use smaller inputs"
        message = "the system killed the process, most likely for memory"
    elif outcome.death == "SIGBUS":
        code = "E_MISALIGNED_ACCESS"
        hint = "look for a misaligned pointer, or a mapped file that was cut short"
    error = TesseraError(message, code=code, phase=context.phase, hints=hint)
    error.pass_name, error.severity, error.blame = context.pass_name, Severity.FATAL, blame
    sites = next((event for event in outcome.events if isinstance(event, tuple)), ())
    if context.phase == "run" and 0 <= context.site < len(sites):
        site = sites[context.site]
        error.message += f", in kernel {site.kernel}"
        error.place(site.locations[0] if site.locations else f"kernel {site.kernel}")
    stack = outcome.output.rpartition("(most recent call first)")[2]
    stack = stack.partition(f'File "{isolation.__file__}"')[0]  # the rest started the child
    frames = [(file, int(line)) for file, line in re.findall(r'File "(.+)", line (\d+)', stack)]
    error.place(context.location)
    error.place(innermost_user_line(frames[::-1]))
    return error
