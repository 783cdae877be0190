"""Holds a model's source, and exports, imports and samples it on demand.

The compiler is imported inside the methods that need it, so that an artifact runs without TVM.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.runtime.container import is_artifact
from tessera_tvm.runtime.model import CompiledModel, load
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.verify.calls import Caller, Model
from tessera_tvm.verify.inputs import Example, GivenInput, as_example
from tessera_tvm.verify.samples import GivenCall, Sample, Sampler, SampleSpec, Sampling
from tessera_tvm.verify.sizes import Sizes
from tessera_tvm.verify.values import ValueRange

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from tessera_tvm.frontends.sources import ExportedSource
    from tessera_tvm.ir.imported import ImportedModel
    from tessera_tvm.verify.ranges import RangeAnalysis


@dataclass(frozen=True)
class Source:
    """A model or its file, with the arguments that are needed to export and call it."""

    name: str
    model: Any  # anything that `compile` takes, or a compiled model
    example_inputs: object = None
    dynamic_shapes: object = None
    inputs: Sequence[GivenInput] = ()  # these take the place of the example's in a call
    placeholders: tuple[object, ...] = ()  # the example inputs whose values were made up

    @staticmethod
    def of(model: object, example_inputs: object = None, dynamic_shapes: object = None) -> Source:
        if isinstance(model, str | os.PathLike):
            return Source(Path(model).name, Path(model), example_inputs, dynamic_shapes)
        name = str(getattr(model, "__name__", type(model).__name__)).strip("<>")
        return Source(name, model, example_inputs, dynamic_shapes)

    @property
    def is_file(self) -> bool:
        return isinstance(self.model, Path)

    @property
    def is_compiled(self) -> bool:
        if not self.is_file:
            return isinstance(self.model, CompiledModel)
        # The loader gives the best error for an artifact that is too damaged to recognise.
        return is_artifact(self.model) or self.model.suffix.lower() == ".tessera"

    @property
    def is_onnx_file(self) -> bool:
        from tessera_tvm.frontends.sources import file_kind

        return self.is_file and not self.is_compiled and file_kind(self.model) == "onnx"

    def load(self, threads: int | None = None) -> CompiledModel:
        """Returns the model of a source that `is_compiled`."""
        return load(self.model, threads) if self.is_file else self.model


class ModelUnderTest:
    """Computes each stage once, so that forked children inherit it.

    `open_source` may run a user's code, so it is called only when the source is first needed.
    """

    def __init__(self, open_source: Callable[[], Source], sampling: Sampling) -> None:
        self._open_source, self.sampling = open_source, sampling
        self._is_exported_with_sample = False
        self._traces: dict[tuple[tuple[int, ...], bool], ExportedProgram] = {}

    @cached_property
    def source(self) -> Source:
        source, samples = self._open_source(), self.sampling.samples
        if source.example_inputs is None and samples and samples[0].example:
            self._is_exported_with_sample = True
            return dataclasses.replace(source, example_inputs=samples[0].example)
        return source

    @cached_property
    def exported(self) -> ExportedSource | None:
        """The result of the export phase, or None for a `Program` or a compiled model."""
        source = self.source
        if source.is_compiled:
            return None
        from tessera_tvm.compiler.program import Program
        from tessera_tvm.frontends.sources import export_source

        if isinstance(source.model, Program):
            return None
        return export_source(source.model, source.example_inputs, source.dynamic_shapes)

    @cached_property
    def imported(self) -> ImportedModel:
        return self.exported.convert() if self.exported else self.source.model._imported

    @cached_property
    def signature(self) -> Signature:
        return (self.source.load() if self.source.is_compiled else self.imported).signature

    @property
    def kind(self) -> str:
        """The front end's name, or "compiled"."""
        if self.exported:
            return self.exported.kind
        return "compiled" if self.source.is_compiled else "relax"

    @property
    def draws_random_numbers(self) -> bool:
        signature = self.signature
        return any(signature.inputs[n].name == "random.counter" for n, _ in signature.state)

    @cached_property
    def example(self) -> Example | None:
        """The user's example inputs, or else those that a saved program was exported with."""
        if self.source.example_inputs is not None:  # checked first, since an export is slow
            return as_example(self.source.example_inputs)
        if self.source.is_onnx_file:  # it holds none, and a cached one runs without the compiler
            return None
        if not (saved := self.exported and getattr(self.exported.model, "example_inputs", None)):
            return None
        args, named = saved
        return self._by_name(args, named) if named else tuple(args)

    def _by_name(self, args: Sequence[object], named: dict[str, object]) -> Example:
        names = (parameter.name for parameter in self.signature.parameters)
        return dict(zip(names, args, strict=False)) | named

    @cached_property
    def caller(self) -> Caller:
        return Caller(self.signature, self.kind, self.example)

    @cached_property
    def sampler(self) -> Sampler:
        first = GivenCall(self.example, self.source.inputs, self.source.placeholders)
        # The example supplies the inputs that a sample's files leave out.
        calls = [
            dataclasses.replace(first, inputs=call.inputs) if call.example is None else call
            for call in self.sampling.samples
        ]
        has_own_example = self.example is not None and not self._is_exported_with_sample
        if first.inputs or has_own_example or not calls:
            calls.insert(0, first)
        return Sampler(self.signature, calls, self.sampling.seed, self._ranges_at)

    @cached_property
    def _range_analysis(self) -> RangeAnalysis:
        from tessera_tvm.verify.ranges import RangeAnalysis

        return RangeAnalysis(self.imported)

    def _ranges_at(self, sizes: Sizes) -> Mapping[int, ValueRange]:
        return {} if self.kind == "compiled" else self._range_analysis.at(sizes)

    @property
    def eager_model(self) -> Model | None:
        """The PyTorch module or function, or None if the source cannot be traced again."""
        source, exported = self.source, self.exported
        if exported is None or exported.kind != "torch" or source.is_file:
            return None
        return None if source.model is exported.model else source.model

    def traced_at(self, sample: Sample, dynamic: bool = False) -> ExportedProgram:
        """Returns a PyTorch model's program for a sample, whose sizes may take other branches.

        A `dynamic` program keeps the symbolic sizes, and takes much longer to trace.
        """
        from tessera_tvm.frontends.sources import export_source

        assert self.exported is not None
        sizes, has_branches = tuple(sample.sizes.values()), self.exported.has_branches
        if has_branches and min(sizes, default=2) < 2:
            dynamic, is_covered = False, False  # a dynamic trace takes every size to be 2 or more
        else:
            has_example_sizes = sample.sizes == self.sampler.sample(SampleSpec()).sizes
            is_covered = has_example_sizes or not (has_branches or dynamic)
        if is_covered or self.eager_model is None:
            return self.exported.model
        if (sizes, dynamic) not in self._traces:
            args, named = self.caller.arguments(sample, is_eager=True)
            is_by_name = named or isinstance(self.example, dict)
            example = self._by_name(args, named) if is_by_name else tuple(args)
            shapes = self.source.dynamic_shapes if dynamic else None
            try:
                traced = export_source(self.source.model, example, shapes)
            except TesseraError:  # the first trace is then the nearest that there is
                traced = self.exported
            self._traces[sizes, dynamic] = traced.model
        return self._traces[sizes, dynamic]
