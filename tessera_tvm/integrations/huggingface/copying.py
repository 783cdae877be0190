"""Copies a tree of modules, with other classes and other tensors in place of its own."""

import copy
from collections.abc import Callable

import torch
from torch.nn import Module
from transformers import PreTrainedTokenizerBase, ProcessorMixin

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.integrations.huggingface.read_only import ReadOnlyTensor

ENGINE = "_tessera_engine"  # the attribute in which each accelerated module holds its `Engine`
# The dicts in which every module keeps its members and its hooks, and the type of each.
TABLES = {name: type(x) for name, x in vars(Module()).items() if isinstance(x, dict)}


def plain_class(module: Module) -> type[Module]:
    """Returns a module's class, or the class that it had before it was accelerated."""
    return getattr(type(module), "original_class", type(module))


def copy_tree(
    root: Module,
    class_of: Callable[[Module], type[Module]],
    tensor_of: Callable[[torch.Tensor, str], torch.Tensor],
    shallow: tuple[type, ...] = (),
) -> dict[Module, Module]:
    """Returns the copy of each module under `root`.

    `tensor_of` takes each weight with its path, once even if it is tied. Every other attribute is
    copied deeply, unless it is an instance of a `shallow` class.
    """
    paths = {module: path for path, module in root.named_modules()}
    copies = {module: object.__new__(class_of(module)) for module in paths}
    memo: dict[int, object] = {id(module): made for module, made in copies.items()}
    for module, path in paths.items():
        weights = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        for name, value in (*weights, *vars(module).items()):
            if isinstance(value, torch.Tensor) and id(value) not in memo:
                memo[id(value)] = tensor_of(value, f"{path}.{name}".lstrip("."))
            elif isinstance(value, shallow):
                memo[id(value)] = copy.copy(value)
    for module, made in copies.items():
        for name, value in list(vars(module).items()):
            if name in TABLES:
                items = {key: copy.deepcopy(x, memo) for key, x in value.items()}
                vars(made)[name] = TABLES[name](items)
            elif name not in (ENGINE, internals.COMPILED_CALL):
                vars(made)[name] = _copied(value, memo, f"{paths[module]}.{name}".lstrip("."))
    return copies


def _copied(value: object, memo: dict[int, object], path: str) -> object:
    try:
        return copy.deepcopy(value, memo)
    except (TypeError, RuntimeError, copy.Error) as error:
        message = f"an attribute of the model cannot be copied: {error}"
        raise ExportError(message, where=path, hints="delete it before accelerating") from error


def plain_copies(root: Module) -> dict[Module, Module]:
    """Copies an accelerated model to ordinary modules, which share its weights and vocabulary."""

    def plain(tensor: torch.Tensor, _: str) -> torch.Tensor:
        values = tensor.plain if isinstance(tensor, ReadOnlyTensor) else tensor
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(values, requires_grad=False) if is_parameter else values

    with torch.inference_mode(False):
        return copy_tree(root, plain_class, plain, (PreTrainedTokenizerBase, ProcessorMixin))
