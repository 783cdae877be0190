"""A grid of ranks with named axes."""

from __future__ import annotations

import math
import numbers
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, Self

import sympy

from tessera_tvm.base.errors import DistributedError
from tessera_tvm.lang.scope import choice, here, wrong_option
from tessera_tvm.runtime.comm.launch import launch
from tessera_tvm.runtime.comm.world import WORLD

Point = tuple[int, ...]  # an index along each axis

_ENTERED: ContextVar[tuple[Mesh, ...]] = ContextVar("meshes", default=())
_newest: list[Mesh] = []
_declared: Counter[str] = Counter()


def _balanced(total: int, count: int) -> list[int]:
    sizes = [1] * count
    for factor in reversed(sympy.factorint(total, multiple=True)):
        sizes[sizes.index(min(sizes))] *= int(factor)
    return sorted(sizes, reverse=True)


def _is_whole(number: Any, least: int) -> bool:
    return isinstance(number, numbers.Integral) and int(number) >= least


def _ranks(devices: Any, sizes: Sequence[int]) -> tuple[int, ...]:
    if devices is None:
        devices = launch().size if -1 in sizes else math.prod(sizes)
    listed = range(devices) if _is_whole(devices, 1) else devices
    ranks = list(listed) if isinstance(listed, Iterable) else []
    if not ranks or not all(_is_whole(x, 0) for x in ranks) or len(set(ranks)) < len(ranks):
        raise wrong_option(f"{devices!r} are not the devices of a mesh", "list each rank once")
    return tuple(map(int, ranks))


class Mesh:
    """The ranks `devices`, by default all, laid out along `axes` with the last varying fastest.

    `axes` are names, or a dict from names to sizes; `shape` also gives the sizes. Those that are
    missing or -1 share the remaining devices as evenly as they can.
    """

    def __init__(self, axes: Any, devices: Any = None, shape: Sequence[int] | None = None) -> None:
        names = tuple(axes) if isinstance(axes, Iterable) and not isinstance(axes, str) else (axes,)
        if not names or not all(isinstance(x, str) for x in names) or len(set(names)) < len(names):
            raise wrong_option(f"{axes!r} are not the axes of a mesh", "give distinct names")
        if isinstance(axes, Mapping) and shape is not None:
            raise wrong_option(
                "the sizes of a mesh are given twice", "drop shape, or list the axes"
            )
        given = axes.values() if isinstance(axes, Mapping) else shape
        sizes = (
            list(given)
            if isinstance(given, Iterable)
            else [-1 if given is None else given] * len(names)
        )
        if len(sizes) != len(names) or not all(_is_whole(n, 1) or n == -1 for n in sizes):
            raise wrong_option(f"{given!r} are not sizes for {names}", "give one each, or -1")
        self.axes, self.devices = names, _ranks(devices, sizes)
        spare, rest = divmod(len(self.devices), math.prod(n for n in sizes if n != -1))
        if rest or (spare != 1 and -1 not in sizes):
            message = f"{len(self.devices)} devices do not fill a mesh of {sizes}"
            raise topology_error(message, "the sizes must multiply to the number of devices")
        free = iter(_balanced(spare, sizes.count(-1)))
        self._sizes = tuple(next(free) if n == -1 else int(n) for n in sizes)
        self._key = self.axes, self._sizes, self.devices
        self._hash = hash(self._key)
        line = f"{os.path.basename(here().file)}:{here().line}"
        _declared[line] += 1
        self._unchecked = f"mesh {_declared[line]} of {line}"
        _newest[:] = [self]

    @property
    def shape(self) -> dict[str, int]:
        """As it was declared."""
        return dict(zip(self.axes, self._sizes, strict=True))

    def size(self, axis: str | Sequence[str] | None = None) -> int:
        """How many ranks are running along an axis, or along all. In a plain process, one."""
        return len(self._peers(axis))

    def index(self, axis: str | Sequence[str] | None = None) -> int:
        """Which of those this rank is."""
        return self._peers(axis).index(launch().rank)

    def __enter__(self) -> Self:
        _ENTERED.set((*_ENTERED.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _ENTERED.set(_ENTERED.get()[:-1])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        is_usual = self.devices == tuple(range(len(self.devices)))
        return f"Mesh({self.shape}{f', devices={list(self.devices)}' * (not is_usual)})"

    def _axis(self, name: Any) -> int:
        return self.axes.index(choice("mesh axis", name, self.axes))

    def _axes(self, names: Any) -> tuple[int, ...]:
        listed = (
            self.axes if names is None else names if isinstance(names, tuple | list) else [names]
        )
        if len(set(found := tuple(map(self._axis, listed)))) < len(found):
            raise wrong_option(f"the mesh axes {names} repeat", "give each once")
        return found

    def _point(self, rank: int) -> Point:
        position = self.devices.index(rank)
        return tuple(
            position // math.prod(self._sizes[n + 1 :]) % size for n, size in enumerate(self._sizes)
        )

    def _rank(self, point: Point) -> int:
        return self.devices[sum(at * math.prod(self._sizes[n + 1 :]) for n, at in enumerate(point))]

    def _line(self, point: Point, axis: int) -> list[Point]:
        return [(*point[:axis], n, *point[axis + 1 :]) for n in range(self._sizes[axis])]

    def _peers(self, names: Any) -> tuple[int, ...]:
        axes, point = self._axes(names), self._own_point()
        if point is None:
            return (0,)
        points = [point]
        for axis in axes:
            points = [x for each in points for x in self._line(each, axis)]
        return tuple(map(self._rank, points))

    @property
    def _is_live(self) -> bool:
        """Whether its ranks are this job's processes."""
        me = launch()
        return me.is_launched and len(self.devices) == me.size == max(self.devices) + 1

    def _own_point(self) -> Point | None:
        """None in a plain process, which stands in for the whole mesh."""
        if not (me := launch()).is_launched or len(self.devices) == me.size == 1:
            return None
        if not self._is_live:
            if me.size > 1:
                WORLD.connect()  # in case it is the size of the world that is wrong
            message = f"rank {me.rank}: {self} cannot run on the {me.size} ranks of this job"
            raise topology_error(message, "give the mesh one device for each process")
        return self._point(me.rank)

    def _check_agreed(self) -> None:
        if self._unchecked and self._own_point() is not None:
            try:
                WORLD.agree(self._unchecked, repr(self), "E_TOPOLOGY")
            except DistributedError as error:
                error.place(here().location())
                raise
            self._unchecked = ""


def topology_error(message: str, hint: str) -> DistributedError:
    return DistributedError(message, code="E_TOPOLOGY", where=here().location(), hints=hint)


def current(given: Any = None) -> Mesh | None:
    """The one that is given, or else the innermost `with` block's, or else the newest."""
    if given is not None and not isinstance(given, Mesh):
        raise wrong_option(f"a {type(given).__name__} is not a mesh", "make one with dist.Mesh")
    return given or next(iter((*_ENTERED.get()[::-1], *_newest)), None)


def required(given: Any = None) -> Mesh:
    if (mesh := current(given)) is None:
        raise wrong_option("no mesh has been declared", "make one with dist.Mesh")
    return mesh
