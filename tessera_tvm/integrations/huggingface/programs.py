"""Compiles one kind of call of one module, as a function of the call's flat leaves."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import Module
from transformers import PreTrainedModel
from transformers.utils.output_capturing import maybe_install_capturing_hooks

from tessera_tvm.base.errors import (
    ExportError,
    LaunchError,
    ModelImportError,
    TesseraError,
)
from tessera_tvm.base.logging import LOG
from tessera_tvm.driver import api, routes
from tessera_tvm.driver.request import Request
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.integrations.huggingface import sizes
from tessera_tvm.integrations.huggingface.calibration import for_call
from tessera_tvm.integrations.huggingface.flattening import Flattened, Node, name_of, rebuild
from tessera_tvm.runtime.artifact import Artifact
from tessera_tvm.runtime.model import CompiledModel

Method = Callable[..., object]  # takes a module, and then the call's arguments


@dataclass(frozen=True)
class Program:
    """Compiled code for the calls that have one structure, at the sizes that it accepts."""

    compiled: CompiledModel
    results: list[Node]  # the compiled code returns an index into these, and then the leaves

    def __call__(self, call: Flattened) -> object:
        index, *leaves = self.compiled(*call.leaves)
        return rebuild(self.results[index], leaves, call.objects)[0]


class _Results:
    """Numbers the structures that traces return. Tracing does not take our objects for state."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def index(self, node: Node) -> int:
        self.nodes += [] if node in self.nodes else [node]
        return self.nodes.index(node)


class _FlatCall(Module):
    """Calls one module of a model. It has the model's members, so that their paths are kept."""

    def __init__(self, root: Module, module: Module, method: Method, call: Flattened) -> None:
        super().__init__()
        internals.share_members(root, self)
        self.training, self.__name__ = False, type(module).__name__
        self.tessera_results = results = _Results()
        names, node = _parameter_names(call), call.node

        def forward(*leaves: object) -> tuple[object, ...]:
            args, kwargs = arguments = rebuild(node, leaves)
            before = Flattened(arguments)
            after = Flattened((method(module, *args, **kwargs), arguments), before.objects)
            return results.index(after.node), *after.leaves

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        forward.__signature__ = inspect.Signature([inspect.Parameter(x, kind) for x in names])  # type: ignore[attr-defined]
        self.forward = forward


def _parameter_names(call: Flattened) -> list[str]:
    names: list[str] = []
    for name in map(name_of, call.paths):
        names.append(name if name.isidentifier() and name not in names else f"input_{len(names)}")
    return names


@dataclass(frozen=True)
class Subject:
    """A call to compile. `root` is a private, ordinary copy of the model, which has `module`."""

    root: Module
    module: Module
    path: str
    method: Method
    call: Flattened
    roles: Sequence[sizes.Axes]

    def check_in_eager(self) -> None:
        """Raises if the model itself refuses the call, which is quicker to find than by tracing."""
        leaves = [x.detach().clone() if torch.is_tensor(x) else x for x in self.call.leaves]
        args, kwargs = rebuild(self.call.node, leaves)
        try:
            self.method(self.module, *args, **kwargs)
        except Exception as error:
            tensors = zip(self.call.paths, leaves, strict=True)
            given = (f"{name_of(x)}{list(y.shape)}" for x, y in tensors if torch.is_tensor(y))
            failure = LaunchError(
                f"the model does not take these inputs: {type(error).__name__}: {error}",
                code="E_LAUNCH_INVALID_ARGUMENT",
                where=locations.of_exception(error, self.root),
                hints=f"it fails in PyTorch too; the tensors are {', '.join(given) or 'none'}",
            )
            failure.blame = "inputs"
            raise failure from error


def compile_call(
    subject: Subject, request: Request, is_first: bool, adopt: Callable[[Artifact], Artifact]
) -> Program:
    """Compiles a call for as many sizes as the model allows.

    Unless it `is_first` of its structure, the usual sizes have been compiled, and did not serve it.
    `adopt` may replace the artifact with one that shares its weights.
    """
    for model in (x for x in subject.root.modules() if isinstance(x, PreTrainedModel)):
        maybe_install_capturing_hooks(model)  # or the first trace would change the model
    call = subject.call
    calibration = for_call(request.calibration, subject.root, call)
    request = replace(request, calibration=calibration, is_part=bool(subject.path))
    usual, own, fixed = sizes.examples(call.paths, call.leaves, subject.roles, subject.module)
    failures: list[TesseraError] = []
    for example in (usual, own, fixed) if is_first else (own, fixed):
        if example is own:
            subject.check_in_eager()
        flat = _FlatCall(subject.root, subject.module, subject.method, call)
        try:
            with api.compiling(api.name_of(flat)):
                leaves, shapes = tuple(example.leaves), tuple(example.shapes)
                artifact = routes.from_source(flat, leaves, shapes, request)
        except (ExportError, ModelImportError) as error:
            LOG.info("a trace of %s failed: %s", api.name_of(flat), error.message)
            failures.append(error)
            continue
        if example is fixed:
            why = failures[-1].message
            LOG.warning("%s is compiled for each new size, since %s", api.name_of(flat), why)
        return Program(api.finish(adopt(artifact), request), flat.tessera_results.nodes)
    raise failures[-1]
