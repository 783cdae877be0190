"""Copies a model and its inputs from a GPU to the CPU, since a forked child cannot read a GPU."""

import copy
import dataclasses
import sys
import types
from collections import UserDict
from collections.abc import Iterable
from typing import Any, TypeVar

from tessera_tvm.runtime.gpu.tensors import is_on_gpu
from tessera_tvm.runtime.model import CompiledModel

T = TypeVar("T")


def on_host(given: T) -> T:
    """Returns `given`, or a copy of it if it holds a tensor on a GPU. The rest is shared."""
    if isinstance(given, CompiledModel):  # a copy has the current state, and no GPU yet
        return copy.deepcopy(given) if given._device_model else given
    if (torch := sys.modules.get("torch")) is None:
        return given
    copies: dict[int, Any] = {}
    pending: list[Any] = [given]
    seen, has_moved = set(), False
    if isinstance(given, torch.export.ExportedProgram):  # its graph holds only fake tensors
        copies[id(given.graph_module)] = given.graph_module
    while pending:
        value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_on_gpu(value):
            moved, has_moved = value.detach().cpu(), True
            if isinstance(value, torch.nn.Parameter):
                moved = torch.nn.Parameter(moved, value.requires_grad)
            copies[id(value)] = moved
        elif (parts := _parts(value, torch)) is None:
            copies[id(value)] = value
        else:
            pending += parts
    return copy.deepcopy(given, copies) if has_moved else given


def _parts(value: Any, torch: Any) -> Iterable[object] | None:
    """Returns what a container holds, or None for an object that is not searched."""
    if isinstance(value, torch.export.ExportedProgram):
        return [value.state_dict, value.constants, value.example_inputs]
    is_record = dataclasses.is_dataclass(value) and hasattr(value, "__dict__")
    if isinstance(value, torch.nn.Module | UserDict) or (is_record and not isinstance(value, type)):
        return vars(value).values()
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list | tuple) else None
