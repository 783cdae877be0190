"""Copies a model and its inputs from a GPU to the CPU, since a forked child cannot read a GPU."""

import copy
import sys
from typing import Any, TypeVar

from tessera_tvm.runtime.gpu.tensors import is_on_gpu

T = TypeVar("T")


def on_host(given: T) -> T:
    """Returns a copy of modules and tensors, in any containers, if any tensor is on a GPU."""
    if (torch := sys.modules.get("torch")) is None:
        return given
    copies: dict[int, Any] = {}
    seen, pending = set(), [given]
    while pending:
        value: Any = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if is_on_gpu(value):
            moved = value.detach().cpu()
            is_weight = isinstance(value, torch.nn.Parameter)
            copies[id(value)] = (
                torch.nn.Parameter(moved, value.requires_grad) if is_weight else moved
            )
        elif isinstance(value, torch.nn.Module):
            pending += vars(value).values()
        elif isinstance(value, dict | list | tuple):
            pending += value.values() if isinstance(value, dict) else value
    return copy.deepcopy(given, copies) if copies else given
