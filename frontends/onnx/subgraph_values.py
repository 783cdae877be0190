"""Flattens ONNX values into plain tensors, to pass them out of a branch or around a loop."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from tessera_tvm.frontends.onnx import dynamic_sequences, sizes
from tessera_tvm.frontends.onnx.dynamic_sequences import DynamicSequence, as_dynamic
from tessera_tvm.frontends.onnx.values import AnyRank, OnnxValue, RowMaps, is_tensor
from tessera_tvm.frontends.ops import narrow, shapes
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.ir import control
from tessera_tvm.ir.builder import emit, rank, shape, size_tensor
from tessera_tvm.ir.types import Value


@dataclass(frozen=True)
class Structure:
    """The compile-time part of a value, which is needed to rebuild it from its tensors."""

    kind: Literal[
        "tensor", "absent", "any rank", "maps", "list", "dynamic"
    ]  # the last two are sequences
    narrow_type: str = ""
    length: int = 0  # of a list
    template: dynamic_sequences.Template = None  # of a dynamic sequence
    keys: tuple[int | str, ...] = ()  # of maps


class Retrace(Exception):
    """Asks for a subgraph to be traced again, because its results need more general structures."""

    def __init__(self, structures: list[Structure]) -> None:
        self.structures = structures


@dataclass
class RanksDiffer(Exception):
    """The two sides of a branch give tensors of different ranks. `rank_branches.py` handles it."""

    condition: Value
    ranks: list[list[int]]  # for the true side and the false side; -1 for what is not a tensor

    @property
    def higher(self) -> bool:
        return sum(self.ranks[0]) > sum(self.ranks[1])


def structure_of(value: OnnxValue) -> Structure:
    if value is None:
        return Structure("absent")
    if isinstance(value, list):
        return Structure("list", length=len(value))
    if isinstance(value, AnyRank):
        return Structure("any rank")
    if isinstance(value, RowMaps):
        return Structure("maps", keys=value.keys)
    if is_tensor(value):
        return Structure("tensor", value.dtype if isinstance(value, narrow.Narrow) else "")
    template = value.template if isinstance(value, DynamicSequence) else None
    return Structure("dynamic", template=template)


def as_any_rank(value: OnnxValue) -> OnnxValue:
    if not is_tensor(value) or isinstance(value, narrow.Narrow):
        return value
    tensor: Value = value
    dims = size_tensor(shape(tensor)) if rank(tensor) else shapes.full([0], 0, "int64")
    return AnyRank(shapes.flatten(tensor), dims)


def _generalize(structure: Structure, value: OnnxValue) -> Structure:
    """Returns a structure that covers both `structure` and `value`."""
    found = structure_of(value)
    if structure.kind == "dynamic" and found.kind in ("list", "dynamic"):
        template = dynamic_sequences.common_template(structure.template, as_dynamic(value).template)
        return replace(structure, template=template)
    if structure.kind == "list" and found.kind in ("list", "dynamic") and found != structure:
        return Structure("dynamic")
    if {structure, found} == {Structure("tensor"), Structure("any rank")}:
        return Structure("any rank")
    if found != structure:
        raise Unsupported("when a value's type or presence is known only at run time")
    return structure


def flatten(values: Sequence[OnnxValue], structures: Sequence[Structure]) -> list[Value]:
    """Returns the tensors of `values`. Raises `Retrace` if they do not fit `structures`."""
    if len(values) != len(structures):
        raise sizes.mismatch(f"a subgraph gives {len(values)} values, not {len(structures)}")
    needed = list(map(_generalize, structures, values))
    if needed != list(structures):
        raise Retrace(needed)
    tensors = []
    for value, structure in zip(values, structures, strict=True):
        value = as_any_rank(value) if structure.kind == "any rank" else value
        if structure.kind == "dynamic":
            sequence = as_dynamic(value)
            tensors += [sequence.data, sequence.dims]
        elif isinstance(value, AnyRank | RowMaps):
            tensors += [value.data, value.dims] if isinstance(value, AnyRank) else [value.rows]
        elif structure.kind != "absent":
            tensors += value if isinstance(value, list) else [narrow.stored(value)]
    return tensors


def unflatten(tensors: Sequence[Value], structures: Sequence[Structure]) -> list[OnnxValue]:
    """Rebuilds the values from the tensors that `flatten` returned."""
    remaining = iter(tensors)

    def value(structure: Structure) -> OnnxValue:
        if structure.kind == "dynamic":
            return DynamicSequence(next(remaining), next(remaining), structure.template)
        if structure.kind == "any rank":
            return AnyRank(next(remaining), next(remaining))
        if structure.kind == "maps":
            return RowMaps(next(remaining), structure.keys)
        if structure.kind == "list":
            return list(itertools.islice(remaining, structure.length))
        if structure.narrow_type:
            return narrow.Narrow(next(remaining), structure.narrow_type)
        return None if structure.kind == "absent" else next(remaining)

    return list(map(value, structures))


def branch_on(condition: Value, *sides: Callable[[], Sequence[OnnxValue]]) -> list[OnnxValue]:
    """Emits a branch, given functions that convert its true side and its false side."""
    structures: list[Structure] = []
    ranks: list[list[int]] = []

    def trace(side: Callable[[], Sequence[OnnxValue]]) -> list[Value]:
        with sizes.subgraph_scope():
            results = side()
            ranks.append([rank(emit(narrow.stored(x))) if is_tensor(x) else -1 for x in results])
            if any(
                min(pair) >= 0 and pair[0] != pair[1]
                for pair in zip(ranks[0], ranks[-1], strict=False)
            ):
                raise RanksDiffer(condition, ranks)
            structures[:] = structures or map(structure_of, results)
            return flatten(results, structures)

    while True:
        try:
            return unflatten(
                control.cond(condition, *(partial(trace, x) for x in sides)), structures
            )
        except Retrace as change:
            structures[:], ranks[:] = change.structures, []
