"""Runs a compiled model on each sample, and compares it with its reference."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from tessera_tvm.base import isolation
from tessera_tvm.base.errors import NumericsError, TesseraError
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.debug import crash_context
from tessera_tvm.debug.settings import Settings
from tessera_tvm.debug.subject import Subject
from tessera_tvm.passes.context import BisectionHooks
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.calls import split
from tessera_tvm.verify.compare import Outputs, Verdict, compare, default_tolerance, relative_error
from tessera_tvm.verify.references import Reference
from tessera_tvm.verify.samples import Recipe, Sample
from tessera_tvm.verify.simulation import Simulation
from tessera_tvm.verify.values import Caution

Phase = Callable[[str], contextlib.AbstractContextManager[object]]

_GIVE_INPUTS = "give example inputs or samples; on the command line, --input or --shape"
# With these a model says that it does not take a sample, which is no wrong answer.
_REFUSALS = (
    "E_LAUNCH_INVALID_SHAPE",
    "E_SHAPE_MISMATCH",
    "E_ASSERTION_FAILED",
    "E_DIVISION_BY_ZERO",
)
# What a precision may cost even if it is carried out correctly, of an output's largest value.
_MOST_LOSS = {
    "tf32": 1e-2,
    "fp16": 1e-2,
    "bf16": 8e-2,
    "int8": 0.15,
    "int8-weights": 0.1,
    "int4-weights": 0.5,
}


@dataclass
class Findings:
    """What verification has seen so far."""

    samples: list[str] = field(default_factory=list)  # each one that passed, described
    first: tuple[Sample, Outputs] | None = None
    reference: str = ""
    error: float = 0.0  # the largest, from the reference
    loss: float | None = None  # the largest that the precision itself causes
    by_rounding: bool = False  # an error is over the tolerance, and rounding explains it
    with_nan: Recipe | None = None  # the first sample for which both give NaN
    refused: list[str] = field(default_factory=list)  # made-up samples that only Tessera refuses

    def summary(self) -> str:
        if not self.reference:
            return "it runs, but was not verified"
        text = f"it is within {self.error:.1e} of {self.reference}"
        if self.loss is not None:
            text += f" without its precision, which it carries out at a cost of {self.loss:.1e}"
        return text + (f"; it refuses inputs {self.refused[0]}" if self.refused else "")

    def add(self, verdict: Verdict) -> None:
        self.error = max(self.error, verdict.error)
        self.by_rounding |= verdict.by_rounding


class Verification:
    """`phase` is entered for each step, and `limits` are those that the model was compiled with."""

    def __init__(
        self,
        subject: Subject,
        model: CompiledModel,
        settings: Settings,
        phase: Phase = contextlib.nullcontext,
        limits: Mapping[str, int] | None = None,
    ) -> None:
        self._subject, self._settings, self._phase = subject, settings, phase
        self._model, self._is_fresh, self._limits = model, True, limits or {}
        self._options = check_options(**settings.options)
        self._refused_sizes: list[Mapping[str, int]] = []
        self._losses: list[tuple[Sample, NumericsError | None]] = []
        self.findings = Findings()
        self.sample: Sample | None = None  # that is being tried

    def run(self) -> Findings:
        """Raises the error of the first sample that fails, on which the subject is left focused."""
        subject, findings = self._subject, self.findings
        with self._phase("run"):
            given = self._given_samples()
        if subject.kind == "compiled":
            for sample in given:
                self._record(sample, self._call(sample))
            return findings
        for sample in given:
            self._check_given(sample)
        if findings.first and subject.sampling.vary:
            self._vary(findings.first[0])
        self._check_losses()
        return findings

    def _given_samples(self) -> list[Sample]:
        sampler, samples = self._subject.sampler, []
        for position, call in enumerate(sampler.given):
            try:
                samples.append(sampler.sample(Recipe(position)))
            except (NotImplementedError, TypeError, ValueError):
                args, named = split(call.example or ())
                self._model(*args, **named)  # whose own check says what is wrong with an input
                raise
        return samples

    def _check_given(self, sample: Sample) -> None:
        """A failure on the user's own values counts, whatever the reference makes of them."""
        sampler, position = self._subject.sampler, sample.recipe.given
        if sample.made_up:
            plain, *others = sampler.completions(position)
            accepted = self._first_accepted([plain], takes_nan=False)
            bolder = (x for x in others if not (accepted and x.sizes))
            if self._first_accepted(bolder, takes_nan=False) or accepted:
                return
            if self._first_accepted([plain], takes_nan=True):
                return
            if sampler.given[position].example is None and not sampler.given[position].feeds:
                self._require_valid(sample)
        self._judge(sample, self._call(sample), self._expected(sample))

    def _require_valid(self, sample: Sample) -> None:
        """A model is not to blame for failing on made-up inputs that its reference refuses."""
        try:
            self._expected(sample)
        except TesseraError as error:
            error.message = f"no inputs could be made up that the model takes: {error.message}"
            error.hints.insert(0, _GIVE_INPUTS)
            raise

    def _vary(self, first: Sample) -> None:
        sampler, takes_nan = self._subject.sampler, self.findings.with_nan is not None
        if not first.arrays:
            return
        accepted = self._first_accepted(sampler.new_values(first.sizes), takes_nan)
        caution = Caution.PLAIN if accepted is None else Caution(accepted.caution or 0)
        seen = [tuple(first.sizes.items())]
        for recipes in sampler.new_sizes(first.sizes, caution):
            if used := self._first_accepted((x for x in recipes if x.sizes not in seen), takes_nan):
                seen.append(used.sizes or ())

    def _first_accepted(self, recipes: Iterable[Recipe], takes_nan: bool) -> Recipe | None:
        """Verify the first made-up sample that is valid. The reference sees each one first."""
        for recipe in recipes:
            if dict(recipe.sizes or ()) in self._refused_sizes:
                continue
            with self._phase("verify"):
                sample = self._subject.sampler.sample(recipe)
            try:
                expected = self._expected(sample)
            except TesseraError as error:
                if error.code != "E_REFERENCE_FAILED":
                    raise
                continue
            if not takes_nan and _has_nan(expected):
                continue
            try:
                outputs = self._call(sample)
            except TesseraError as error:
                if error.code == "E_ILLEGAL_ADDRESS" and self._is_out_of_range(sample):
                    continue
                if error.code not in _REFUSALS or self._runs_at_level_zero(sample):
                    raise
                if "SHAPE" in error.code and recipe.sizes:
                    self._refused_sizes.append(dict(recipe.sizes))
                if str(sample) not in self.findings.refused:
                    self.findings.refused.append(str(sample))
                continue
            self._judge(sample, outputs, expected)
            return recipe
        return None

    def _is_out_of_range(self, sample: Sample) -> bool:
        """Whether the source's own graph fails too. Eager may skip a lookup, as of a full mask."""
        if self._subject.kind != "torch":
            return False
        from tessera_tvm.verify.torch_graph import TorchGraph

        with self._phase("verify"):
            return TorchGraph.of_arrays(self._subject.traced_at(sample), sample.arrays).fails

    def _runs_at_level_zero(self, sample: Sample) -> bool:
        """If so, it was a pass that made the model refuse the sample."""
        with self._phase("verify"), contextlib.suppress(TesseraError):
            self._subject.level_zero.run(sample)
            return True
        return False

    def _turn_to(self, sample: Sample) -> None:
        if sample is not self.sample:
            self.sample = sample
            self._subject.focus(sample.recipe)
            isolation.send(Trying(sample.recipe, str(sample)))

    def _expected(self, sample: Sample) -> Outputs:
        self._turn_to(sample)
        with self._phase("verify"):
            return self._subject.expected(sample, self._settings.limits)

    def _call(self, sample: Sample) -> Outputs:
        """Like the reference, a model with state starts each sample from its first state."""
        self._turn_to(sample)
        with self._phase("run"):
            model = self._model if self._is_fresh else _restarted(self._model)
            self._is_fresh = not model.signature.state
            if address := crash_context.site_address():
                model._frame().copy_site_to(address)
            return self._subject.caller(model, sample)

    def _judge(self, sample: Sample, outputs: Outputs, expected: Outputs) -> None:
        with self._phase("verify"):
            reference = self._subject.reference(self._settings.limits)
            self.findings.reference = reference.name
            if self._narrows:
                self._judge_precision(sample, outputs, reference, expected)
            else:
                self._compare(sample, outputs, reference, expected, self._settings.tolerance)
        if _has_nan(outputs):
            self.findings.with_nan = self.findings.with_nan or sample.recipe
        self._record(sample, outputs)

    def _record(self, sample: Sample, outputs: Outputs) -> None:
        self.findings.first = self.findings.first or (sample, outputs)
        self.findings.samples.append(str(sample))

    def _compare(
        self,
        sample: Sample,
        outputs: Outputs,
        reference: Reference,
        expected: Outputs,
        tolerance: float | None,
    ) -> None:
        completed = self._subject.caller.completed
        outputs, wanted = completed(outputs, expected, sample), completed(expected, outputs, sample)
        try:
            verdict = compare(outputs, reference.expected(sample, wanted), tolerance)
        except NumericsError as error:
            error.hints[:0] = reference.hints(sample, expected)
            raise
        if not isinstance(reference, Simulation):
            self.findings.add(verdict)

    @property
    def _narrows(self) -> bool:
        precision, is_gpu = self._options.precision, isinstance(self._options.target, GpuTarget)
        return bool(precision) and (is_gpu or precision != "tf32")

    @cached_property
    def _plain_lowering(self) -> Lowering:
        options = check_options(**self._settings.without_precision().options)
        options = dataclasses.replace(options, bisection=BisectionHooks(self._limits))
        return Lowering(self._subject.program._imported, options)

    @cached_property
    def _plain_model(self) -> CompiledModel:
        return CompiledModel(assemble(self._plain_lowering), self._model.threads)

    @cached_property
    def _simulation(self) -> Simulation:
        return Simulation(self._subject.caller, self._plain_lowering, self._options)

    def _judge_precision(
        self, sample: Sample, outputs: Outputs, reference: Reference, expected: Outputs
    ) -> None:
        """The precision's own error would hide a fault, so it is kept out of both comparisons.

        The model must agree with its source when compiled without the precision, and with a
        simulation of the precision when compiled with it.
        """
        precision, tolerance = self._options.precision or "", self._settings.tolerance
        plain = self._subject.caller(_restarted(self._plain_model), sample)
        try:
            self._compare(sample, plain, reference, expected, tolerance)
        except NumericsError as error:
            error.message = f"even without {precision}, {error.message}"
            raise
        self._compare(sample, outputs, self._simulation, self._simulation.run(sample), None)
        problem = None
        for name in (name for name in outputs if name in plain):
            if tolerance is None and "float" not in plain[name].dtype.name:
                continue
            loss = relative_error(outputs[name], plain[name])
            self.findings.loss = max(self.findings.loss or 0.0, loss)
            allowed = max(_MOST_LOSS[precision], default_tolerance(plain[name].dtype))
            if loss > (allowed := allowed if tolerance is None else tolerance):
                problem = problem or _too_coarse(precision, name, loss, allowed)
        self._losses.append((sample, problem))

    def _check_losses(self) -> None:
        """The user's samples say what accuracy matters. Made-up ones count only if all agree."""
        given = [pair for pair in self._losses if pair[0].is_given]
        if not given and not all(problem for _, problem in self._losses):
            return
        for sample, problem in given or self._losses:
            if problem:
                self._turn_to(sample)
                with self._phase("verify"):
                    raise problem


@dataclass(frozen=True)
class Trying:
    """The event that tells a parent process which sample its child has come to."""

    recipe: Recipe
    description: str


def _restarted(model: CompiledModel) -> CompiledModel:
    if not model.signature.state:
        return model
    return CompiledModel(model._artifact, model.threads, model._timeout)


def _has_nan(outputs: Outputs) -> bool:
    return any(np.any(array != array) for array in outputs.values())


def _too_coarse(precision: str, name: str, loss: float, allowed: float) -> NumericsError:
    finite = np.isfinite(loss)
    effect = f"by {loss:.1e} of its largest value, and {allowed:g} is allowed"
    return NumericsError(
        f"{precision} is carried out correctly, but it changes output '{name}' "
        + (effect if finite else "in its shape, or in which values are finite"),
        code="E_VERIFY_MISMATCH" if finite else "E_NAN_INF",
        where="precision",
        hints=["`mix_precision` finds the layers to leave out", "or give a larger tolerance"],
    )
