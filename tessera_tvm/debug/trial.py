"""One attempt at a model, phase by phase, in a child process. Whatever happens becomes a report."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from tessera_tvm.base import isolation, progress
from tessera_tvm.base.errors import Location, Severity, TesseraError
from tessera_tvm.base.isolation import Limits, Outcome
from tessera_tvm.codegen.link import prepare_runtime
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug import crash_context, plugins
from tessera_tvm.debug.crash_context import CrashContext, run_tracked
from tessera_tvm.debug.operators import Operator
from tessera_tvm.debug.report import PHASES, Report
from tessera_tvm.debug.settings import Settings
from tessera_tvm.debug.sources import innermost_user_line, user_code
from tessera_tvm.debug.subject import Subject
from tessera_tvm.frontends.sources import export_source
from tessera_tvm.ir.location import location
from tessera_tvm.passes.context import BisectionHooks, Rewrite
from tessera_tvm.passes.schedule import tuned
from tessera_tvm.runtime.artifact import Site
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.samples import Recipe
from tessera_tvm.verify.verification import Findings, Trying, Verification

T = TypeVar("T")


@dataclass(frozen=True)
class Change:
    """One rewrite that the compiler made, or was making."""

    pass_name: str
    rule: str  # empty for a pass that is applied whole
    location: Location
    kind: str = "optional"  # or "required", or "plan" for a kernel's plan

    @staticmethod
    def of(rewrite: Rewrite) -> Change:
        return Change(rewrite.step, rewrite.rule, location(rewrite.span), rewrite.kind)

    def __str__(self) -> str:
        what = f"{self.rule} in {self.pass_name}" if self.rule else self.pass_name
        return f"{what}, at {self.location}" if str(self.location) else what


@dataclass(frozen=True)
class Trial:
    report: Report
    changes: list[Change] = field(default_factory=list)  # if they were asked for
    trying: Change | None = None  # when the compile phase failed
    recipe: Recipe = field(default_factory=Recipe)  # of the last sample that was tried


class _Phases:
    """Keeps the child's note up to date: (phase, pass, rule, location)."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._span, self._place = None, dataclasses.astuple(Location())

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        crash_context.record(phase)
        start = time.perf_counter()
        try:
            with user_code(f"the {phase} phase", phase, "E_UNKNOWN"):
                yield
        except TesseraError as error:
            if not (phase == "import" and error.phase == "export"):  # a file is read on import
                error.phase = phase
            raise
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start

    def starting(self, phase: str, step: str) -> None:
        crash_context.record(phase, step)

    def trying(self, rewrite: Rewrite) -> None:
        if rewrite.span is not self._span:
            self._span, self._place = rewrite.span, tuple(vars(location(rewrite.span)).values())
        crash_context.record("compile", rewrite.step, rewrite.rule, self._place)


def _compile(subject: Subject, settings: Settings, bisection: BisectionHooks) -> CompiledModel:
    if subject.source.is_compiled:
        return subject.source.load(settings.options.get("threads"))
    options = dataclasses.replace(
        check_options(**settings.options), whole_model=not subject.is_piece
    )
    check_toolchain(options.target)
    imported = subject.program._imported
    is_searched = options.opt_level == 3 and tuned.CHOICE not in options.disabled
    if is_searched and not bisection.limits and not subject.is_piece:
        from tessera_tvm.tuning.api import quick_tune

        quick_tune(imported, options, subject.example)  # which leaves its plans as records
    artifact = assemble(Lowering(imported, dataclasses.replace(options, bisection=bisection)))
    return CompiledModel(artifact, settings.options.get("threads"))


def attempt(
    subject: Subject, settings: Settings, limits: Mapping[str, int] | None = None
) -> Report:
    """Go through the phases in this process. With `limits`, each change is sent as an event."""
    phase = _Phases()
    made = None if limits is None else lambda rewrite: isolation.send(Change.of(rewrite))
    verification = None
    try:
        with phase("export"):
            plugins.activate(settings.plugins)
            subject.exported  # noqa: B018
        with phase("import"):
            subject.signature  # noqa: B018
        with phase("compile"), progress.listen(phase.starting):
            model = _compile(subject, settings, BisectionHooks(limits or {}, phase.trying, made))
        isolation.send(model._artifact.sites)
        verification = Verification(subject, model, settings, phase, limits)
        findings = verification.run()
        with phase("verify"):
            report = _passed(subject, settings, findings)
    except TesseraError as error:
        report = Report.of_error(subject.name, error)
        if verification and verification.sample:
            report = dataclasses.replace(report, inputs=(str(verification.sample),))
        phase.seconds = {
            x: phase.seconds[x] for x in PHASES[: PHASES.index(error.phase)] if x in phase.seconds
        }
    return dataclasses.replace(report, seconds=phase.seconds, options=settings.described())


def _passed(subject: Subject, settings: Settings, findings: Findings) -> Report:
    report = Report(subject.name, message=findings.summary(), inputs=tuple(findings.samples))
    if not findings.reference:
        caveat = "an artifact has no source"
    elif findings.reference == "opt level 0" and _is_level_zero(settings):
        caveat = "that is the same program, so it was only run"
    elif subject.draws_random_numbers:
        caveat = "it was not verified against its source, which draws other random numbers"
    elif findings.reference == "opt level 0" and subject.kind == "onnx":
        caveat = "opt level 0 stands in because no reference knows all of its operators"
    elif findings.by_rounding:
        caveat = "that is more than the tolerance, but rounding explains it"
    elif findings.with_nan:
        caveat = "both give NaN"
        subject.focus(findings.with_nan)
        if subject.graph and (first := subject.graph.first_with_nan()):
            report = at_operator(report, first)
    else:
        return report
    message = f"{report.message}; {caveat}"
    return dataclasses.replace(report, message=message, severity=Severity.WARNING)


def _is_level_zero(settings: Settings) -> bool:
    options = check_options(**settings.options)
    is_plain = not options.extra_passes and not options.precision
    return is_plain and options.opt_level == 0 and "target" not in settings.options


def at_operator(report: Report, operator: Operator) -> Report:
    place = operator.location
    return dataclasses.replace(report, operator=operator.kind, where=str(place), location=place)


def last_sample(outcome: Outcome) -> Trying | None:
    return next((event for event in outcome.events[::-1] if isinstance(event, Trying)), None)


def run_trial(
    subject: Subject, settings: Settings, limits: Mapping[str, int] | None = None
) -> Trial:
    outcome, context = run_tracked(lambda: attempt(subject, settings, limits), settings.limits)
    report = report_of(outcome, context, subject, settings)
    is_compiling = context.phase == "compile"
    trying = Change(context.pass_name, context.rule, context.location) if is_compiling else None
    changes, last = [x for x in outcome.events if isinstance(x, Change)], last_sample(outcome)
    return Trial(report, changes, trying, last.recipe if last else Recipe())


def simplest_settings(subject: Subject, settings: Settings, failure: Report) -> Settings:
    """The settings without their precision, if the model fails alike without it."""
    if not settings.options.get("precision") or failure.phase != "verify":
        return settings
    plain = settings.without_precision()
    return plain if run_trial(subject, plain).report.same_failure(failure) else settings


def report_of(
    outcome: Outcome, context: CrashContext, subject: Subject, settings: Settings
) -> Report:
    """The report that a child returned, or one of its death."""
    if not outcome.death:
        details = outcome.value.details + ("" if outcome.value.ok else outcome.output)
        return dataclasses.replace(outcome.value, details=details)
    report = Report.of_error(subject.name, _death(outcome, context, settings.limits))
    inputs = (last.description,) if (last := last_sample(outcome)) else ()
    options = settings.described()
    return dataclasses.replace(report, inputs=inputs, details=outcome.output, options=options)


def _death(outcome: Outcome, context: CrashContext, limits: Limits) -> TesseraError:
    code, message, hint = {
        "timeout": (
            "E_TIMEOUT",
            f"it took over {limits.seconds} s",
            "raise timeout, if it is only slow",
        ),
        "memory": (
            "E_OOM",
            f"it asked for more than the {outcome.memory:,} bytes that were free to it",
            "raise memory_limit, or use smaller inputs",
        ),
        "SIGKILL": ("E_OOM", "the system killed it, most likely for memory", "use smaller inputs"),
        "SIGBUS": (
            "E_MISALIGNED_ACCESS",
            "the process crashed with SIGBUS",
            "look for a misaligned pointer, or a mapped file that was cut short",
        ),
    }.get(outcome.death) or (
        "E_CRASH",
        f"the process crashed with {outcome.death}",
        "`tessera bisect` finds the pass behind it; TESSERA_KERNEL_ASSERT=1 checks kernels",
    )
    phase = context.phase
    error = TesseraError(message, code=code, phase=phase, hints=hint, severity=Severity.FATAL)
    error.pass_name = context.pass_name
    sites = [
        e for e in outcome.events if isinstance(e, tuple) and all(isinstance(s, Site) for s in e)
    ]
    if phase == "run" and sites and 0 <= context.site < len(sites[0]):
        site = sites[0][context.site]
        error.message += f", in kernel {site.kernel}"
        error.place(site.locations[0] if site.locations else f"kernel {site.kernel}")
    stack = outcome.output.rpartition("(most recent call first)")[2]
    frames = [(file, int(line)) for file, line in re.findall(r'File "(.+)", line (\d+)', stack)]
    error.place(context.location)
    error.place(innermost_user_line(frames[::-1]))
    return error


def supervise(
    subject: Subject,
    settings: Settings,
    work: Callable[[], T],
    exporting: bool = True,
    importing: bool = True,
) -> T | Report:
    """Run `work`, which starts trials, in a child that holds the subject's stages for them.

    A report comes back in its place if that child dies, which the same stage of a trial would too.
    """

    def prepared() -> T | TesseraError:
        phase = _Phases()
        with contextlib.suppress(TesseraError):
            prepare_runtime(check_options(**settings.options).target.triple)
            with phase("export"):
                plugins.activate(settings.plugins)
                _ = subject.exported if exporting else subject.source
            with phase("import"):
                _ = exporting and importing and subject.signature
        try:
            with user_code("the search", "compile", "E_UNKNOWN"):
                return work()
        except TesseraError as error:
            return error

    preload(subject)
    outcome, context = run_tracked(prepared, settings.limits)
    if isinstance(outcome.value, TesseraError):
        raise outcome.value
    return report_of(outcome, context, subject, settings) if outcome.death else outcome.value


def preload(subject: Subject) -> None:
    """Import here, once, what every child would otherwise import for itself."""
    with contextlib.suppress(Exception):  # a child meets it again, and reports it
        if "onnx" in sys.modules:
            importlib.import_module("tessera_tvm.frontends.onnx.importer")
        if subject.may_be_torch and "torch" in sys.modules:
            _export_once()


@functools.cache
def _export_once() -> None:
    """PyTorch imports most of its tracer at the first export."""
    import torch

    export_source(torch.nn.ReLU().eval(), (torch.ones(1),), None).convert()
