"""Rearranges data movement and pools, once layouts are settled, so that they touch less memory."""

from functools import reduce

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir.builder import dtype, producer, rank, shape
from tessera_tvm.ir.graph import dims, op_name, permutation, with_args
from tessera_tvm.ir.types import Value, is_empty, is_float, is_static, matching_axes, numel
from tessera_tvm.ir.windows import POOLS
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.dispatch import family_of
from tessera_tvm.schedules.families.direct import operators as direct
from tessera_tvm.schedules.families.pool import pool_by_lines
from tessera_tvm.schedules.families.winograd import operators as winograd
from tessera_tvm.schedules.plan import typical

_READ_PATCHES = (*direct.NAMES, winograd.FUSED.name)
_MIN_JOINED = 8  # the fewest contiguous elements of a part that is read in place
_MAX_JOINED = 4  # each part adds a branch to the code that reads it


@rule("nn.pad")
def pad_parts(call: ir.Call) -> Value | None:
    """Pads each part of a concatenation on its way in, which saves a copy of the whole."""
    joined = producer(call.args[0], "concat")
    if joined is None or not rewriter().used_once(call.args[0]):
        return None
    axis = (joined.attrs.axis or 0) % rank(call)
    if any(dims(call.attrs.pad_width)[2 * axis : 2 * axis + 2]):
        return None
    return R.concat([with_args(call, part) for part in joined.args[0].fields], axis)


@rule("permute_dims")
def permute_before_merging(call: ir.Call) -> Value | None:
    """Moves a transpose before a reshape that merges a view's axes, so no index is divided."""
    merged = producer(call.args[0], "reshape")
    if merged is None or producer(merged.args[0], "permute_dims", "broadcast_to") is None:
        return None
    source = merged.args[0]
    runs = matching_axes(shape(merged), shape(source))
    if is_empty(shape(source)) or [x.stop - x.start for x, _ in runs] != [1] * rank(merged):
        return None
    axes = [n for axis in permutation(call) for n in range(rank(source))[runs[axis][1]]]
    return R.reshape(R.permute_dims(source, axes), shape(call))


def _in_place(value: Value) -> Value | None:
    """Returns a concatenation as `JOIN`s, which its one user computes as it reads them."""
    joined = producer(value, "concat")
    if joined is None or not rewriter().used_once(value) or not is_float(dtype(value)):
        return None
    parts, axis = list(joined.args[0].fields), (joined.attrs.axis or 0) % rank(joined)
    if len(parts) > _MAX_JOINED or any(is_empty(shape(part)) for part in parts):
        return None
    narrow = (typical(numel(shape(part)[axis:])) < _MIN_JOINED for part in parts)
    if any(narrow) or any(producer(part, "permute_dims") is not None for part in parts):
        return None  # those are faster with the loops of a copy of their own
    return reduce(lambda a, b: movement.JOIN(a, b, axis=axis), parts)


@rule(*_READ_PATCHES)
def convolve_parts(call: ir.Call) -> Value | None:
    """Lets a convolution that copies its image into a patch read a concatenation in place."""
    image = _in_place(call.args[0])
    return None if image is None else with_args(call, image, *call.args[1:])


@rule("concat")
def concat_parts(call: ir.Call) -> Value | None:
    """Copies the parts of a nested concatenation straight to their final places, on a CPU."""
    parts = list(call.args[0].fields)
    if not isinstance(context().target, CpuTarget) or not is_static(shape(call)):
        return None
    joins = list(map(_in_place, parts))
    if all(join is None for join in joins):
        return None
    pairs = zip(parts, joins, strict=True)
    return R.concat([part if join is None else join for part, join in pairs], call.attrs.axis)


@rule(*POOLS)
def separate_pool(call: ir.Call) -> Value | None:
    """Pools down the rows and then along them, on a CPU."""
    target, is_max = context().target, "max" in op_name(call)
    if (
        not isinstance(target, CpuTarget)
        or family_of(call, target) is None
        or is_empty(shape(call))
    ):
        return None
    if target.strict or dtype(call) == "bool" or not (is_max or is_float(dtype(call))):
        return None  # under strict numerics, taps are combined in a GPU's order
    return pool_by_lines(call, is_max)
