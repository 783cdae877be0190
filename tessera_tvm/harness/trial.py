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
from types import ModuleType
from typing import Any, TypeVar

from tessera_tvm.compiler import progress
from tessera_tvm.compiler.assemble import assemble, check_toolchain
from tessera_tvm.compiler.link import prepare_runtime
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.errors import Location, OptionError, Severity, TesseraError
from tessera_tvm.frontends.sources import export_source
from tessera_tvm.harness import isolation
from tessera_tvm.harness.isolation import Limits, Outcome
from tessera_tvm.harness.report import Report
from tessera_tvm.harness.sources import innermost_user_line, user_code
from tessera_tvm.harness.subject import Subject
from tessera_tvm.ir.location import location
from tessera_tvm.passes.context import Probe, Rewrite
from tessera_tvm.runtime.artifact import Site
from tessera_tvm.runtime.model import CompiledModel, check_timeout

T = TypeVar("T")

DEFAULT_TIMEOUT = 600.0
_COMPILE_OPTIONS = (
    "target",
    "opt_level",
    "disabled_passes",
    "extra_passes",
    "threads",
    "guards",
    "precision",
    "keep_float32",
    "emulate",
)
# What a lower precision is allowed, relative to an output's largest value.
_TOLERANCES = {
    "tf32": 1e-2,
    "fp16": 1e-2,
    "bf16": 8e-2,
    "int8": 0.15,
    "int8-weights": 0.1,
    "int4-weights": 0.5,
}


def tolerance_for(precision: str | None, given: float | None) -> float | None:
    return _TOLERANCES.get(precision or "") if given is None else given


@dataclass(frozen=True)
class Settings:
    """How a model is compiled and judged, and what each attempt may use."""

    options: Mapping[str, Any]
    limits: Limits
    tolerance: float | None = None
    plugins: tuple[ModuleType, ...] = ()

    @staticmethod
    def of(
        timeout: float | None = DEFAULT_TIMEOUT,
        memory_limit: int | None = None,
        tolerance: float | None = None,
        **options: Any,
    ) -> Settings:
        if unknown := [name for name in options if name not in _COMPILE_OPTIONS]:
            hint = f"compile's options are dynamic_shapes, {', '.join(_COMPILE_OPTIONS)}"
            raise OptionError(f"there is no option {unknown[0]!r}", hints=hint)
        for name, value in (("memory_limit", memory_limit), ("tolerance", tolerance)):
            if value is not None and not (isinstance(value, int | float) and value >= 0):
                raise OptionError(f"{name} cannot be {value!r}", hints="give a number from 0 up")
        for name in {"disabled_passes", "extra_passes", "keep_float32"} & set(options):
            options[name] = (
                list(options[name]) if isinstance(options[name], Iterator) else options[name]
            )
        check_options(**options)
        limits = Limits(check_timeout(timeout), int(memory_limit) if memory_limit else None)
        return Settings(options, limits, tolerance_for(options.get("precision"), tolerance))

    def changed(self, **options: Any) -> Settings:
        return dataclasses.replace(self, options={**self.options, **options})

    def described(self) -> dict[str, Any]:
        """The options that were given, as plain data."""
        checked = check_options(**self.options)
        plain = {
            "target": str(self.options.get("target")),
            "keep_float32": list(checked.keep_float32),
            "disabled_passes": sorted(checked.disabled),
            "extra_passes": [str(extra.info.name) for extra in checked.extra_passes],
        }
        return {name: plain.get(name, value) for name, value in self.options.items()}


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


class _Phases:
    """Keeps the child's note up to date: (phase, pass, rule, location)."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._span, self._place = None, dataclasses.astuple(Location())

    @contextlib.contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        isolation.note((phase, "", "", ()))
        start = time.perf_counter()
        try:
            with user_code(f"the {phase} phase", phase, "E_UNKNOWN"):
                yield
        except TesseraError as error:
            if not (phase == "import" and error.phase == "export"):  # a file is read on import
                error.phase = phase
            raise
        self.seconds[phase] = time.perf_counter() - start

    def starting(self, phase: str, step: str) -> None:
        isolation.note((phase, step, "", ()))

    def trying(self, rewrite: Rewrite) -> None:
        if rewrite.span is not self._span:
            self._span, self._place = rewrite.span, tuple(vars(location(rewrite.span)).values())
        isolation.note(("compile", rewrite.step, rewrite.rule, self._place))


def _compile(subject: Subject, settings: Settings, probe: Probe) -> CompiledModel:
    if subject.source.is_compiled:
        return subject.source.load(settings.options.get("threads"))
    options = dataclasses.replace(check_options(**settings.options), probe=probe)
    check_toolchain(options.target)
    artifact = assemble(Lowering(subject.program._imported, options))
    return CompiledModel(artifact, settings.options.get("threads"))


def attempt(
    subject: Subject, settings: Settings, limits: Mapping[str, int] | None = None
) -> Report:
    """Go through the phases in this process. With `limits`, each change is sent as an event."""
    phase = _Phases()
    made = None if limits is None else lambda rewrite: isolation.send(Change.of(rewrite))
    try:
        with phase("export"):
            subject.exported  # noqa: B018
        with phase("import"):
            subject.signature  # noqa: B018
        with phase("compile"), progress.listening(phase.starting):
            model = _compile(subject, settings, Probe(limits or {}, phase.trying, made))
        with phase("run"):
            isolation.send(model._artifact.sites)
            model._frame().copy_site_to(isolation.site_address())
            outputs = subject.call(model)
        with phase("verify"):
            verdict = subject.verify(outputs, settings.tolerance)
            report = _passed(subject, verdict, outputs)
    except TesseraError as error:
        report = Report.of_error(subject.name, error)
    return dataclasses.replace(report, seconds=phase.seconds, options=settings.described())


def _passed(subject: Subject, verdict: Any, outputs: Mapping[str, Any]) -> Report:
    warning = Report(subject.name, severity=Severity.WARNING)
    if verdict is None or subject.expected is None:
        cause = (
            "an artifact has no source" if subject.kind == "compiled" else "it draws random numbers"
        )
        return dataclasses.replace(warning, message=f"it runs, but was not verified: {cause}")
    message = f"it is within {verdict.error:.1e} of {subject.expected.reference}"
    if subject.expected.is_stand_in:
        message += ", which stands in because no reference knows all of its operators"
        return dataclasses.replace(warning, message=message)
    if verdict.by_rounding:
        message += ": more than the tolerance, but a float64 run shows that rounding explains it"
        return dataclasses.replace(warning, message=message)
    if not any((array != array).any() for array in outputs.values()):
        return Report(subject.name, message=message)
    warning = dataclasses.replace(warning, message=f"{message}, but both give NaN")
    if subject.graph and (first := subject.graph.first_with_nan()):
        return at_operator(warning, first)
    return warning


def at_operator(report: Report, operator: Any) -> Report:
    place = operator.location
    return dataclasses.replace(report, operator=operator.kind, where=str(place), location=place)


def run_trial(
    subject: Subject, settings: Settings, limits: Mapping[str, int] | None = None
) -> Trial:
    outcome = isolation.isolated(lambda: attempt(subject, settings, limits), settings.limits)
    report = report_of(outcome, subject, settings)
    phase, step, rule, place = outcome.note or ("", "", "", ())
    trying = Change(step, rule, Location(*place)) if phase == "compile" else None
    return Trial(report, [event for event in outcome.events if isinstance(event, Change)], trying)


def report_of(outcome: Outcome, subject: Subject, settings: Settings) -> Report:
    """The report that a child returned, or one of its death."""
    if not outcome.death:
        details = outcome.value.details + ("" if outcome.value.ok else outcome.output)
        return dataclasses.replace(outcome.value, details=details)
    report = Report.of_error(subject.name, _death(outcome, settings.limits))
    return dataclasses.replace(report, details=outcome.output, options=settings.described())


def _death(outcome: Outcome, limits: Limits) -> TesseraError:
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
    phase, step, _, place = outcome.note or ("export", "", "", ())
    error = TesseraError(message, code=code, phase=phase, hints=hint, severity=Severity.FATAL)
    error.pass_name = step
    sites = [
        e for e in outcome.events if isinstance(e, tuple) and all(isinstance(s, Site) for s in e)
    ]
    if phase == "run" and sites and 0 <= outcome.site < len(sites[0]):
        site = sites[0][outcome.site]
        error.message += f", in kernel {site.kernel}"
        error.place(site.locations[0] if site.locations else f"kernel {site.kernel}")
    stack = outcome.output.rpartition("(most recent call first)")[2]
    frames = [(file, int(line)) for file, line in re.findall(r'File "(.+)", line (\d+)', stack)]
    error.place(Location(*place))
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
                _ = subject.exported if exporting else subject.source
            with phase("import"):
                _ = exporting and importing and subject.signature
        try:
            with user_code("the search", "compile", "E_UNKNOWN"):
                return work()
        except TesseraError as error:
            return error

    preload(subject)
    outcome = isolation.isolated(prepared, settings.limits)
    if isinstance(outcome.value, TesseraError):
        raise outcome.value
    return report_of(outcome, subject, settings) if outcome.death else outcome.value


def preload(subject: Subject) -> None:
    """Import here, once, what every child would otherwise import for itself."""
    with contextlib.suppress(Exception):  # a child meets it again, and reports it
        if "onnx" in sys.modules:
            importlib.import_module("tessera_tvm.frontends.onnx")
        if subject.may_be_torch and "torch" in sys.modules:
            _export_once()


@functools.cache
def _export_once() -> None:
    """PyTorch imports most of its tracer at the first export."""
    import torch

    export_source(torch.nn.ReLU().eval(), (torch.ones(1),), None).convert()
