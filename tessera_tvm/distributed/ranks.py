"""Functions for the job's ranks as a whole: joining, counting and synchronizing them."""

import numbers

from tessera_tvm.base.modes import NUMERICS, Choice
from tessera_tvm.distributed.grid import MeshAxes, at_call_site
from tessera_tvm.distributed.mesh import Mesh, current_mesh, required_mesh
from tessera_tvm.lang import evaluation
from tessera_tvm.lang.errors import option_error
from tessera_tvm.lang.scope import call_site
from tessera_tvm.runtime.comm import collectives
from tessera_tvm.runtime.comm.launch import launch
from tessera_tvm.runtime.comm.world import WORLD


def init(timeout: float | None = None) -> None:
    """Connects to the other ranks at once, which the first collective would otherwise do.

    Afterwards, a wait for another rank ends in an error within `timeout` seconds.
    """
    if timeout is not None:
        if not isinstance(timeout, numbers.Real) or not 1 <= float(timeout) < 1e7:
            raise option_error(f"the timeout cannot be {timeout!r}", "give seconds, 1 or more")
        WORLD.timeout = float(timeout)
    if world_size() > 1:
        with at_call_site(), WORLD.lock:
            WORLD.connect()


def rank() -> int:
    with at_call_site():
        return launch().rank


def world_size() -> int:
    with at_call_site():
        return launch().size


def barrier(axis: MeshAxes = None, *, mesh: Mesh | None = None) -> None:
    """Waits for every rank, or for those along an axis of the mesh."""
    is_all = mesh is None and (axis is None or (world_size() == 1 and current_mesh() is None))
    with at_call_site():
        ranks = tuple(range(world_size())) if is_all else required_mesh(mesh)._peers(axis)
        evaluation.evaluate((), with_collectives=True)
        if len(ranks) > 1:
            collectives.barrier(ranks, str(call_site().location()).rpartition("/")[2])


def deterministic() -> Choice:
    """Makes reductions combine the ranks in order, from now on or within a `with` block.

    This is `numerics.profile("deterministic")`, unless the profile is already stricter.
    """
    return Choice(NUMERICS, max(NUMERICS.get(), "deterministic", key=NUMERICS.values.index))
