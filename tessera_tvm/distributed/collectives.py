"""Collectives that the user asks for, along an axis of the mesh.

The parts that they combine are the ranks' own plain tensors, or the shards of a distributed one.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from tessera_tvm.distributed import constraints, partitioner
from tessera_tvm.distributed.mesh import Mesh, current, topology_error
from tessera_tvm.frontends.ops import collectives, shapes
from tessera_tvm.frontends.torch.complex import Complex
from tessera_tvm.ir import builder
from tessera_tvm.ir.collectives import Group
from tessera_tvm.lang import primitives
from tessera_tvm.lang.operands import as_tensor, axis_of, dtype_of, operator, widened
from tessera_tvm.lang.operators import Definition, Op, Spec
from tessera_tvm.lang.ops import reductions
from tessera_tvm.lang.scope import SCOPE, choice, mistake, scoped, wrong_option
from tessera_tvm.lang.tensors import Tensor, apply, cast
from tessera_tvm.runtime.comm.launch import launch

_REDUCTIONS = ("sum", "mean", "max", "min", "prod")
_TRANSPOSES = {"all_gather": "reduce_scatter", "broadcast": "reduce"}
_TRANSPOSES |= {theirs: ours for ours, theirs in _TRANSPOSES.items()}


def _result(x: Spec, kind: str, group: Group, split: Any, join: Any, root: int) -> Spec:
    shape, count = list(x.shape), len(group.ranks)
    if split is not None:
        shape[split] //= count
    if join is not None:
        shape[join] *= count
    return Spec(x.dtype, tuple(shape))


def _exchange(x: Any, kind: str, group: Group, split: Any, join: Any, root: int) -> Any:
    if isinstance(x, Complex):
        return x.map(lambda part: _exchange(part, kind, group, split, join, root))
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
    is_kept = kind == "all_reduce" or group.position == root
    return total if is_kept else shapes.full(sizes, 0, builder.dtype(x))


def _transposed(op: Op) -> tuple[Definition, dict[str, Any]]:
    """The gradient is that of the sum of all the ranks' losses."""
    kind, group, split, join, _ = op.parameters.values()
    group = group._replace(reason=f"the gradient of {group.reason}")
    kind = _TRANSPOSES.get(kind, kind)
    return _DEFINITIONS[kind], {
        **op.parameters,
        "kind": kind,
        "group": group,
        "split": join,
        "join": split,
    }


_DEFINITIONS = {
    kind: Definition(_exchange, kind, result=_result, transpose=_transposed, communicates=True)
    for kind in (*_TRANSPOSES, "all_reduce", "all_to_all")
}


class _Line(NamedTuple):
    """The ranks along some axes of a mesh."""

    mesh: Mesh | None
    axis: Any
    ranks: tuple[int, ...]


def _line(x: Tensor, axis: Any, given: Any) -> _Line:
    mesh = current(given or x._node.mesh)
    if mesh is not None and (axis is not None or given or x._node.mesh):
        mesh._check_agreed()
        return _Line(mesh, axis, mesh._peers(axis))
    if axis is not None and launch().size > 1:
        raise topology_error(f"no mesh has the axis {axis!r}", "declare one with dist.Mesh")
    return _Line(None, axis, tuple(range(launch().size)))


def _among(
    line: _Line,
    kind: str,
    x: Tensor,
    asked: str,
    split: Any = None,
    join: Any = None,
    root: int = 0,
) -> Tensor:
    count, me, call = len(line.ranks), launch(), SCOPE.get().call
    if split is not None and (type(x.shape[split]) is not int or x.shape[split] % count):
        message = f"axis {split} of {x._node.spec} does not divide between {count} ranks"
        raise mistake(message, "pad it, or use dist.shard, whose shards may be unequal")
    if count == 1:
        return apply(primitives.identity, x)
    words = [asked] * (asked != kind) + [
        *(f"{x} {n}" for x, n in (("split", split), ("join", join)) if n is not None)
    ]
    if call:  # to tell it from an equal one, in a gradient's replay and between ranks
        call.exchanges[line.ranks] += 1
        words.append(f"call {call.exchanges[line.ranks]} of the module")
    reason = f"op.{asked}" + f" along {line.axis}" * bool(line.axis)
    group = Group(line.ranks, me.rank, me.size, reason, ", ".join(words))
    return apply(_DEFINITIONS[kind], x, kind=kind, group=group, split=split, join=join, root=root)


def _relaid(line: _Line, x: Tensor, asked: str, dim: int | None = None) -> Tensor:
    assert line.mesh
    for axis in line.mesh._axes(line.axis):
        where = {"mesh": line.mesh, "axis": axis, "dim": dim, "owner": None}
        x = apply(constraints.asked, x, **where, reason=f"op.{asked} asks for it")
    return x


def _shards(line: _Line, x: Tensor) -> tuple[Tensor, int]:
    """A distributed tensor with a new axis that counts its shards along the line, and that axis."""
    assert line.mesh
    axes, cuts = line.mesh._axes(line.axis), partitioner.sharding_of(x._node).cuts
    dims = [n for n, each in enumerate(cuts) if any(cut.axis in axes for cut in each)]
    if not dims or len(line.ranks) == 1:
        return x[None], 0
    dim, own = dims[0], [cut.axis for cut in cuts[dims[0]]]
    count, length = len(line.ranks), cuts[dim][-1].length
    if (
        len(dims) > 1
        or own != [n for n in axes if line.mesh._sizes[n] > 1]
        or count * length != x.shape[dim]
    ):
        message = f"the shards of {x._node.spec} along {line.axis} are not equal parts of one axis"
        raise mistake(message, "use a reduction such as op.reduce_sum, or work on dist.local(x)")
    return x.reshape(*x.shape[:dim], count, length, *x.shape[dim + 1 :]), dim


def _require_joined(line: _Line, x: Tensor, option: str, dim: int | None) -> None:
    """The shards of a distributed tensor can only join along the axis that was cut."""
    assert line.mesh
    if dim is None:
        return
    axes, cuts = line.mesh._axes(line.axis), partitioner.sharding_of(x._node).cuts
    dims = [n for n, each in enumerate(cuts) if any(cut.axis in axes for cut in each)]
    if dims not in ([], [axis_of(x, dim)]):
        message = f"{x._node.spec} is cut along axis {dims[0]}, and cannot be joined along {dim}"
        raise wrong_option(message, f"leave out {option}, or work on dist.local(x)")


def _reduced(line: _Line, x: Tensor, op: str, asked: str, split: int | None = None) -> Tensor:
    reduce = getattr(reductions, f"reduce_{choice('reduction', op, _REDUCTIONS)}")
    if x._node.mesh:
        return _relaid(line, reduce(*_shards(line, x)), asked, split)
    if op in ("sum", "mean"):
        terms = cast(x, "int64") if dtype_of(x) == "bool" else widened(x) if op == "mean" else x
        total = _among(
            line, "all_reduce" if split is None else "reduce_scatter", terms, asked, split
        )
        mean = total if op == "sum" else total / len(line.ranks)
        return cast(mean, dtype_of(x)) if terms is not x and dtype_of(x) != "bool" else mean
    if split is None:
        return reduce(_among(line, "all_gather", x[None], f"{asked} ({op})", join=0), 0)
    return reduce(_among(line, "all_to_all", x[None], f"{asked} ({op})", split + 1, 0), 0)


def _collective(function: Any) -> Any:
    @functools.wraps(function)
    def whole(x: Any, *args: Any, **options: Any) -> Tensor:
        with scoped(is_nested=True):
            return function(as_tensor(x), *args, **options)

    return operator(whole)


@_collective
def all_reduce(x: Any, op: str = "sum", axis: Any = None, *, mesh: Mesh | None = None) -> Tensor:
    """The "sum", "mean", "max", "min" or "prod" of the parts, on every rank.

    `axis` names an axis of the mesh, or several; by default all ranks take part.
    """
    return _reduced(_line(x, axis, mesh), x, op, "all_reduce")


@_collective
def reduce_scatter(
    x: Any, op: str = "sum", axis: Any = None, dim: int = 0, *, mesh: Mesh | None = None
) -> Tensor:
    """As `all_reduce`, but each rank keeps an equal piece along `dim`."""
    return _reduced(_line(x, axis, mesh), x, op, "reduce_scatter", axis_of(x, dim))


@_collective
def all_gather(
    x: Any, axis: Any = None, dim: int | None = None, *, mesh: Mesh | None = None
) -> Tensor:
    """The parts joined on every rank, along `dim`: by default 0, or the axis that was cut."""
    line = _line(x, axis, mesh)
    if x._node.mesh:
        _require_joined(line, x, "dim", dim)
        return _relaid(line, x, "all_gather")
    x = x if x.ndim else x[None]
    return _among(line, "all_gather", x, "all_gather", join=axis_of(x, dim or 0))


@_collective
def all_to_all(
    x: Any,
    axis: Any = None,
    split_dim: int = 0,
    concat_dim: int | None = None,
    *,
    mesh: Mesh | None = None,
) -> Tensor:
    """Each rank deals equal pieces along `split_dim`, and joins what it gets along `concat_dim`."""
    line, split = _line(x, axis, mesh), axis_of(x, split_dim)
    if x._node.mesh:
        _require_joined(line, x, "concat_dim", concat_dim)
        return _relaid(line, x, "all_to_all", split)
    return _among(line, "all_to_all", x, "all_to_all", split, axis_of(x, concat_dim or 0))


@_collective
def broadcast(x: Any, root: int = 0, axis: Any = None, *, mesh: Mesh | None = None) -> Tensor:
    """The part of the rank at index `root` along the axis, on every rank."""
    line = _line(x, axis, mesh)
    declared = len(line.ranks) if launch().is_launched else float("inf")
    if type(root) is not int or not 0 <= root < declared:
        raise wrong_option(f"there is no root {root!r}", "give an index along the axis")
    if not x._node.mesh:
        return _among(line, "broadcast", x, "broadcast", root=root)
    parts, dim = _shards(line, x)
    return _relaid(line, parts[(*[slice(None)] * dim, root % parts.shape[dim])], "broadcast")
