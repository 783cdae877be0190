"""A model under examination. Each stage is computed once, and forked trials inherit it."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

import tessera_tvm
from tessera_tvm.errors import NumericsError, OptionError
from tessera_tvm.harness.compare import Expected, Verdict, compare, named_outputs
from tessera_tvm.harness.feeds import Feed, as_arguments, choose_inputs
from tessera_tvm.harness.operators import OperatorGraph
from tessera_tvm.harness.sources import Source, open_source, user_code
from tessera_tvm.runtime.signature import Signature
from tessera_tvm.runtime.structure import flatten_arguments, leaves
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
        self.may_be_torch = False  # if so, it pays to import PyTorch's tracer before forking

    @staticmethod
    def of(model: Any, example_inputs: Any = None, dynamic_shapes: Any = None) -> Subject:
        source = Source.of(model, example_inputs, dynamic_shapes)

        def opener() -> tuple[Source, tuple[()]]:
            if not (source.is_file and re.search(r"\.py(:\w+)?$", source.name)):
                return source, ()
            given = {"example_inputs": example_inputs, "dynamic_shapes": dynamic_shapes}
            given = {name: value for name, value in given.items() if value is not None}
            return dataclasses.replace(open_source(str(model)), **given), ()

        subject = Subject(source.name, opener)
        subject.may_be_torch = callable(model) or not (
            source.is_file or hasattr(model, "opset_import")
        )
        return subject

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

    def _arguments(self, for_torch: bool) -> tuple[list[Any], dict[str, Any]]:
        """The user's own objects where possible, or copies if they might be changed."""
        example = None if self._opened[1] or self.kind == "language" else self.example
        copied = for_torch or any(
            n not in dict(self.signature.state) for _, n in self.signature.updates
        )
        if example is None or (copied and self.kind != "torch"):
            return as_arguments(self.signature, self.arrays, to_torch if for_torch else np.asarray)
        if copied:
            from tessera_tvm.harness.torch_graph import copy_tensors

            example = copy_tensors(example)
        return ([], dict(example)) if isinstance(example, dict) else (list(example), {})

    def call(self, model: Any, for_torch: bool = False) -> dict[str, np.ndarray]:
        """The results, then the inputs that it modified. State shows in a second call's results."""
        signature = self.signature
        outputs: dict[str, np.ndarray] = {}
        for suffix in ("", " of the second call")[: 1 + bool(signature.state)]:
            args, named = self._arguments(for_torch)
            flat: list[Any] = [None] * len(signature.inputs)
            if signature.updates:
                flatten_arguments(signature.parameters, args, named, flat)
            found = named_outputs(signature, model(*args, **named))
            modified = (n for _, n in signature.updates if flat[n] is not None)
            found |= {
                f"{signature.inputs[n].name} as modified": to_numpy(flat[n]) for n in modified
            }
            outputs |= {
                name + suffix: x.copy() if signature.state else x for name, x in found.items()
            }
        return outputs

    @cached_property
    def expected(self) -> Expected | None:
        """None if nothing can say: for an artifact, and for a model that draws random numbers."""
        state = [self.signature.inputs[n].name for n, _ in self.signature.state]
        if self.kind == "compiled" or "random.counter" in state:
            return None
        if self.exported is None or self.kind in ("relax", "language"):
            return Expected("opt level 0", self._at_level_zero())
        with user_code("the reference", phase="verify", code="E_REFERENCE_FAILED"):
            if self.kind == "torch":
                return Expected("PyTorch", self._run_torch(self.exported.model))
            from tessera_tvm.harness.onnx_graph import run_reference

            try:
                return run_reference(self.exported.model, self._feed())
            except NotImplementedError:  # an operator that only the user's converter knows
                return Expected("opt level 0", self._at_level_zero(), is_stand_in=True)

    def _at_level_zero(self) -> list[np.ndarray]:
        return list(self.call(tessera_tvm.compile(self.program, opt_level=0)).values())

    def _run_torch(self, program: Any) -> list[np.ndarray]:
        import torch

        from tessera_tvm.frontends.torch.trees import exportable

        saved = self.source.is_file or self.source.model is program
        model = program.module() if saved else self.source.model

        def eager(*args: Any, **named: Any) -> Any:
            if saved:  # it takes arguments only as they were exported
                by_position = [p.name for p in self.signature.parameters if p.positional]
                args += tuple(named.pop(name) for name in by_position[len(args) :])
            return exportable(model(*args, **named))

        with torch.no_grad(), self._keeping_state(program):
            return list(self.call(eager, for_torch=True).values())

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
        if self.exported is None or self.kind in ("relax", "language"):
            return None
        if self.kind == "onnx":
            from tessera_tvm.harness.onnx_graph import OnnxGraph

            return OnnxGraph(self.exported.model, self._feed())
        from tessera_tvm.harness.torch_graph import TorchGraph

        return TorchGraph(
            self.exported.model, [to_torch(x.copy()) for _, x in sorted(self.arrays.items())]
        )

    @cached_property
    def graph_without_import(self) -> OperatorGraph | None:
        """As `graph`, for a model whose import fails."""
        if self.exported is None or self.kind in ("relax", "language"):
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
        return TorchGraph(model)

    @property
    def _result_count(self) -> int:
        return len(list(leaves(self.signature.result)))

    @cached_property
    def _export_is_faithful(self) -> bool:
        """Whether the exported graph, run by PyTorch, gives what the model itself does."""
        if self.kind != "torch" or self.graph is None or self.expected is None:
            return True
        try:
            results = {name: to_numpy(self.graph.values[name]) for name in self.graph.results}
            first_call = self.expected.outputs[: self._result_count]
            compare(results, Expected("", first_call), None, lambda: None)
        except NumericsError:
            return False
        except (KeyError, ValueError):  # it cannot be run, or its results cannot be lined up
            pass
        return True

    @cached_property
    def _in_float64(self) -> list[np.ndarray] | None:
        try:
            exact = self.graph.in_float64() if self.graph and self._export_is_faithful else []
            return exact if len(exact) == self._result_count else None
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
