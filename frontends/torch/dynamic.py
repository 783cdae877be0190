"""Reads `dynamic_shapes`, and keeps export from narrowing it without need."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import wraps
from inspect import Parameter
from typing import Any

import torch
from torch.export import Dim, ExportedProgram
from torch.export.dynamic_shapes import _tree_map_with_path
from torch.fx.experimental import _config
from torch.utils import _pytree as pytree

from tessera_tvm.errors import ExportError


def dims_by_axis(entry: Any) -> dict[int, Any]:
    """One tensor's entry of `dynamic_shapes`, which may be a list, as a dict."""
    return entry if isinstance(entry, dict) else dict(enumerate(entry or ()))


@contextmanager
def naming_keywords(module: torch.nn.Module, bound: inspect.BoundArguments) -> Iterator[None]:
    """Give `forward` the signature of `bound`: export cannot match sizes to a `**kwargs`."""
    original, own = module.forward, vars(module).get("forward")
    if list(inspect.signature(original).parameters) == list(bound.signature.parameters):
        yield
        return
    forward: Any = wraps(original)(lambda *args, **kwargs: original(*args, **kwargs))
    forward.__signature__, module.forward = bound.signature, forward
    try:
        yield
    finally:
        del module.forward
        if own is not None:
            module.forward = own


def completed(bound: inspect.BoundArguments, shapes: Any) -> tuple[inspect.BoundArguments, Any]:
    """The call with a parameter for each of its `**kwargs`, and `shapes` for every argument."""
    formals = list(bound.signature.parameters.values())
    if shapes is None or not formals:
        return bound, shapes
    if formals[-1].kind == Parameter.VAR_KEYWORD and (name := formals[-1].name) in bound.arguments:
        formals[-1:] = [Parameter(key, Parameter.KEYWORD_ONLY) for key in bound.arguments[name]]
        bound = bound.signature.replace(parameters=formals).bind(*bound.args, **bound.kwargs)
        if isinstance(shapes, dict) and isinstance(shapes.get(name), dict):
            shapes = {key: entry for key, entry in shapes.items() if key != name} | shapes[name]
    if isinstance(shapes, dict):
        missing = bound.arguments.keys() - shapes.keys()
        shapes = shapes | {key: _static(bound.arguments[key]) for key in missing}
    return bound, shapes


def _static(value: Any) -> Any:
    """The entry that fixes every size. Export wants a list for each class that is not built in."""
    return _tree_map_with_path(lambda *_: None, value, tree_name="inputs")


def dims_by_input(bound: inspect.BoundArguments, dynamic_shapes: Any) -> dict[int, Any]:
    """The entry of `dynamic_shapes` for each tensor, by its position among the flat inputs."""
    entries: dict[int, Any] = {}

    def pair(value: Any, entry: Any) -> None:
        if isinstance(value, torch.Tensor):
            entries[id(value)] = entry
        elif isinstance(value, Mapping | tuple | list) and isinstance(entry, dict | tuple | list):
            keys = list(value) if isinstance(value, Mapping) else range(len(value))
            by_key = entry if isinstance(entry, dict) else dict(zip(keys, entry, strict=False))
            for key in keys:
                pair(value[key], by_key.get(key))

    pair(bound.arguments, dynamic_shapes)
    leaves = pytree.tree_leaves((bound.args, bound.kwargs))
    return {i: entries[id(x)] for i, x in enumerate(leaves) if entries.get(id(x))}


def widened(bound: inspect.BoundArguments, dynamic_shapes: Any) -> Any:
    """The arguments, with 2 for each size that must vary: export fixes a size of 0 or 1."""
    leaves = pytree.tree_leaves((bound.args, bound.kwargs))
    wider = {}
    for position, entry in dims_by_input(bound, dynamic_shapes).items():
        x = leaves[position]
        sizes = list(x.shape)
        for axis, dim in dims_by_axis(entry).items():
            if axis not in range(-x.ndim, x.ndim):
                raise ExportError(
                    f"dynamic_shapes names axis {axis!r} of an input whose shape is {sizes}",
                    hints=["give each tensor a dict from its axes, counted from 0, to Dims"],
                )
            if hasattr(dim, "root"):  # derived from another
                if sizes[axis] in (dim.fn(0), dim.fn(1)):
                    sizes[axis] = dim.fn(2)
            elif isinstance(dim, Dim) or getattr(dim, "type", None) == Dim.DYNAMIC.type:
                sizes[axis] = max(sizes[axis], 2)
        wider[id(x)] = x if sizes == list(x.shape) else x.new_zeros(sizes)
    return pytree.tree_map(lambda x: wider.get(id(x), x), bound.arguments)


def with_widest_ranges(
    export: Callable[[], ExportedProgram], dims: Mapping[int, Any]
) -> ExportedProgram:
    """Export, and again in PyTorch's size-oblivious mode if that may allow smaller sizes.

    By default PyTorch rules out every size for which some tensor, such as `x[1:]`, would have an
    axis of 1. The other mode does not, but fails on some models that the default handles.
    """

    def oblivious() -> ExportedProgram | None:
        try:
            with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
                return export()
        except Exception:
            return None

    try:
        program = export()
    except Exception as error:
        if "Constraints violated" in str(error) and (wider := oblivious()):
            return wider
        raise
    asked = {
        getattr(dim, "min", 0) for entry in dims.values() for dim in dims_by_axis(entry).values()
    }
    ranges = _input_ranges(program)
    narrowed = any(bounds.lower > 2 and int(bounds.lower) not in asked for bounds in ranges)
    wider = oblivious() if narrowed else None
    return wider if wider and len(_input_ranges(wider)) == len(ranges) else program


def _input_ranges(program: ExportedProgram) -> list[Any]:
    ranges = program.range_constraints.items()
    return [bounds for size, bounds in ranges if size.is_Symbol and size.name.startswith("s")]
