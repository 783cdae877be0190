"""Operators through which ranks exchange whole buffers. The host calls them, between kernels.

Other ranks wait for each one, so none is ever dropped, merged or moved.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tvm import relax

from tessera_tvm.ir import builder, ops
from tessera_tvm.ir.graph import dims, op_name, operands
from tessera_tvm.ir.types import Dim, Value, as_expr, nbytes, tensor_type, type_shape
from tessera_tvm.runtime.collectives import KINDS


class Group(NamedTuple):
    """Who takes part in a collective, and why."""

    ranks: tuple[int, ...]
    rank: int  # whose program this is
    world: int
    reason: str
    tag: str = ""  # whatever else all of them must agree on

    @property
    def position(self) -> int:
        return self.ranks.index(self.rank)


def _type(call: Any) -> Any:
    return tensor_type(dims(call.args[-3].values), str(call.attrs["dtype"]))


_MAKERS = {kind: ops.define(kind, _type) for kind in KINDS}


def collective(
    kind: str,
    x: Value | None,
    shape: Sequence[Dim],
    dtype: str,
    group: Group,
    agreed: Sequence[Dim],
    splits: Sequence[Dim] = (),
    **attrs: Any,
) -> Value:
    """A result of `shape`. All ranks must give the same `agreed` shape, which errors show.

    | kind             | the operand                   | the result                         |
    |------------------|-------------------------------|------------------------------------|
    | `all_reduce`     |                               | all of them, combined by `op`      |
    | `all_gather`     |                               | each rank's in turn                |
    | `reduce_scatter` | an equal part for each rank   | this rank's parts, combined by `op` |
    | `all_to_all`     | a part for each rank          | a part from each rank              |
    | `broadcast`      | None, except at the `root`    | the root's; at the root, nothing   |

    The `splits` of `all_to_all` count the elements sent to each rank, then those from each.
    """
    sizes = (relax.ShapeExpr([as_expr(n) for n in each]) for each in (shape, agreed, splits))
    attrs |= group._asdict() | {"ranks": list(group.ranks), "dtype": dtype}
    given = [] if x is None else [builder.emit(x)]
    number = len(builder.current().producers)  # keeps equal calls apart
    return builder.emit(_MAKERS[kind](*given, *sizes, number=number, **attrs))


def kind_of(call: Any) -> str:
    return op_name(call).removeprefix("tessera.")


def group_of(call: Any) -> Group:
    attrs = call.attrs
    ranks = tuple(map(int, attrs["ranks"]))
    words = str(attrs["reason"]), str(attrs["tag"])
    return Group(ranks, int(attrs["rank"]), int(attrs["world"]), *words)


def buffer_bytes(call: Any) -> tuple[Dim, Dim]:
    """Of the operand, and of the result."""
    given, made = (
        [nbytes(type_shape(x.ty), str(x.ty.dtype)) for x in side]
        for side in (operands(call), [call])
    )
    return sum(given), made[0]


def payload(call: Any) -> Dim:
    """The bytes of the larger buffer."""
    given, made = buffer_bytes(call)
    is_root = kind_of(call) == "broadcast" and len(call.args) > 3
    return given if is_root or kind_of(call) in ("reduce_scatter", "all_to_all") else made
