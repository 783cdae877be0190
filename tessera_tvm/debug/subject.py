"""A model under examination. Each stage is computed once, and forked trials inherit it."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

import tessera_tvm
from tessera_tvm.base.errors import OptionError, TesseraError
from tessera_tvm.base.isolation import Limits
from tessera_tvm.debug.operators import OperatorGraph
from tessera_tvm.debug.sources import Source, open_source
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.verify.calls import Caller
from tessera_tvm.verify.compare import Outputs
from tessera_tvm.verify.inputs import Example, GivenInput
from tessera_tvm.verify.samples import Given, Recipe, Sample, Sampler, Sampling, as_example

if TYPE_CHECKING:
    from torch.export import ExportedProgram

    from tessera_tvm.compiler.program import Program
    from tessera_tvm.frontends.sources import ExportedSource
    from tessera_tvm.verify.domains import Domains
    from tessera_tvm.verify.references import Reference

Opener = Callable[[], tuple[Source, Sequence[GivenInput]]]


class Subject:
    """`opener` gives the source, and any inputs that replace its examples. It may run user code."""

    def __init__(self, name: str, opener: Opener, sampling: Sampling | None = None) -> None:
        self.name, self._opener, self.sampling = name, opener, sampling or Sampling()
        self.may_be_torch = False  # if so, it pays to import PyTorch's tracer before forking
        self.is_piece = False  # of a model, so an option may find nothing in it to act on
        self.is_artifact = False  # known without opening it
        self._recipe, self._exports_with_a_sample = Recipe(), False
        self._reference: Reference | None = None
        self._traces: dict[tuple[tuple[int, ...], bool], ExportedProgram] = {}

    @staticmethod
    def of(
        model: Any,
        example_inputs: Any = None,
        dynamic_shapes: Any = None,
        sampling: Sampling | None = None,
    ) -> Subject:
        source = Source.of(model, example_inputs, dynamic_shapes)

        def opener() -> tuple[Source, tuple[()]]:
            if not (source.is_file and re.search(r"\.py(:\w+)?$", source.name)):
                return source, ()
            given = {"example_inputs": example_inputs, "dynamic_shapes": dynamic_shapes}
            given = {name: value for name, value in given.items() if value is not None}
            return dataclasses.replace(open_source(str(model)), **given), ()

        subject = Subject(source.name, opener, sampling)
        subject.may_be_torch = callable(model) or not (
            source.is_file or hasattr(model, "opset_import")
        )
        subject.is_artifact = source.is_compiled
        return subject

    def require_source(self, option: str) -> None:
        if self.is_artifact:
            raise OptionError(
                f"{option} needs the model's source, but {self.name} is compiled already",
                where=option,
                hints="give the model that it was compiled from",
            )

    @cached_property
    def _opened(self) -> tuple[Source, Sequence[GivenInput]]:
        source, feeds = self._opener()
        samples = self.sampling.samples
        if source.example_inputs is None and samples and samples[0].example:
            self._exports_with_a_sample = True
            source = dataclasses.replace(source, example_inputs=samples[0].example)
        return source, feeds

    @property
    def source(self) -> Source:
        return self._opened[0]

    @cached_property
    def exported(self) -> ExportedSource | None:
        """None for what is imported or compiled already."""
        source = self.source
        if source.is_compiled or isinstance(source.model, tessera_tvm.Program):
            return None
        from tessera_tvm.frontends.sources import export_source

        return export_source(source.model, source.example_inputs, source.dynamic_shapes)

    @cached_property
    def program(self) -> Program:
        return tessera_tvm.Program(self.exported.convert()) if self.exported else self.source.model

    @cached_property
    def signature(self) -> Signature:
        if self.source.is_compiled:
            return self.source.load().signature
        return self.program.signature

    @property
    def kind(self) -> str:
        if self.exported:
            return self.exported.kind
        return "compiled" if self.source.is_compiled else "relax"

    @cached_property
    def example(self) -> Example | None:
        """The user's own arguments, or those that a saved program was exported with."""
        given = self.source.example_inputs
        if (
            given is None
            and self.exported
            and (saved := getattr(self.exported.model, "example_inputs", None))
        ):
            names = [parameter.name for parameter in self.signature.parameters] if saved[1] else []
            return dict(zip(names, saved[0], strict=False)) | saved[1] if names else tuple(saved[0])
        return as_example(given)

    @cached_property
    def sampler(self) -> Sampler:
        feeds, samples = self._opened[1], list(self.sampling.samples)
        example, placeholders = self.example, self.source.placeholders
        # What a sample's files do not give comes from the example.
        given = [Given(example, x.feeds, placeholders) if x.example is None else x for x in samples]
        has_own = example is not None and not self._exports_with_a_sample
        if feeds or has_own or not samples:
            given.insert(0, Given(example, feeds, placeholders))
        return Sampler(self.signature, given, self.sampling.seed, self._domains)

    def _domains(self) -> Domains | None:
        from tessera_tvm.verify.domains import Domains

        return None if self.kind == "compiled" else Domains(self.program._imported)

    @cached_property
    def caller(self) -> Caller:
        return Caller(self.signature, self.kind, self.example)

    def focus(self, recipe: Recipe) -> None:
        """Choose the sample that `arrays` and `graph` have, and so a dump and a search."""
        if recipe != self._recipe:
            self._recipe = recipe
            vars(self).pop("graph", None)

    @property
    def sample(self) -> Sample:
        return self.sampler.sample(self._recipe)

    @property
    def arrays(self) -> dict[int, np.ndarray]:
        """Each flat input of the sample in focus."""
        return self.sample.arrays

    @property
    def draws_random_numbers(self) -> bool:
        signature = self.signature
        return any(signature.inputs[n].name == "random.counter" for n, _ in signature.state)

    @cached_property
    def level_zero(self) -> Reference:
        from tessera_tvm.compiler.options import check_options
        from tessera_tvm.verify.references import CompiledReference

        options = check_options(opt_level=0)
        return CompiledReference("opt level 0", self.caller, self.program._imported, options)

    @property
    def _is_traceable(self) -> bool:
        source, exported = self.source, self.exported
        is_torch = exported is not None and exported.kind == "torch"
        return (
            is_torch and not source.is_file and source.model is not getattr(exported, "model", None)
        )

    def traced_at(self, sample: Sample, dynamic: bool = False) -> ExportedProgram:
        """A PyTorch model's program for a sample, whose sizes may take other branches.

        A `dynamic` one keeps the symbolic sizes, and takes much longer to trace.
        """
        from tessera_tvm.frontends.sources import export_source

        assert self.exported is not None
        sizes, has_branches = tuple(sample.sizes.values()), self.exported.has_branches
        if has_branches and min(sizes, default=2) < 2:
            dynamic, is_traced = False, False  # a dynamic trace takes every size to be 2 or more
        else:
            is_example = sample.sizes == self.sampler.sample(Recipe()).sizes
            is_traced = is_example or not (has_branches or dynamic)
        if is_traced or not self._is_traceable:
            return self.exported.model
        if (sizes, dynamic) not in self._traces:
            args, named = self.caller.arguments(sample, is_eager=True)
            names = (parameter.name for parameter in self.signature.parameters)
            by_name = named or isinstance(self.example, dict)
            example = dict(zip(names, args, strict=False)) | named if by_name else tuple(args)
            shapes = self.source.dynamic_shapes if dynamic else None
            try:
                traced = export_source(self.source.model, example, shapes)
            except TesseraError:
                traced = self.exported
            self._traces[sizes, dynamic] = traced.model
        return self._traces[sizes, dynamic]

    def reference(self, limits: Limits) -> Reference:
        """`limits` are for any process of its own that it runs in."""
        if self._reference is None:
            self._reference = self._open_reference(limits)
        return self._reference

    def _open_reference(self, limits: Limits) -> Reference:
        if self.exported is None or self.kind in ("relax", "language"):
            return self.level_zero
        if self.draws_random_numbers:  # which are the same at every opt level
            return self.level_zero
        model = self.exported.model
        if self.kind == "onnx":
            from tessera_tvm.verify.onnx_reference import OnnxReference

            return OnnxReference(self.caller, lambda: self.program._imported, model)
        from tessera_tvm.verify.torch_reference import TorchReference

        eager = self.source.model if self._is_traceable else None
        return TorchReference(
            self.caller, lambda: self.program._imported, model, self.traced_at, eager, limits
        )

    def expected(self, sample: Sample, limits: Limits) -> Outputs:
        try:
            return self.reference(limits).run(sample)
        except TesseraError as error:
            if self.kind != "onnx" or not isinstance(error.__cause__, NotImplementedError):
                raise
        self._reference = self.level_zero  # for an operator that only the user's converter knows
        return self._reference.run(sample)

    def _feed(self) -> dict[str, np.ndarray]:
        return {self.signature.inputs[n].name: array for n, array in self.arrays.items()}

    @cached_property
    def graph(self) -> OperatorGraph | None:
        """The source's operators, if it is a PyTorch or ONNX model."""
        if self.exported is None or self.kind in ("relax", "language"):
            return None
        if self.kind == "onnx":
            from tessera_tvm.verify.onnx_graph import OnnxGraph

            return OnnxGraph(self.exported.model, self._feed())
        from tessera_tvm.verify.torch_graph import TorchGraph

        return TorchGraph.of_arrays(self.traced_at(self.sample, dynamic=True), self.arrays)

    @cached_property
    def graph_without_import(self) -> OperatorGraph | None:
        """As `graph`, for a model whose import fails."""
        if self.exported is None or self.kind in ("relax", "language"):
            return None
        model = self.exported.model
        if self.kind == "onnx":
            from tessera_tvm.verify.onnx_graph import OnnxGraph, inputs_alone, whole_model

            whole = whole_model(model)
            inputs = Source(self.name, inputs_alone(whole), self.source.example_inputs)
            stand_in = Subject(self.name, lambda: (inputs, self._opened[1]), self.sampling)
            return OnnxGraph(whole, stand_in._feed())
        from tessera_tvm.verify.torch_graph import TorchGraph

        if model.example_inputs is None:
            raise OptionError("the program has no example inputs", hints="export it again")
        return TorchGraph(model)
