"""The geometry of a mesh: which rank is at which point. `mesh.py` builds the user's class on it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tessera_tvm.base.errors import DistributedError
from tessera_tvm.lang.errors import one_of, option_error
from tessera_tvm.lang.partitioning import Partitioner
from tessera_tvm.lang.scope import call_site
from tessera_tvm.runtime.comm.launch import launch
from tessera_tvm.runtime.comm.world import WORLD

Point = tuple[int, ...]  # an index along each axis of a mesh
MeshAxes = str | Sequence[str] | None  # None means all the axes


class Grid:
    """Ranks laid out along named axes. Members with an underscore are for this package's use."""

    _partitioner: Partitioner

    def __init__(self, axes: tuple[str, ...], sizes: Point, devices: Point, label: str) -> None:
        self.axes, self.devices, self._sizes = axes, devices, sizes
        self._key = axes, sizes, devices
        self._hash = hash(self._key)
        self._unchecked = label  # names the declaration, until the ranks have compared theirs

    @property
    def shape(self) -> dict[str, int]:
        """Returns the declared size of each axis, even in a plain process."""
        return dict(zip(self.axes, self._sizes, strict=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and self._key == other._key

    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        is_default = self.devices == tuple(range(len(self.devices)))
        return f"Mesh({self.shape}{f', devices={list(self.devices)}' * (not is_default)})"

    def _axis(self, name: object) -> int:
        return self.axes.index(one_of("mesh axis", name, self.axes))

    def _axes(self, names: MeshAxes) -> tuple[int, ...]:
        names = self.axes if names is None else names
        found = tuple(map(self._axis, names if isinstance(names, tuple | list) else [names]))
        if len(set(found)) < len(found):
            raise option_error(f"the mesh axes {names} repeat", "give each once")
        return found

    def _point(self, rank: int) -> Point:
        position, sizes = self.devices.index(rank), self._sizes
        return tuple(position // math.prod(sizes[n + 1 :]) % size for n, size in enumerate(sizes))

    def _rank(self, point: Point) -> int:
        return self.devices[sum(at * math.prod(self._sizes[n + 1 :]) for n, at in enumerate(point))]

    def _line(self, point: Point, axis: int) -> list[Point]:
        """Returns the points that differ from `point` only along one axis, itself included."""
        return [(*point[:axis], n, *point[axis + 1 :]) for n in range(self._sizes[axis])]

    def _peers(self, names: MeshAxes) -> tuple[int, ...]:
        """Returns the running ranks that differ from this one only along the named axes."""
        axes, point = self._axes(names), self._own_point()
        if point is None:
            return (0,)
        points = [point]
        for axis in axes:
            points = [x for each in points for x in self._line(each, axis)]
        return tuple(map(self._rank, points))

    @property
    def _is_live(self) -> bool:
        """Tells whether the mesh's ranks are the processes of the running job."""
        me = launch()
        return me.is_launched and len(self.devices) == me.size == max(self.devices) + 1

    def _own_point(self) -> Point | None:
        """Returns this rank's point, or None in a plain process, which acts as the whole mesh."""
        if not (me := launch()).is_launched or len(self.devices) == me.size == 1:
            return None
        if not self._is_live:
            if me.size > 1:
                WORLD.connect()  # gives a better error if it is WORLD_SIZE that is wrong
            message = f"rank {me.rank}: {self} cannot run on the {me.size} ranks of this job"
            raise topology_error(message, "give the mesh one device for each process")
        return self._point(me.rank)

    def _live_point(self) -> Point | None:
        """Works as `_own_point`, but returns None for a mesh that does not fit the job."""
        return self._own_point() if self._is_live else None

    def _check_agreed(self) -> None:
        """Raises if another rank declared a different mesh at the same line."""
        if self._unchecked and self._own_point() is not None:
            with at_call_site():
                WORLD.agree(self._unchecked, repr(self), "E_TOPOLOGY")
            self._unchecked = ""


def topology_error(message: str, hint: str) -> DistributedError:
    return DistributedError(message, code="E_TOPOLOGY", where=call_site().location(), hints=hint)


@contextmanager
def at_call_site() -> Iterator[None]:
    """Gives an error from the transport the user's current line."""
    try:
        yield
    except DistributedError as error:
        error.place(call_site().location())
        raise
