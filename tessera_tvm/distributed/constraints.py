"""Sharding constraints for a single axis of the mesh."""

from dataclasses import replace

from tessera_tvm.distributed.grid import Grid
from tessera_tvm.distributed.sharding import Sharding
from tessera_tvm.lang.operators import Spec
from tessera_tvm.lang.primitives import sharding_constraint


def along_axis(
    spec: Spec, own: Sharding, mesh: Grid, axis: int, dim: int | None, stage: int | None, **_: str
) -> Sharding:
    """Along one mesh axis, splits `dim`, or moves the tensor to `stage`, or else replicates it."""
    rest = own.reduced.without(axis)
    if dim is not None:
        return rest.split_evenly(spec.shape, dim, axis)
    return rest.with_stage(axis, stage if mesh._sizes[axis] > 1 else None)


ALONG_AXIS = sharding_constraint(along_axis)
# A collective that the user wrote makes the ranks synchronize, even if no data has to move.
USER_COLLECTIVE = replace(ALONG_AXIS, takes_fp8=False)
