"""Maps coordinates in the border of a padded axis to the elements that they repeat."""

from tvm import tirx

from tessera_tvm.ir.types import Dim, as_dim
from tessera_tvm.schedules.common import index as ix
from tessera_tvm.schedules.common import vector as vec
from tessera_tvm.schedules.common.index import Coord


def wrapped_once(at: Coord, size: Dim) -> Dim:
    """Moves a coordinate that is outside an axis by the axis's size, towards the axis."""
    if isinstance(at, int) and isinstance(size, int):
        return at + size * ((at < 0) - (at >= size))
    here, length = ix.expr(at), ix.expr(size)
    past = vec.select(here >= length, here - length, here)
    return as_dim(vec.select(here < ix.expr(0), here + length, past))


def repeated(mode: str, at: Coord, size: Dim, reach: int) -> Coord:
    """Returns the coordinate that `nn.pad` reads for one that is up to `reach` outside its axis."""
    if mode == "circular":
        far = ix.mod(ix.add(at, ix.mul(size, reach)), ix.max(size, 1))
        return _unless_short(wrapped_once(at, size), far, size, reach)
    if mode == "reflect":
        period, distance = ix.max(2 * size - 2, 1), ix.max(at, ix.mul(at, -1))
        near, far = (ix.min(x, period - x) for x in (distance, ix.mod(distance, period)))
        return _unless_short(near, far, size, reach)
    return ix.clamp(at, size)


def _unless_short(near: Coord, far: Coord, size: Dim, reach: int) -> Coord:
    """Takes `far`, which costs a division, only if the border may repeat the whole axis."""
    if isinstance(size, int):
        return near if reach < size else far
    return tirx.if_then_else(size > reach, ix.expr(near), ix.expr(far))
