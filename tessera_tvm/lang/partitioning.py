"""The extension point through which a mesh takes over the tapes that have distributed tensors.

Every mesh carries a `Partitioner`, so the language never imports `tessera_tvm.distributed`.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Protocol

from tessera_tvm.base.scopes import scoped
from tessera_tvm.compiler.program import Program
from tessera_tvm.lang import programs
from tessera_tvm.lang.nodes import Device, Node
from tessera_tvm.lang.operators import Tape
from tessera_tvm.lang.sharded import Mesh, Sharded, Sharding, Value
from tessera_tvm.lang.tape import merge_equal_steps, pending_tape
from tessera_tvm.runtime.comm.desync import Fingerprint, checked_run
from tessera_tvm.runtime.signature import Share

PLANS: ContextVar[list[object] | None] = ContextVar("plans", default=None)


class Partitioner(Protocol):
    """Turns a tape on whole tensors into one rank's tape on shards."""

    def sharding_of(self, node: Node) -> Sharding:
        """Returns the sharding that a node has or will have, and computes no value."""

    def replicated_like(self, node: Node) -> Sharding:
        """Returns the sharding that gives every rank the whole of a node's value."""

    def localize(self, tape: Tape, inputs: Sequence[Node]) -> Tape:
        """Returns the tape that this rank computes."""

    def run(
        self, tape: Tape, values: Sequence[Value], device: Device, numerics: str
    ) -> Sequence[Sharded]:
        """Runs this rank's part of a tape, together with the other ranks."""

    def export(
        self,
        tape: Tape,
        inputs: Sequence[Node],
        arguments: int,
        state: Sequence[Node],
        values: dict[Node, Value],
        updates: Mapping[Node, int],
    ) -> tuple[Tape, Share | None]:
        """Returns this rank's tape for `tessera.compile`, and what each call must check.

        The first `arguments` of the inputs are not weights. `values` holds the weights and the
        initial `state`, which this may shard. `updates` maps assigned inputs to output numbers.
        """


def partitioner_of(mesh: Mesh) -> Partitioner:
    return mesh._partitioner


def partitioner_for(tape: Tape, meshes: Iterable[Mesh | None]) -> Partitioner | None:
    """Returns None unless the tape shards a tensor, or one of its inputs is on a mesh."""
    mesh = next(filter(None, meshes), None) or tape.mesh
    return partitioner_of(mesh) if mesh else None


def plan_only() -> AbstractContextManager[list[object] | None]:
    """Builds programs for inspection, on each mesh as it was declared, and collects their plans."""
    return scoped(PLANS, [])


def is_plan_only() -> bool:
    return PLANS.get() is not None


def without_repeated_collectives(tape: Tape) -> Tape:
    """Merges the collectives that a gradient repeats, since the compiler never merges any."""
    return merge_equal_steps(tape) if tape.communicates else tape


def run(tape: Tape, values: Sequence[Value], device: Device, numerics: str) -> Sequence[Value]:
    """Runs a tape that may involve other ranks. On a mesh, every result is `Sharded`."""
    meshes = (x.sharding.mesh for x in values if isinstance(x, Sharded))
    if partitioner := partitioner_for(tape, meshes):
        return partitioner.run(tape, values, device, numerics)
    tape = without_repeated_collectives(tape)
    with checked_run(Fingerprint()):
        return programs.run(tape, values, device, numerics)


def pending_program(node: Node) -> Program:
    """Returns this rank's program that computes a node from the values that already exist."""
    tape, inputs = pending_tape(node)
    if partitioner := partitioner_for(tape, (x.mesh for x in inputs)):
        return programs.program_of(partitioner.localize(tape, inputs))
    return programs.program_of(without_repeated_collectives(tape))
