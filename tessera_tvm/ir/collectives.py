"""The collective operators, through which ranks exchange whole buffers.

The host function calls them between kernels. Other ranks wait for each call, so no pass may drop,
merge or reorder one.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tvm import ir, relax

from tessera_tvm.ir import builder, ops
from tessera_tvm.ir.graph import dims, op_name, operands
from tessera_tvm.ir.types import Dim, Value, as_expr, tensor_type, type_nbytes
from tessera_tvm.runtime.collectives import KINDS


class Group(NamedTuple):
    """The ranks that take part in a collective, and the reason for it."""

    ranks: tuple[int, ...]
    rank: int  # the rank that this program is compiled for
    world: int
    reason: str
    tag: str = ""  # anything else that the desync check should compare between the ranks

    @property
    def position(self) -> int:
        return self.ranks.index(self.rank)


def _result_type(call: ir.Call) -> relax.TensorType:
    return tensor_type(dims(call.args[-3].values), str(call.attrs["dtype"]))


_OPERATORS = {kind: ops.Operator(kind, _result_type) for kind in KINDS}


def collective(
    kind: str,
    x: Value | None,
    shape: Sequence[Dim],
    dtype: str,
    group: Group,
    checked_shape: Sequence[Dim],
    splits: Sequence[Dim] = (),
    **attrs: object,
) -> Value:
    """Emits a collective whose result has `shape`.

    Every rank must pass the same `checked_shape`. The desync check compares it, and errors show it.

    | kind             | operand                     | result                              |
    |------------------|-----------------------------|-------------------------------------|
    | `all_reduce`     | this rank's term            | all terms, combined by `op`         |
    | `all_gather`     | this rank's part            | every rank's part, in rank order    |
    | `reduce_scatter` | an equal part for each rank | this rank's parts, combined by `op` |
    | `all_to_all`     | a part for each rank        | a part from each rank               |
    | `broadcast`      | None, except at the `root`  | the root's operand; empty at `root` |

    For `all_to_all`, `splits` counts the elements sent to each rank, then those received from each.
    """
    sizes = (relax.ShapeExpr(list(map(as_expr, x))) for x in (shape, checked_shape, splits))
    attrs |= group._asdict() | {"ranks": list(group.ranks), "dtype": dtype}
    given = [] if x is None else [builder.emit(x)]
    number = len(builder.current().producers)  # stops equal calls from being merged
    return builder.emit(_OPERATORS[kind](*given, *sizes, number=number, **attrs))


def kind_of(call: ir.Call) -> str:
    return op_name(call).removeprefix("tessera.")


def group_of(call: ir.Call) -> Group:
    attrs = call.attrs
    ranks = tuple(map(int, attrs["ranks"]))
    texts = str(attrs["reason"]), str(attrs["tag"])
    return Group(ranks, int(attrs["rank"]), int(attrs["world"]), *texts)


def buffer_bytes(call: ir.Call) -> tuple[Dim, Dim]:
    """Returns the sizes in bytes of a collective's operand and of its result."""
    return sum(type_nbytes(x.ty) for x in operands(call)), type_nbytes(call.ty)


def payload(call: ir.Call) -> Dim:
    """Returns the size in bytes of the larger of a collective's two buffers."""
    sent, received = buffer_bytes(call)
    is_root = kind_of(call) == "broadcast" and len(call.args) > 3
    return sent if is_root or kind_of(call) in ("reduce_scatter", "all_to_all") else received
