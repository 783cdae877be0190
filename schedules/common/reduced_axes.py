"""Views the operand of a reduction as three axes, whichever of its own axes are reduced."""

import itertools
from collections.abc import Collection, Sequence

from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.types import Dim, Shape, Value, is_one, numel, type_shape
from tessera_tvm.schedules.common import elementwise
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common.index import Coord, Index

Run = tuple[bool, list[int]]  # whether some adjacent axes are reduced, and those axes


class Axes:
    """A tensor as `groups` of `steps` rows, each of `width` contiguous elements.

    The steps are always reduced, and the groups never. If `along` is true a row is reduced too, so
    a group has one result. Otherwise it has one for each column. With `merges`, a row spans all the
    last axes that are treated alike, and without it only one.
    """

    def __init__(self, shape: Shape, reduced: Collection[int], merges: bool = True) -> None:
        real = (axis for axis, size in enumerate(shape) if not is_one(size))
        runs = [(x, list(run)) for x, run in itertools.groupby(real, lambda axis: axis in reduced)]
        self.along, last = runs.pop() if runs else (True, [])
        if not merges and len(last) > 1:
            runs.append((self.along, last[:-1]))
            last = last[-1:]
        self.shape, self.row_axes = shape, last
        self._outer: list[Run] = runs
        self.groups, self.steps = (numel(self._outer_sizes(x)) for x in (False, True))
        self.width = self._size(last)
        self.terms = ix.mul(self.steps, self.width) if self.along else self.steps  # of one result

    def _size(self, axes: Sequence[int]) -> Dim:
        return numel(self.shape[axis] for axis in axes)

    def _outer_sizes(self, reduced: bool) -> list[Dim]:
        return [self._size(axes) for kind, axes in self._outer if kind == reduced]

    def index(self, group: Dim, step: Dim, column: Coord) -> Index:
        """Returns the index of an element of the tensor."""
        outer = [
            iter(ix.unravel(n, self._outer_sizes(x))) for n, x in ((group, False), (step, True))
        ]
        places = [*(next(outer[kind]) for kind, _ in self._outer), column]
        runs = [*(axes for _, axes in self._outer), self.row_axes]
        coords: list[Coord] = [0] * len(self.shape)
        for place, axes in zip(places, runs, strict=True):
            parts = ix.unravel(place, [self.shape[axis] for axis in axes])
            for axis, coord in zip(axes, parts, strict=True):
                coords[axis] = coord
        at = Index(self.shape, coords, ix.ravel(places, [self._size(axes) for axes in runs]))
        at.tail = (len(self.shape) - min(self.row_axes, default=len(self.shape)), column)
        return at

    def result_index(self, shape: Shape, group: Dim, column: Coord) -> Index:
        """Returns the index of one column's result, in a result of `shape`."""
        real = [axis for axis, size in enumerate(shape) if not is_one(size)]
        return Index.in_row(shape, group, column, len(shape) - real[-len(self.row_axes)])


def is_flat(graph: Graph, value: Value, axes: Sequence[int]) -> bool:
    """Tells whether a kernel can read `value` in vectors that run across several `axes`.

    It can if `value` is computed elementwise, from tensors that have all of those axes or none.
    The axes count from the end, so they are negative.
    """
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        shape, call = type_shape(value.ty), graph.values.get(value)
        has = {-axis <= len(shape) and not is_one(shape[axis]) for axis in axes}
        if value in seen or True not in has:
            continue
        if False in has or (call is not None and op_name(call) not in elementwise.OPERATORS):
            return False
        seen.add(value)
        pending.extend(() if call is None else call.args)
    return True
