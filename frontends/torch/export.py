"""The export phase: from whatever the user has to an `ExportedProgram`."""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tessera_tvm.errors import ExportError
from tessera_tvm.frontends.torch import (
    attributes,
    dtensors,
    dynamic,
    loading,
    locations,
    symbolic,
    trees,
)
from tessera_tvm.frontends.torch.tensors import as_example
from tessera_tvm.frontends.torch.training import check_mode

# What PyTorch's message or exception class says, and what to do about it.
_HINTS = {
    "data-dependent": "Python cannot branch or loop on a tensor's value in an exported model: "
    "use torch.where, torch.cond or torch.while_loop, or state what holds with torch._check",
    "Constraints violated": "the model does not work for every size in dynamic_shapes: narrow "
    "the range, or use torch.export.Dim.AUTO",
    "dynamic_shapes": "dynamic_shapes needs one entry for each input, as in torch.export.export",
    "register it as buffer": "keep a tensor that the model changes in a registered buffer",
    "numpy": "NumPy cannot be traced: use torch operators inside the model",
    "not a known type": "return tensors, in tuples, lists, dicts or dataclasses; for a Hugging "
    "Face model, pass use_cache=False",
}
_DEFAULT_HINT = "check that model(*example_inputs) runs, and that torch.export.export accepts it"


@dataclass(frozen=True)
class Exported:
    """A program, and what only its source can tell."""

    program: ExportedProgram
    name: str = "model"
    positional: tuple[str, ...] = ()  # the source's parameters that can be given by position
    dims: Mapping[int, Any] = field(default_factory=dict)  # `dynamic_shapes` by flat input


class _Function(torch.nn.Module):
    """A function or a method, as the module that export wants."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        if isinstance(owner := getattr(function, "__self__", None), torch.nn.Module):
            self.owner = owner
        self.training = getattr(owner, "training", False)
        try:
            inspect.signature(function)
            self.forward = function
        except ValueError:  # a builtin
            self.forward = lambda *args, **kwargs: function(*args, **kwargs)


def export(source: Any, example_inputs: Any, dynamic_shapes: Any) -> Exported:
    if not isinstance(source, ExportedProgram | str | os.PathLike):
        return _trace(source, example_inputs, dynamic_shapes)
    if dynamic_shapes is not None:
        raise ExportError(
            "dynamic_shapes cannot change a program that is already exported",
            hints=["pass dynamic_shapes to torch.export.export, or compile the module itself"],
        )
    if isinstance(source, ExportedProgram):
        exported = Exported(source)
    else:
        exported = Exported(loading.load(Path(source)), Path(source).stem)
    check_mode(exported.program, training=None)
    return exported


def _as_module(source: Any) -> torch.nn.Module:
    if isinstance(source, Mapping):
        raise ExportError("a state dict has weights but no model", hints=[loading.SAVE_HINT])
    if isinstance(source, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        raise ExportError("TorchScript cannot be exported", hints=[loading.SAVE_HINT])
    if isinstance(source, type) or not callable(source):
        kind = f"the class {source.__name__}" if isinstance(source, type) else type(source).__name__
        raise ExportError(f"{kind} is not a model", hints=["pass an nn.Module or a function"])
    source = getattr(source, "_orig_mod", source)  # what torch.compile wrapped
    return source if isinstance(source, torch.nn.Module) else _Function(source)


def _arguments(module: torch.nn.Module, inputs: Any) -> inspect.BoundArguments:
    args, kwargs = (), {}
    if isinstance(inputs, Mapping):
        kwargs = dict(inputs)
    elif inputs is not None:
        args = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    signature = inspect.signature(module.forward)
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        problem = "are needed" if inputs is None else "do not fit the model"
        raise ExportError(
            f"example_inputs {problem}: {error}",
            hints=[f"pass a tuple, or a dict of keywords, for ({', '.join(signature.parameters)})"],
        ) from None


def positional_names(bound: inspect.BoundArguments) -> tuple[str, ...]:
    names: list[str] = []
    for name, formal in bound.signature.parameters.items():
        if formal.kind == formal.VAR_POSITIONAL:
            names += [f"{name}_{i}" for i in range(len(bound.args) - len(names))]
        elif len(names) < len(bound.args):
            names.append(name)
    return tuple(names)


def _trace(source: Any, example_inputs: Any, dynamic_shapes: Any) -> Exported:
    module = _as_module(source)
    bound = _arguments(module, example_inputs)
    try:
        if hasattr(dynamic_shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            dynamic_shapes = dynamic_shapes.dynamic_shapes(module, bound.args, bound.kwargs)
        trees.register_classes(bound.arguments)
        bound.arguments = pytree.tree_map(as_example, bound.arguments)
        bound, dynamic_shapes = dynamic.completed(bound, dynamic_shapes)
        bound.arguments = dynamic.widened(bound, dynamic_shapes)
        dims = dynamic.dims_by_input(bound, dynamic_shapes)
        by_name = isinstance(example_inputs, Mapping)
        once = partial(_export_once, module, bound, dynamic_shapes, by_name)
        program = attributes.export_with_state(
            module, lambda: dynamic.with_widest_ranges(once, dims)
        )
        dtensors.localize(program)
    except ExportError:
        raise
    except Exception as error:
        raise failure("torch.export could not trace the model", error) from error
    check_mode(program, module.training)
    name = getattr(source, "__name__", type(source).__name__).strip("<>")
    return Exported(program, name, positional_names(bound), dims)


def _export_once(
    module: torch.nn.Module, bound: inspect.BoundArguments, dynamic_shapes: Any, by_name: bool
) -> ExportedProgram:
    def as_given(_: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
        """Keywords are exported by position where they can be, and a decorator may mind."""
        return (
            ((), dict(zip(positional_names(bound), args, strict=True)) | named) if by_name else None
        )

    with (
        module.register_forward_pre_hook(as_given, prepend=True, with_kwargs=True),
        locations.recording_user_lines(),
        symbolic.any_length(),
        dtensors.exportable(module),
        dynamic.naming_keywords(module, bound),
        module.register_forward_hook(lambda _, __, result: trees.exportable(result)),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", ".*_flat_weights")  # an RNN's list of its parameters
        return torch.export.export(
            module, bound.args, bound.kwargs, dynamic_shapes=dynamic_shapes, strict=False
        )


def failure(what: str, error: Exception) -> ExportError:
    """One of PyTorch's exceptions, cut down to its first paragraph and given a place and a hint."""
    text = f"{type(error).__name__}: {str(error).strip()}"
    hints = [hint for sign, hint in _HINTS.items() if sign in text][:1] or [_DEFAULT_HINT]
    summary = "\n".join(text.partition("\n\n")[0].splitlines()[:6])
    return ExportError(f"{what}: {summary}", where=locations.of_exception(error), hints=hints)
