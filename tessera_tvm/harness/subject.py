"""A model under examination. Each stage is computed once, and forked trials inherit it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

import tessera_tvm
from tessera_tvm.errors import NumericsError, OptionError
from tessera_tvm.harness.compare import Expected, Verdict, compare, named_outputs
from tessera_tvm.harness.feeds import Feed, as_arguments, choose_inputs
from tessera_tvm.harness.operators import OperatorGraph
from tessera_tvm.harness.sources import Source, user_code
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.runtime.tensors import to_numpy, to_torch

if TYPE_CHECKING:
    from tessera_tvm.compiler.program import Program
    from tessera_tvm.frontends.sources import ExportedSource

_UNFAITHFUL = (
    "the exported graph differs from the model in PyTorch too: look for Python state, or code that "
    "acts otherwise while it is traced"
)

Opener = Callable[[], tuple[Source, Sequence[Feed]]]


class Subject:
    """`opener` gives the source, and any inputs that replace its examples. It may run user code."""

    def __init__(self, name: str, opener: Opener, seed: int = 0) -> None:
        self.name, self._opener, self._seed = name, opener, seed

    @staticmethod
    def of(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Subject:
        source = Source.of(model, example_inputs, dynamic_shapes)
        return Subject(source.name, lambda: (source, ()))

    @cached_property
    def _opened(self) -> tuple[Source, Sequence[Feed]]:
        return self._opener()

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
        return (
            self.exported.kind
            if self.exported
            else "compiled"
            if self.source.is_compiled
            else "relax"
        )

    @cached_property
    def example(self) -> tuple[Any, ...] | dict[str, Any] | None:
        """The user's own arguments, or those that a saved program was exported with."""
        given = self.source.example_inputs
        if (
            given is None
            and self.exported
            and (saved := getattr(self.exported.model, "example_inputs", None))
        ):
            names = [parameter.name for parameter in self.signature.parameters] if saved[1] else []
            return dict(zip(names, saved[0], strict=False)) | saved[1] if names else tuple(saved[0])
        if given is None or isinstance(given, Mapping):
            return None if given is None else dict(given)
        return tuple(given) if isinstance(given, tuple | list) else (given,)

    @cached_property
    def arrays(self) -> dict[int, np.ndarray]:
        """A copy of each flat input. What nothing gives is made at random."""
        return choose_inputs(self.signature, self._opened[1], self.example, self._seed)

    def call(self, model: Any) -> dict[str, np.ndarray]:
        """The outputs of a compiled model. It gets the user's own objects, if it changes none."""
        example = None if self._opened[1] or self.signature.updates else self.example
        if example is None:
            args, named = as_arguments(self.signature, self.arrays)
        else:
            args, named = ([], example) if isinstance(example, dict) else (list(example), {})
        return named_outputs(self.signature, model(*args, **named))

    @cached_property
    def expected(self) -> Expected | None:
        """None if nothing can say: for an artifact, and for a model that draws random numbers."""
        signature = self.signature
        if self.kind == "compiled" or any(
            "random" in signature.inputs[n].name for n, _ in signature.state
        ):
            return None
        if self.exported is None or self.kind == "relax":
            plain = tessera_tvm.compile(self.program, opt_level=0)
            return Expected("opt level 0", list(self.call(plain).values()))
        with user_code("the reference", phase="verify", code="E_REFERENCE_FAILED"):
            if self.kind == "torch":
                return Expected("PyTorch", self._run_torch(self.exported.model))
            from tessera_tvm.harness.onnx_graph import run_reference

            return run_reference(self.exported.model, self._feed())

    def _run_torch(self, program: Any) -> list[np.ndarray]:
        import torch

        saved = self.source.is_file or self.source.model is program
        args, named = as_arguments(self.signature, self.arrays, to_torch)
        with torch.no_grad(), self._keeping_state(program):
            result = (program.module() if saved else self.source.model)(*args, **named)
            return [x.copy() for x in named_outputs(self.signature, result).values()]

    @contextlib.contextmanager
    def _keeping_state(self, program: Any) -> Iterator[None]:
        tensors = [*program.buffers(), *program.constants.values()] if self.signature.state else []
        copies = [(x, x.clone()) for x in tensors if hasattr(x, "clone")]
        yield
        for tensor, copy in copies:
            tensor.copy_(copy)

    def _feed(self) -> dict[str, np.ndarray]:
        return {self.signature.inputs[n].name: array for n, array in self.arrays.items()}

    @cached_property
    def graph(self) -> OperatorGraph | None:
        """The source's operators, if it is a PyTorch or ONNX model."""
        if self.exported is None or self.kind == "relax":
            return None
        if self.kind == "onnx":
            from tessera_tvm.harness.onnx_graph import OnnxGraph

            return OnnxGraph(self.exported.model, self._feed())
        from tessera_tvm.harness.torch_graph import TorchGraph

        return TorchGraph(self.exported.model, *as_arguments(self.signature, self.arrays, to_torch))

    @cached_property
    def graph_without_import(self) -> OperatorGraph | None:
        """As `graph`, for a model whose import fails."""
        if self.exported is None or self.kind == "relax":
            return None
        model = self.exported.model
        if self.kind == "onnx":
            from tessera_tvm.harness.onnx_graph import OnnxGraph, inputs_alone, whole_model

            whole = whole_model(model)
            inputs = Source(self.name, inputs_alone(whole), self.source.example_inputs)
            stand_in = Subject(self.name, lambda: (inputs, self._opened[1]), self._seed)
            return OnnxGraph(whole, stand_in._feed())
        from tessera_tvm.harness.torch_graph import TorchGraph

        if model.example_inputs is None:
            raise OptionError("the program has no example inputs", hints="export it again")
        return TorchGraph(model, *model.example_inputs)

    @cached_property
    def _export_is_faithful(self) -> bool:
        """Whether the exported graph, run by PyTorch, gives what the model itself does."""
        if self.kind != "torch" or self.graph is None or self.expected is None:
            return True
        try:
            results = {name: to_numpy(self.graph.values[name]) for name in self.graph.results}
            compare(results, self.expected, None, lambda: None)
        except NumericsError:
            return False
        except (KeyError, ValueError):  # it cannot be run, or its results cannot be lined up
            pass
        return True

    @cached_property
    def _in_float64(self) -> list[np.ndarray] | None:
        try:
            return self.graph.in_float64() if self.graph and self._export_is_faithful else None
        except Exception:  # some operators have no float64 form
            return None

    def verify(self, outputs: dict[str, np.ndarray], tolerance: float | None) -> Verdict | None:
        if self.expected is None:
            return None
        try:
            return compare(outputs, self.expected, tolerance, lambda: self._in_float64)
        except NumericsError as error:
            if not self._export_is_faithful:
                error.hints.insert(0, _UNFAITHFUL)
            raise
