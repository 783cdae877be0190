"""State that a module keeps in plain attributes, which export would silently freeze."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram


@dataclass(frozen=True)
class _Attribute:
    owner: torch.nn.Module
    name: str
    path: str
    before: Any


def export_with_state(
    module: torch.nn.Module, export: Callable[[], ExportedProgram]
) -> ExportedProgram:
    """Export; and if `forward` replaces a tensor that it also reads, again with it as a buffer."""
    with _recording_assignments(module) as assigned:
        program = export()
    read = {x.data_ptr() for x in program.constants.values() if isinstance(x, torch.Tensor)}
    tensors = [a for a in assigned if isinstance(a.before, torch.Tensor)]
    if frozen := [a.path for a in assigned if not isinstance(a.before, torch.Tensor)]:
        warnings.warn(
            f"forward assigns to {', '.join(frozen)}, but every call of the compiled model starts "
            "from the present value; keep what must last between calls in a registered buffer",
            stacklevel=2,
        )
    if not (state := [a for a in tensors if a.before.data_ptr() in read]):
        return program
    with _as_buffers(state):
        return export()


@contextmanager
def _recording_assignments(module: torch.nn.Module) -> Iterator[list[_Attribute]]:
    """Export swaps tensors for fake ones and undoes assignments, so this looks from inside it."""
    found: list[_Attribute] = []

    def snapshot() -> dict[Any, Any]:
        return {
            (part, name, f"{path}.{name}".lstrip(".")): value
            for path, part in module.named_modules()
            for name, value in vars(part).items()
            if isinstance(value, torch.Tensor | int | float | None)
        }

    def compare(*_: Any) -> None:
        found[:] = [
            _Attribute(key[0], key[1], key[2], original[key])
            for key, value in traced.items()
            if key in original and _differs(value, vars(key[0]).get(key[1]))
        ]

    original, traced = snapshot(), snapshot()
    start = module.register_forward_pre_hook(lambda *_: traced.update(snapshot()))
    with start, module.register_forward_hook(compare):
        yield found


def _differs(a: Any, b: Any) -> bool:
    return a is not b and not (isinstance(a, int | float) and type(a) is type(b) and a == b)


@contextmanager
def _as_buffers(attributes: list[_Attribute]) -> Iterator[None]:
    for a in attributes:
        delattr(a.owner, a.name)
        a.owner.register_buffer(a.name, a.before, persistent=False)
    try:
        yield
    finally:
        for a in attributes:
            delattr(a.owner, a.name)
            setattr(a.owner, a.name, a.before)
