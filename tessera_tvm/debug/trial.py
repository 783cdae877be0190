"""Runs a trial: one attempt at every phase, in a child process. Even a crash gives a report."""

from __future__ import annotations

import contextlib
import functools
import importlib
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import astuple, dataclass, replace
from typing import Literal, TypeVar

from tessera_tvm.base import isolation, progress
from tessera_tvm.base.errors import Location, Severity, TesseraError
from tessera_tvm.base.isolation import Outcome
from tessera_tvm.codegen.link import compile_runtime
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug import converter_tables, crash_context, plugins
from tessera_tvm.debug.advice import crash_hints
from tessera_tvm.debug.cases import DebugCase, describe_options
from tessera_tvm.debug.crash_context import CrashContext, run_tracked
from tessera_tvm.debug.operators import Operator
from tessera_tvm.debug.report import PHASES, Report
from tessera_tvm.frontends.sources import export_source
from tessera_tvm.ir.location import location
from tessera_tvm.passes.context import BisectionHooks, Rewrite
from tessera_tvm.passes.schedule import tuned
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.samples import Sample, SampleSpec
from tessera_tvm.verify.user_errors import innermost_user_line, result_or_error, wrap_errors
from tessera_tvm.verify.verification import LEVEL_ZERO, Observer, VerificationResult, Verifier

T = TypeVar("T")


@dataclass(frozen=True)
class RewriteRecord:
    """Describes a `Rewrite` without TVM's objects, so that it can pass between processes."""

    pass_name: str
    rule: str  # empty for a pass that is applied whole
    location: Location
    kind: str = "optional"  # or "required", or "plan" for a kernel's plan

    def __str__(self) -> str:
        what = f"{self.rule} in {self.pass_name}" if self.rule else self.pass_name
        return f"{what}, at {self.location}" if str(self.location) else what


@dataclass(frozen=True)
class _SampleStarted:
    """The event by which a child tells its parent which sample it is working on."""

    spec: SampleSpec
    description: str


@dataclass(frozen=True)
class Trial:
    report: Report
    rewrites: list[RewriteRecord]  # the rewrites that were made, if `rewrite_limits` was given
    in_progress: RewriteRecord | None  # set if the compile phase failed
    sample: SampleSpec  # the last sample that was tried

    @staticmethod
    def of(case: DebugCase, outcome: Outcome, context: CrashContext) -> Trial:
        """Collects what a child sent and returned, and explains its death if it died."""
        samples = [x for x in outcome.events if isinstance(x, _SampleStarted)][-1:]
        if outcome.death:
            report = replace(
                Report.of_error(case.name, _explain_death(outcome, context, case)),
                inputs=tuple(x.description for x in samples),
                options=describe_options(case.options),
            )
        else:
            report = outcome.value
        report = replace(report, details=report.details + ("" if report.ok else outcome.output))
        report = report.without_tools("bisect", "reduce") if case.is_artifact else report
        rewrites = [x for x in outcome.events if isinstance(x, RewriteRecord)]
        last = RewriteRecord(context.pass_name, context.rule, context.location)
        in_progress = last if context.phase == "compile" else None
        return Trial(report, rewrites, in_progress, samples[0].spec if samples else SampleSpec())


class _Tracker(Observer):
    """Times a child's phases, and keeps its crash context up to date."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._span, self._place = None, astuple(Location())

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        crash_context.record(name)
        start = time.perf_counter()
        try:
            with wrap_errors(f"the {name} phase", name, "E_UNKNOWN"):
                yield
        except TesseraError as error:
            if not (name == "import" and error.phase == "export"):  # a file is read on import
                error.phase = name
            raise
        self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def on_rewrite(self, rewrite: Rewrite) -> None:
        if rewrite.span is not self._span:
            self._span, self._place = rewrite.span, tuple(vars(location(rewrite.span)).values())
        crash_context.record("compile", rewrite.step, rewrite.rule, self._place)

    def on_sample(self, sample: Sample) -> None:
        isolation.send(_SampleStarted(sample.spec, str(sample)))

    def on_call(self, model: CompiledModel) -> None:
        if address := crash_context.site_address():
            model._frame().copy_site_to(address)


def run_trial(case: DebugCase, rewrite_limits: Mapping[str, int] | None = None) -> Trial:
    """Runs `attempt` in a child. `rewrite_limits` cap how many rewrites of each kind are made."""
    return Trial.of(case, *run_tracked(lambda: attempt(case, rewrite_limits)[0], case.limits))


def attempt(
    case: DebugCase, rewrite_limits: Mapping[str, int] | None = None
) -> tuple[Report, SampleSpec]:
    """Goes through the phases in this process. Returns the report, and any sample that failed."""
    tracker, tested, verifier, spec = _Tracker(), case.model, None, SampleSpec()
    caps, on_made = rewrite_limits or {}, None if rewrite_limits is None else _send_rewrite
    try:
        with tracker.phase("export"):
            plugins.activate(case.plugins)
            _ = tested.exported
        with tracker.phase("import"):
            if case.dropped_converters:
                _import_again_without_converters(case)
            _ = tested.signature
        with tracker.phase("compile"), progress.listen(crash_context.record):
            model = _compile(case, BisectionHooks(caps, tracker.on_rewrite, on_made))
        isolation.send(model._artifact.sites)
        verifier = Verifier(tested, model, case.options, case.tolerance, tracker, case.limits, caps)
        result = verifier.run()
        with tracker.phase("verify"):
            report = _report_success(case, result)
    except TesseraError as error:
        report = Report.of_error(case.name, error)
        if error.blame == "inputs" or any("in PyTorch too" in hint for hint in error.hints):
            report = report.without_tools("bisect")
        if error.phase != "export" and tested.kind not in ("torch", "onnx"):
            report = report.without_tools("reduce")
        if verifier and verifier.sample:
            report, spec = replace(report, inputs=(str(verifier.sample),)), verifier.sample.spec
        finished = PHASES[: PHASES.index(error.phase)]
        tracker.seconds = {name: x for name, x in tracker.seconds.items() if name in finished}
    return replace(report, seconds=tracker.seconds, options=describe_options(case.options)), spec


def _import_again_without_converters(case: DebugCase) -> None:
    for converter in case.dropped_converters:
        converter_tables.unregister(converter)
    for stage in ("imported", "signature"):
        vars(case.model).pop(stage, None)


def _send_rewrite(rewrite: Rewrite) -> None:
    isolation.send(RewriteRecord(rewrite.step, rewrite.rule, location(rewrite.span), rewrite.kind))


def _compile(case: DebugCase, bisection: BisectionHooks) -> CompiledModel:
    tested, threads = case.model, case.options.get("threads")
    if tested.source.is_compiled:
        return tested.source.load(threads)
    options = replace(check_options(**case.options), whole_model=not case.is_fragment)
    check_toolchain(options.target)
    is_tuned = options.opt_level == 3 and tuned.CHOICE not in options.disabled
    if is_tuned and not bisection.limits and not case.is_fragment:
        from tessera_tvm.tuning.api import quick_tune

        quick_tune(tested.imported, options, tested.example)  # it leaves its plans as records
    artifact = assemble(Lowering(tested.imported, replace(options, bisection=bisection)))
    return CompiledModel(artifact, threads)


def _report_success(case: DebugCase, result: VerificationResult) -> Report:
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


def _explain_death(outcome: Outcome, context: CrashContext, case: DebugCase) -> TesseraError:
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


def supervise(
    case: DebugCase,
    work: Callable[[], T],
    prepare: Literal["source", "export", "import"] = "import",
) -> T | Report:
    """Runs `work`, which starts trials, in a child that first takes the model as far as `prepare`.

    The trials inherit those stages instead of repeating them. If the child dies, as a trial would
    in the same stage, the result is a report of that.
    """

    def prepared() -> T:
        tracker = _Tracker()
        with contextlib.suppress(TesseraError):  # the first trial hits it again, and reports it
            compile_runtime(check_options(**case.options).target.triple)
            with tracker.phase("export"):
                plugins.activate(case.plugins)
                _ = case.model.source if prepare == "source" else case.model.exported
            with tracker.phase("import"):
                _ = prepare == "import" and case.model.signature
        with wrap_errors("the search", "compile", "E_UNKNOWN"):
            return work()

    preload(case)
    outcome, context = run_tracked(lambda: result_or_error(prepared), case.limits)
    if isinstance(outcome.value, TesseraError):
        raise outcome.value
    return Trial.of(case, outcome, context).report if outcome.death else outcome.value


def preload(case: DebugCase) -> None:
    """Imports once, in the parent, the front end that every child would import for itself."""
    with contextlib.suppress(ImportError, TesseraError):  # a child hits it again, and reports it
        if "onnx" in sys.modules:
            importlib.import_module("tessera_tvm.frontends.onnx.importer")
        if case.may_be_torch and "torch" in sys.modules:
            warm_up_export()


@functools.cache
def warm_up_export() -> None:
    """Exports a tiny model, since PyTorch imports most of its tracer only at the first export."""
    import torch

    export_source(torch.nn.ReLU().eval(), (torch.ones(1),), None).convert()
