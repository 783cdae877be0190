"""State that a module keeps in plain attributes, which export would silently freeze."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram

from tessera_tvm.errors import ExportError, Location


@dataclass(frozen=True)
class _Assignment:
    owner: torch.nn.Module
    name: str
    path: str
    before: Any
    after: Any


def export_with_state(
    module: torch.nn.Module, export: Callable[[], ExportedProgram]
) -> ExportedProgram:
    """Export; and if `forward` replaces a tensor that it also reads, again with it as a buffer."""
    with _recording_assignments(module) as assigned:
        program = export()
    if frozen := [a.path for a in assigned if not isinstance(a.before, torch.Tensor)]:
        warnings.warn(
            f"forward assigns to {', '.join(frozen)}, but every call of the compiled model starts "
            "from the present value; keep what must last between calls in a registered buffer",
            stacklevel=2,
        )
    read = {x.data_ptr() for x in program.constants.values() if isinstance(x, torch.Tensor)}
    tensors = [a for a in assigned if isinstance(a.before, torch.Tensor)]
    buffers = [a for a in tensors if a.name in a.owner._buffers]
    plain = [a for a in tensors if a.name not in a.owner._buffers and a.before.data_ptr() in read]
    for assignment in buffers + plain:
        _require_same_kind(assignment)
    if not plain:
        return program
    with _as_buffers(plain):
        return export()


def _require_same_kind(a: _Assignment) -> None:
    """Export turns the assignment into a copy, which would broadcast or truncate the new value."""
    if isinstance(a.after, torch.Tensor):
        same_shape = str(a.after.shape) == str(a.before.shape)  # == would fix a symbolic size
        if same_shape and torch.can_cast(a.after.dtype, a.before.dtype):
            return
    raise ExportError(
        f"forward changes the shape or the dtype of {a.path}",
        where=Location(module=a.path),
        hints=["give it its final shape and dtype first, or pass it in and return it"],
    )


@contextmanager
def _recording_assignments(module: torch.nn.Module) -> Iterator[list[_Assignment]]:
    """Export swaps tensors for fake ones and undoes assignments, so this looks from inside it."""
    found: list[_Assignment] = []

    def snapshot() -> dict[tuple[torch.nn.Module, str, str], Any]:
        return {
            (part, name, f"{path}.{name}".lstrip(".")): value
            for path, part in module.named_modules()
            for name, value in (*vars(part).items(), *part._buffers.items())
            if isinstance(value, torch.Tensor | torch.SymInt | int | float | None)
        }

    def compare(*_: Any) -> None:
        now = snapshot()
        changed = [key for key in original if _differs(traced.get(key), now.get(key))]
        found[:] = [_Assignment(*key, original[key], now.get(key)) for key in changed]

    original, traced = snapshot(), snapshot()
    start = module.register_forward_pre_hook(lambda *_: traced.update(snapshot()))
    with start, module.register_forward_hook(compare):
        yield found


def _differs(a: Any, b: Any) -> bool:
    return a is not b and not (isinstance(a, int | float) and type(a) is type(b) and a == b)


@contextmanager
def _as_buffers(attributes: list[_Assignment]) -> Iterator[None]:
    for a in attributes:
        delattr(a.owner, a.name)
        a.owner.register_buffer(a.name, a.before, persistent=False)
    try:
        yield
    finally:
        for a in attributes:
            delattr(a.owner, a.name)
            setattr(a.owner, a.name, a.before)
