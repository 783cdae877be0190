"""Runs a compiled model on each sample, and compares its outputs with those of its reference."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from tessera_tvm.base.errors import NumericsError, TesseraError
from tessera_tvm.base.isolation import Limits
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.target import GpuTarget
from tessera_tvm.compiler.assemble import assemble
from tessera_tvm.compiler.lowering import Lowering
from tessera_tvm.compiler.options import check_options
from tessera_tvm.passes.context import BisectionHooks
from tessera_tvm.runtime.model import CompiledModel
from tessera_tvm.verify.compare import Outputs, compare, default_tolerance, relative_error
from tessera_tvm.verify.inputs import split_example
from tessera_tvm.verify.model_under_test import ModelUnderTest
from tessera_tvm.verify.references import REFERENCE_FAILED, CompiledReference, Reference, is_refusal
from tessera_tvm.verify.samples import Sample, SampleSpec
from tessera_tvm.verify.simulation import Simulation
from tessera_tvm.verify.sizes import Sizes
from tessera_tvm.verify.values import Restriction

LEVEL_ZERO = "opt level 0"  # the name of the reference for a model that has no other
WITHOUT_PRECISION = {"precision": None, "keep_float32": ()}

# With these errors a compiled model rejects a sample, which does not count as a wrong answer.
_REJECTIONS = (
    "E_LAUNCH_INVALID_SHAPE",
    "E_SHAPE_MISMATCH",
    "E_ASSERTION_FAILED",
    "E_DIVISION_BY_ZERO",
)
# The error that a correctly implemented precision may add, relative to an output's largest value.
_ALLOWED_LOSS = {
    "tf32": 1e-2,
    "fp16": 1e-2,
    "bf16": 8e-2,
    "int8": 0.15,
    "int8-weights": 0.1,
    "int4-weights": 0.5,
}


@dataclass
class VerificationResult:
    samples: list[str] = field(default_factory=list)  # a description of each sample that passed
    first: tuple[Sample, Outputs] | None = None
    reference: str = ""
    error: float = 0.0  # the largest difference from the reference
    loss: float | None = None  # the largest error that the reduced precision itself causes
    by_rounding: bool = False  # an error is over the tolerance, and rounding explains it
    with_nan: SampleSpec | None = None  # the first sample on which both sides give NaN
    refused: list[str] = field(default_factory=list)  # made-up samples that only Tessera refuses
    unchecked: str = ""  # says which sample was skipped because the reference broke, and how

    def summary(self) -> str:
        if not self.reference:
            return "the model runs, but was not verified"
        text = f"the model is within {self.error:.1e} of {self.reference}"
        if self.loss is not None:
            text += f" in full precision, and its reduced precision costs {self.loss:.1e}"
        return text + (f"; it refuses inputs {self.refused[0]}" if self.refused else "")


class Observer:
    """Follows a verification step by step. Triage overrides these methods to attribute a crash."""

    def phase(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def on_sample(self, sample: Sample) -> None:
        """Runs when work on another sample begins."""

    def on_call(self, model: CompiledModel) -> None:
        """Runs just before each call of compiled code."""


@dataclass
class Verifier:
    tested: ModelUnderTest
    model: CompiledModel
    options: Mapping[str, Any]  # the arguments of `compile` that gave `model`
    tolerance: float | None
    observer: Observer = field(default_factory=Observer)
    limits: Limits = field(default_factory=lambda: Limits(None, None))  # for a reference's process
    rewrite_limits: Mapping[str, int] = field(default_factory=dict)  # set while bisecting

    def __post_init__(self) -> None:
        self.result = VerificationResult()
        self.sample: Sample | None = None  # the sample in progress, or the one that failed
        self._checked_options = check_options(**self.options)
        self._phase, self._has_initial_state = self.observer.phase, True
        self._rejected_sizes: list[Sizes] = []
        self._losses: list[tuple[Sample, NumericsError | None]] = []

    def run(self) -> VerificationResult:
        """Verifies every sample, and raises the error of the first one that fails."""
        with self._phase("run"):
            given = self._given_samples()
        if self.tested.kind == "compiled":
            for sample in given:
                self._record(sample, self._call(sample))
            return self.result
        for sample in given:
            self._verify_given(sample)
        if self.result.first and self.tested.sampling.vary:
            self._verify_variations(self.result.first[0])
        self._check_losses()
        return self.result

    def _given_samples(self) -> list[Sample]:
        sampler, samples = self.tested.sampler, []
        for position, call in enumerate(sampler.calls):
            try:
                samples.append(sampler.sample(SampleSpec(position)))
            except (NotImplementedError, TypeError, ValueError):
                args, named = split_example(call.example or ())
                self.model(*args, **named)  # the model's own check explains a bad input better
                raise
        return samples

    def _verify_given(self, sample: Sample) -> None:
        """Verifies a user's call. A failure counts even if the reference would refuse it."""
        sampler, position = self.tested.sampler, sample.spec.call
        if sample.made_up:
            accepted = self._verify_one([sample.spec], allow_nan=False)
            others = (x for x in sampler.completions(position) if not (accepted and x.sizes))
            if self._verify_one(others, allow_nan=False) or accepted:
                return
            if self._verify_one([sample.spec], allow_nan=True):
                return
            if sampler.calls[position].is_empty:
                self._require_valid(sample)
        self._judge(sample, self._call(sample), self._expected(sample))

    def _require_valid(self, sample: Sample) -> None:
        """Raises an error that asks for inputs, if the reference refuses the made-up sample."""
        try:
            self._expected(sample)
        except TesseraError as error:
            error.message = f"no inputs could be made up that the model takes: {error.message}"
            hint = "give example inputs or samples; on the command line, --input or --shape"
            error.hints.insert(0, hint)
            raise

    def _verify_variations(self, first: Sample) -> None:
        sampler, allow_nan = self.tested.sampler, self.result.with_nan is not None
        if not first.arrays:
            return
        accepted = self._verify_one(sampler.new_values(first.sizes), allow_nan)
        restriction = Restriction(accepted.restriction or 0) if accepted else Restriction.PLAIN
        seen = [tuple(first.sizes.items())]
        for specs in sampler.new_sizes(first.sizes, restriction):
            if used := self._verify_one((x for x in specs if x.sizes not in seen), allow_nan):
                seen.append(used.sizes or ())

    def _verify_one(self, specs: Iterable[SampleSpec], allow_nan: bool) -> SampleSpec | None:
        """Verifies the first made-up sample that the reference and then the model accept."""
        for spec in specs:
            if dict(spec.sizes or ()) in self._rejected_sizes:
                continue
            with self._phase("verify"):
                sample = self.tested.sampler.sample(spec)
            expected = self._expected_if_valid(sample)
            if expected is None or (not allow_nan and _has_nan(expected)):
                continue
            if (outputs := self._call_if_valid(sample)) is not None:
                self._judge(sample, outputs, expected)
                return spec
        return None

    def _expected_if_valid(self, sample: Sample) -> Outputs | None:
        try:
            return self._expected(sample)
        except TesseraError as error:
            if error.code != REFERENCE_FAILED:
                raise
            if not is_refusal(error) and not self.result.unchecked:
                self.result.unchecked = f"inputs {sample} were not checked: {error.message}"
                LOG.warning("%s", self.result.unchecked)
            return None

    def _call_if_valid(self, sample: Sample) -> Outputs | None:
        try:
            return self._call(sample)
        except TesseraError as error:
            if error.code == "E_ILLEGAL_ADDRESS" and self._exported_graph_fails(sample):
                return None
            if error.code not in _REJECTIONS or self._runs_at_level_zero(sample):
                raise
            if "SHAPE" in error.code and sample.spec.sizes:
                self._rejected_sizes.append(sample.sizes)
            if str(sample) not in self.result.refused:
                self.result.refused.append(str(sample))
            return None

    def _exported_graph_fails(self, sample: Sample) -> bool:
        """Tells whether the exported graph fails, as it may on a lookup that eager skips."""
        if self.tested.kind != "torch":
            return False
        from tessera_tvm.verify.torch_interpreter import Interpreter

        with self._phase("verify"):
            _, has_failed = Interpreter(self.tested.traced_at(sample), sample.arrays).evaluation
        return has_failed

    def _runs_at_level_zero(self, sample: Sample) -> bool:
        """Tells whether opt level 0 accepts a sample. If so, a pass caused its rejection."""
        with self._phase("verify"):
            try:
                self._level_zero.run(sample)
            except TesseraError as error:
                if not is_refusal(error):
                    raise
                return False
        return True

    @cached_property
    def _level_zero(self) -> Reference:
        options = check_options(opt_level=0)
        return CompiledReference(LEVEL_ZERO, self.tested.caller, self.tested.imported, options)

    @cached_property
    def _reference(self) -> Reference:
        tested = self.tested
        if tested.exported is None or tested.kind not in ("torch", "onnx"):
            return self._level_zero
        if tested.draws_random_numbers:  # Tessera draws the same ones at every opt level
            return self._level_zero
        if tested.kind == "onnx":
            from tessera_tvm.verify.onnx_reference import OnnxReference

            return OnnxReference(tested.caller, tested.imported, tested.exported.model)
        from tessera_tvm.verify.torch_reference import TorchReference

        return TorchReference(tested, self.limits)

    def _switch_to(self, sample: Sample) -> None:
        if sample is not self.sample:
            self.sample = sample
            self.observer.on_sample(sample)

    def _expected(self, sample: Sample) -> Outputs:
        self._switch_to(sample)
        with self._phase("verify"):
            try:
                return self._reference.run(sample)
            except TesseraError as error:
                is_unknown_operator = isinstance(error.__cause__, NotImplementedError)
                if not (self.tested.kind == "onnx" and is_unknown_operator):
                    raise
            self._reference = self._level_zero  # only the user's converter knows an operator
            return self._reference.run(sample)

    def _call(self, sample: Sample) -> Outputs:
        """Like the reference, a model with state starts each sample from its initial state."""
        self._switch_to(sample)
        with self._phase("run"):
            model = self.model if self._has_initial_state else _with_initial_state(self.model)
            self._has_initial_state = not model.signature.state
            self.observer.on_call(model)
            return self.tested.caller(model, sample)

    def _judge(self, sample: Sample, outputs: Outputs, expected: Outputs) -> None:
        precision, target = self._checked_options.precision, self._checked_options.target
        with self._phase("verify"):
            self.result.reference = self._reference.name
            if precision and (isinstance(target, GpuTarget) or precision != "tf32"):
                self._judge_precision(precision, sample, outputs, expected)
            else:
                self._compare(sample, outputs, self._reference, expected)
        if _has_nan(outputs):
            self.result.with_nan = self.result.with_nan or sample.spec
        self._record(sample, outputs)

    def _record(self, sample: Sample, outputs: Outputs) -> None:
        self.result.first = self.result.first or (sample, outputs)
        self.result.samples.append(str(sample))

    def _compare(
        self, sample: Sample, outputs: Outputs, reference: Reference, expected: Outputs
    ) -> None:
        align, is_source = self.tested.caller.align, reference is self._reference
        outputs, wanted = align(outputs, expected, sample), align(expected, outputs, sample)
        tolerance = self.tolerance if is_source else None
        try:
            verdict = compare(outputs, reference.expected(sample, wanted), tolerance)
        except NumericsError as error:
            error.hints[:0] = reference.hints(sample, expected)
            raise
        if is_source:
            self.result.error = max(self.result.error, verdict.error)
            self.result.by_rounding |= verdict.by_rounding

    @cached_property
    def _full_lowering(self) -> Lowering:
        """The lowering in full precision, with the same options otherwise."""
        options = check_options(**{**self.options, **WITHOUT_PRECISION})
        options = dataclasses.replace(options, bisection=BisectionHooks(self.rewrite_limits))
        return Lowering(self.tested.imported.unedited(), options)

    @cached_property
    def _full_model(self) -> CompiledModel:
        return CompiledModel(assemble(self._full_lowering), self.model.threads)

    @cached_property
    def _simulation(self) -> Simulation:
        return Simulation(self.tested.caller, self._full_lowering, self._checked_options)

    def _judge_precision(
        self, precision: str, sample: Sample, outputs: Outputs, expected: Outputs
    ) -> None:
        """Keeps a reduced precision's own error, which would hide a fault, out of both comparisons.

        The model must agree with its source when compiled without the precision, and with a
        simulation of the precision when compiled with it.
        """
        full = self.tested.caller(_with_initial_state(self._full_model), sample)
        try:
            self._compare(sample, full, self._reference, expected)
        except NumericsError as error:
            error.message = f"even without {precision}, {error.message}"
            raise
        self._compare(sample, outputs, self._simulation, self._simulation.run(sample))
        problem = None
        for name in (name for name in outputs if name in full):
            allowed = self.tolerance
            if allowed is None:
                if "float" not in full[name].dtype.name:
                    continue
                allowed = max(_ALLOWED_LOSS[precision], default_tolerance(full[name].dtype))
            loss = relative_error(outputs[name], full[name])
            self.result.loss = max(self.result.loss or 0.0, loss)
            if loss > allowed:
                problem = problem or _too_inaccurate(precision, name, loss, allowed)
        self._losses.append((sample, problem))

    def _check_losses(self) -> None:
        """Raises if the precision loses too much on any given sample, or on all made-up ones."""
        given = [pair for pair in self._losses if pair[0].is_given]
        if not given and not all(problem for _, problem in self._losses):
            return
        for sample, problem in given or self._losses:
            if problem:
                self._switch_to(sample)
                with self._phase("verify"):
                    raise problem


def _with_initial_state(model: CompiledModel) -> CompiledModel:
    if not model.signature.state:
        return model
    return CompiledModel(model._artifact, model.threads, model._timeout)


def _has_nan(outputs: Outputs) -> bool:
    return any(np.any(array != array) for array in outputs.values())


def _too_inaccurate(precision: str, name: str, loss: float, allowed: float) -> NumericsError:
    finite = np.isfinite(loss)
    effect = f"by {loss:.1e} of its largest value, and {allowed:g} is allowed"
    return NumericsError(
        f"{precision} is implemented correctly, but it changes output '{name}' "
        + (effect if finite else "in its shape, or in which values are finite"),
        code="E_VERIFY_MISMATCH" if finite else "E_NAN_INF",
        where="precision",
        hints=["`mix_precision` finds the layers to leave out", "or give a larger tolerance"],
    )
