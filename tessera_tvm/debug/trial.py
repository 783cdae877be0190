"""Runs a trial: one attempt at every phase, in a child process. Even a crash gives a report."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import astuple, dataclass, replace

from tessera_tvm.base import isolation, progress
from tessera_tvm.base.errors import Location, TesseraError
from tessera_tvm.base.isolation import Outcome
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug import converter_tables, crash_context, plugins
from tessera_tvm.debug.cases import DebugCase, describe_options
from tessera_tvm.debug.crash_context import CrashContext, run_tracked
from tessera_tvm.debug.outcomes import explain_death, report_success
from tessera_tvm.debug.report import PHASES, Report
from tessera_tvm.ir.location import location
from tessera_tvm.passes.context import BisectionHooks, Rewrite
from tessera_tvm.passes.schedule import tuned
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.samples import Sample, SampleSpec
from tessera_tvm.verify.user_errors import wrap_errors
from tessera_tvm.verify.verification import Observer, Verifier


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
                Report.of_error(case.name, explain_death(outcome, context, case)),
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


class Tracker(Observer):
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
    tracker, tested, verifier, spec = Tracker(), case.model, None, SampleSpec()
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
            report = report_success(case, result)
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
