"""The collectives that users call, along axes of a mesh.

They combine *parts*: each rank's own plain tensor, or the shards of a distributed tensor. On plain
tensors they are operators of their own, and on distributed ones they become sharding constraints.
Each is `deferred`, so that the operators inside it compile as one program.
"""

from typing import NamedTuple

from tessera_tvm.distributed.constraints import USER_COLLECTIVE
from tessera_tvm.distributed.grid import MeshAxes, topology_error
from tessera_tvm.distributed.mesh import Mesh, current_mesh
from tessera_tvm.distributed.partitioner import sharding_of
from tessera_tvm.frontends.ops import collectives, shapes
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.ir import builder
from tessera_tvm.ir.collectives import Group
from tessera_tvm.ir.types import Value
from tessera_tvm.lang import primitives
from tessera_tvm.lang.calls import CURRENT_CALL
from tessera_tvm.lang.errors import one_of, option_error, shape_error
from tessera_tvm.lang.operands import as_tensor, axis_of, dtype_of, operator, widen
from tessera_tvm.lang.operators import Definition, Op, Spec
from tessera_tvm.lang.ops import reductions
from tessera_tvm.lang.scope import deferred
from tessera_tvm.lang.tensors import Tensor, TensorLike, apply, cast
from tessera_tvm.runtime.comm.launch import launch

_REDUCTIONS = ("sum", "mean", "max", "min", "prod")
_TRANSPOSES = {"all_gather": "reduce_scatter", "broadcast": "reduce"}
_TRANSPOSES |= {theirs: ours for ours, theirs in _TRANSPOSES.items()}


def _infer(x: Spec, group: Group, split: int | None, join: int | None, **_: object) -> Spec:
    shape, count = list(x.shape), len(group.ranks)
    if split is not None:
        shape[split] //= count
    if join is not None:
        shape[join] *= count
    return Spec(x.dtype, tuple(shape))


def _emit(x: Value, kind: str, group: Group, split: int, join: int, root: int) -> Value:
    """Emits a collective. `split` and `join` are tensor axes, or None if its kind has none."""
    if isinstance(x, Complex):
        return x.map(lambda part: _emit(part, kind, group, split, join, root))
    sizes, count = builder.shape(x), len(group.ranks)
    lengths = [] if split is None else [sizes[split] // count] * count
    if kind == "all_gather":
        return collectives.all_gather(x, group, join)
    if kind == "reduce_scatter":
        return collectives.reduce_scatter(x, group, split, lengths)
    if kind == "all_to_all":
        arriving = lengths if split == join else [sizes[join]] * count
        return collectives.all_to_all(x, group, split, lengths, join, arriving, sizes)
    if kind == "broadcast":
        return collectives.broadcast(x, group, root, sizes, builder.dtype(x))
    total = collectives.all_reduce(x, group)
    is_kept = kind == "all_reduce" or group.position == root  # "reduce" sums to the root alone
    return total if is_kept else shapes.full(sizes, 0, builder.dtype(x))


def _transpose(op: Op) -> tuple[Definition, dict[str, object]]:
    """Returns the collective that gives the gradient of the sum of all the ranks' losses."""
    kind, group, split, join, root = op.parameters.values()
    kind = _TRANSPOSES.get(kind, kind)
    group = group._replace(reason=f"the gradient of {group.reason}")
    parameters = {"kind": kind, "group": group, "split": join, "join": split, "root": root}
    return _DEFINITIONS[kind], parameters


_DEFINITIONS = {
    kind: Definition(_emit, kind, _infer, transpose=_transpose, communicates=True)
    for kind in (*_TRANSPOSES, "all_reduce", "all_to_all")
}


class _Peers(NamedTuple):
    """The ranks that take part in the user's call of `op.<name>`."""

    name: str
    mesh: Mesh | None
    axis: MeshAxes
    ranks: tuple[int, ...]

    @property
    def axes(self) -> tuple[int, ...]:
        return self.mesh._axes(self.axis) if self.mesh else ()

    def exchange(
        self, kind: str, x: Tensor, split: int | None = None, join: int | None = None, root: int = 0
    ) -> Tensor:
        """Applies a collective to a plain tensor."""
        count, me = len(self.ranks), launch()
        if split is not None and (type(x.shape[split]) is not int or x.shape[split] % count):
            message = f"axis {split} of {x._node.spec} does not divide between {count} ranks"
            raise shape_error(message, "pad it, or use dist.shard, whose shards may be unequal")
        if count == 1:
            return apply(primitives.identity, x)
        tag = [self.name] * (self.name != kind)
        tag += (f"{word} {n}" for word, n in (("split", split), ("join", join)) if n is not None)
        if call := CURRENT_CALL.get():  # tells equal collectives apart, when merging and checking
            call.counts[self.ranks] += 1
            tag.append(f"call {call.counts[self.ranks]} of the module")
        reason = f"op.{self.name}" + f" along {self.axis}" * bool(self.axis)
        group = Group(self.ranks, me.rank, me.size, reason, ", ".join(tag))
        definition = _DEFINITIONS[kind]
        return apply(definition, x, kind=kind, group=group, split=split, join=join, root=root)

    def reshard(self, x: Tensor, dim: int | None = None) -> Tensor:
        """Splits a distributed tensor's axis `dim` among the ranks, or else replicates it."""
        reason, mesh = f"op.{self.name} asks for it", self.mesh
        for axis in self.axes:
            x = apply(USER_COLLECTIVE, x, mesh=mesh, axis=axis, dim=dim, stage=None, reason=reason)
        return x

    def stack_shards(self, x: Tensor) -> tuple[Tensor, int]:
        """Gives a distributed tensor a new axis that indexes its shards, and returns both."""
        sharding = sharding_of(x._node)
        dims, count = sharding.dims_split_along(*self.axes), len(self.ranks)
        if not dims or count == 1:
            return x[None], 0
        dim, splits = dims[0], sharding.splits[dims[0]]
        is_ours = [x.axis for x in splits] == [n for n in self.axes if sharding.mesh._sizes[n] > 1]
        if len(dims) > 1 or not is_ours or count * splits[-1].length != x.shape[dim]:
            raise shape_error(
                f"the shards of {x._node.spec} along {self.axis} are not equal parts of one axis",
                "use a reduction such as op.reduce_sum, or work on dist.local(x)",
            )
        return x.reshape(*x.shape[:dim], count, splits[-1].length, *x.shape[dim + 1 :]), dim

    def check_join(self, x: Tensor, option: str, dim: int | None) -> None:
        """Refuses to join a distributed tensor's shards along an axis that was not split."""
        dims = [] if dim is None else sharding_of(x._node).dims_split_along(*self.axes)
        if dim is not None and dims not in ([], [axis_of(x, dim)]):
            message = f"{x._node.spec} is split on axis {dims[0]}, and cannot be joined along {dim}"
            raise option_error(message, f"leave out {option}, or work on dist.local(x)")

    def reduce(self, x: Tensor, op: str, split: int | None = None) -> Tensor:
        reduce = getattr(reductions, f"reduce_{one_of('reduction', op, _REDUCTIONS)}")
        if x.mesh:
            return self.reshard(reduce(*self.stack_shards(x)), split)
        if op in ("sum", "mean"):
            wide = cast(x, "int64") if dtype_of(x) == "bool" else widen(x) if op == "mean" else x
            total = self.exchange("all_reduce" if split is None else "reduce_scatter", wide, split)
            result = total if op == "sum" else total / len(self.ranks)
            return cast(result, dtype_of(x)) if wide is not x and dtype_of(x) != "bool" else result
        peers = self._replace(name=f"{self.name} ({op})")  # the parts are reduced by compiled code
        if split is None:
            return reduce(peers.exchange("all_gather", x[None], join=0), 0)
        return reduce(peers.exchange("all_to_all", x[None], split + 1, 0), 0)


def _peers(name: str, x: Tensor, axis: MeshAxes, given: Mesh | None) -> _Peers:
    mesh = current_mesh(given or x.mesh)
    if mesh is not None and (axis is not None or given or x.mesh):
        mesh._check_agreed()
        return _Peers(name, mesh, axis, mesh._peers(axis))
    if axis is not None and launch().size > 1:
        raise topology_error(f"no mesh has the axis {axis!r}", "declare one with dist.Mesh")
    return _Peers(name, None, axis, tuple(range(launch().size)))


@operator
@deferred()
def all_reduce(
    x: TensorLike, op: str = "sum", axis: MeshAxes = None, *, mesh: Mesh | None = None
) -> Tensor:
    """Gives every rank the "sum", "mean", "max", "min" or "prod" of the ranks' parts.

    `axis` names one or more axes of the mesh. By default, all ranks take part.
    """
    return _peers("all_reduce", x := as_tensor(x), axis, mesh).reduce(x, op)


@operator
@deferred()
def reduce_scatter(
    x: TensorLike, op: str = "sum", axis: MeshAxes = None, dim: int = 0, *, mesh: Mesh | None = None
) -> Tensor:
    """Reduces as `all_reduce` does, but each rank keeps an equal piece along `dim`."""
    return _peers("reduce_scatter", x := as_tensor(x), axis, mesh).reduce(x, op, axis_of(x, dim))


@operator
@deferred()
def all_gather(
    x: TensorLike, axis: MeshAxes = None, dim: int | None = None, *, mesh: Mesh | None = None
) -> Tensor:
    """Gives every rank all the parts, joined along `dim`: by default 0, or the sharded axis."""
    peers = _peers("all_gather", x := as_tensor(x), axis, mesh)
    if x.mesh:
        peers.check_join(x, "dim", dim)
        return peers.reshard(x)
    x = x if x.ndim else x[None]
    return peers.exchange("all_gather", x, join=axis_of(x, dim or 0))


@operator
@deferred()
def all_to_all(
    x: TensorLike,
    axis: MeshAxes = None,
    split_dim: int = 0,
    concat_dim: int | None = None,
    *,
    mesh: Mesh | None = None,
) -> Tensor:
    """Sends each rank an equal piece along `split_dim`, and joins the pieces along `concat_dim`."""
    peers, split = _peers("all_to_all", x := as_tensor(x), axis, mesh), axis_of(x, split_dim)
    if x.mesh:
        peers.check_join(x, "concat_dim", concat_dim)
        return peers.reshard(x, split)
    return peers.exchange("all_to_all", x, split, axis_of(x, concat_dim or 0))


@operator
@deferred()
def broadcast(
    x: TensorLike, root: int = 0, axis: MeshAxes = None, *, mesh: Mesh | None = None
) -> Tensor:
    """Gives every rank the part of the rank at index `root` along the axis."""
    peers = _peers("broadcast", x := as_tensor(x), axis, mesh)
    limit = len(peers.ranks) if launch().is_launched else float("inf")
    if type(root) is not int or not 0 <= root < limit:
        raise option_error(f"there is no root {root!r}", "give an index along the axis")
    if not x.mesh:
        return peers.exchange("broadcast", x, root=root)
    parts, dim = peers.stack_shards(x)
    return peers.reshard(parts[(*[slice(None)] * dim, root % parts.shape[dim])])
