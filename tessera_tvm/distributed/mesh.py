"""The mesh that users declare, and the choice of mesh for a call that names none."""

from __future__ import annotations

import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Self

import sympy

from tessera_tvm.distributed import partitioner
from tessera_tvm.distributed.grid import Grid, MeshAxes, topology_error
from tessera_tvm.lang.errors import option_error
from tessera_tvm.lang.scope import call_site
from tessera_tvm.runtime.comm.launch import launch

_ENTERED: ContextVar[tuple[Mesh, ...]] = ContextVar("meshes", default=())
_newest: list[Mesh] = []
_declarations: Counter[str] = Counter()  # how many meshes each line has declared


def _balanced_factors(total: int, count: int) -> list[int]:
    sizes = [1] * count
    for factor in reversed(sympy.factorint(total, multiple=True)):
        sizes[sizes.index(min(sizes))] *= int(factor)
    return sorted(sizes, reverse=True)


def _is_at_least(number: object, least: int) -> bool:
    return isinstance(number, numbers.Integral) and int(number) >= least


def _checked_ranks(devices: int | Iterable[int] | None, sizes: Sequence[int]) -> tuple[int, ...]:
    if devices is None:
        devices = launch().size if -1 in sizes else math.prod(sizes)
    listed = range(int(devices)) if isinstance(devices, numbers.Integral) else devices
    ranks = list(listed) if isinstance(listed, Iterable) else []
    if not ranks or not all(_is_at_least(x, 0) for x in ranks) or len(set(ranks)) < len(ranks):
        raise option_error(f"{devices!r} are not the devices of a mesh", "list each rank once")
    return tuple(map(int, ranks))


class Mesh(Grid):
    """Lays out the ranks `devices`, by default all, along `axes`. The last axis varies fastest.

    `axes` are names, or a dict from names to sizes. `shape` can also give the sizes. Those that
    are missing or -1 share the remaining devices as evenly as they can.
    """

    _partitioner = partitioner

    def __init__(
        self,
        axes: str | Iterable[str] | Mapping[str, int],
        devices: int | Iterable[int] | None = None,
        shape: Sequence[int] | None = None,
    ) -> None:
        names = tuple(axes) if isinstance(axes, Iterable) and not isinstance(axes, str) else (axes,)
        if not names or not all(isinstance(x, str) for x in names) or len(set(names)) < len(names):
            raise option_error(f"{axes!r} are not the axes of a mesh", "give distinct names")
        if isinstance(axes, Mapping) and shape is not None:
            message = "the sizes of a mesh are given twice"
            raise option_error(message, "drop shape, or list the axes")
        given = axes.values() if isinstance(axes, Mapping) else -1 if shape is None else shape
        sizes = list(given) if isinstance(given, Iterable) else [given] * len(names)
        if len(sizes) != len(names) or not all(_is_at_least(n, 1) or n == -1 for n in sizes):
            raise option_error(f"{given!r} are not sizes for {names}", "give one each, or -1")
        ranks = _checked_ranks(devices, sizes)
        spare, rest = divmod(len(ranks), math.prod(n for n in sizes if n != -1))
        if rest or (spare != 1 and -1 not in sizes):
            message = f"{len(ranks)} devices do not fill a mesh of {sizes}"
            raise topology_error(message, "the sizes must multiply to the number of devices")
        free = iter(_balanced_factors(spare, sizes.count(-1)))
        filled = tuple(next(free) if n == -1 else int(n) for n in sizes)
        line = f"{os.path.basename(call_site().file)}:{call_site().line}"
        _declarations[line] += 1
        super().__init__(names, filled, ranks, f"mesh {_declarations[line]} of {line}")
        _newest[:] = [self]

    def size(self, axis: MeshAxes = None) -> int:
        """Returns how many ranks are running along an axis, or in all. A plain process has one."""
        return len(self._peers(axis))

    def index(self, axis: MeshAxes = None) -> int:
        """Returns this rank's position along an axis, or among all the ranks."""
        return self._peers(axis).index(launch().rank)

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])


def current_mesh(given: object = None) -> Mesh | None:
    """Returns the given mesh, or else that of the innermost `with` block, or else the newest."""
    if given is not None and not isinstance(given, Mesh):
        raise option_error(f"a {type(given).__name__} is not a mesh", "make one with dist.Mesh")
    return given or next(iter((*_ENTERED.get()[::-1], *_newest)), None)


def required_mesh(given: object = None) -> Mesh:
    if (mesh := current_mesh(given)) is None:
        raise option_error("no mesh has been declared", "make one with dist.Mesh")
    return mesh
