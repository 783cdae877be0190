"""PyTorch's functional collectives, to which DTensor lowers its redistributions."""

from collections.abc import Callable

import torch.distributed as dist

from tessera_tvm.frontends.ops import collectives
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.internals import process_group_named
from tessera_tvm.frontends.torch.table import BY_NAME, Converter
from tessera_tvm.ir.builder import dtype, shape
from tessera_tvm.ir.collectives import Group
from tessera_tvm.ir.types import Dim, Value, simplify

GroupName = str | dist.ProcessGroup
_REDUCTIONS = {"sum": "sum", "avg": "sum", "product": "prod", "max": "max", "min": "min"}


def _converts(*names: str) -> Callable[[Callable[..., Value]], None]:
    return lambda function: BY_NAME.update(dict.fromkeys(names, Converter(function)))


def _group(name: GroupName, reason: str, tag: str = "") -> Group:
    if not dist.is_initialized():
        raise Unsupported("before torch.distributed.init_process_group")
    group = process_group_named(name) if isinstance(name, str) else name
    ranks = tuple(dist.get_process_group_ranks(group))
    return Group(ranks, dist.get_rank(), dist.get_world_size(), f"the model {reason}", tag)


def _reduction(name: str) -> str:
    if name not in _REDUCTIONS:
        raise Unsupported(f"with reduce_op={name!r}")
    return _REDUCTIONS[name]


def _average_if_asked(total: Value, name: str, count: int) -> Value:
    return P.cast(P.div(P.widen(total), count), dtype(total)) if name == "avg" else total


def _equal_parts(x: Value, axis: int, group: Group) -> list[Dim]:
    return [simplify(shape(x)[axis] // len(group.ranks))] * len(group.ranks)


@_converts("_c10d_functional::wait_tensor", "_c10d_functional::_wrap_tensor_autograd")
def wait(x: Value) -> Value:
    return x


@_converts("_c10d_functional::all_reduce")
def all_reduce(x: Value, op: str, name: GroupName) -> Value:
    group = _group(name, f"needs a {op} of every rank's terms")
    if len(group.ranks) == 1:
        return x
    return _average_if_asked(collectives.all_reduce(x, group, _reduction(op)), op, len(group.ranks))


@_converts("_c10d_functional::all_gather_into_tensor")
def all_gather(x: Value, count: int, name: GroupName) -> Value:
    return x if count == 1 else collectives.all_gather(x, _group(name, "needs every shard"), 0)


@_converts("_c10d_functional::reduce_scatter_tensor")
def reduce_scatter(x: Value, op: str, count: int, name: GroupName) -> Value:
    if count == 1:
        return x
    group = _group(name, f"needs a shard of a {op} of every rank's terms")
    total = collectives.reduce_scatter(x, group, 0, _equal_parts(x, 0, group), _reduction(op))
    return _average_if_asked(total, op, count)


@_converts("_c10d_functional::all_to_all_single")
def all_to_all(x: Value, arriving: list[Dim], leaving: list[Dim], name: GroupName) -> Value:
    group = _group(name, "exchanges rows between ranks")
    return collectives.all_to_all(x, group, 0, leaving, 0, arriving, shape(x)[1:])


@_converts("_dtensor::shard_dim_alltoall")
def change_sharded_axis(x: Value, join: int, split: int, name: GroupName) -> Value:
    group = _group(name, f"shards axis {split} in place of axis {join}", f"{split} for {join}")
    arriving = [shape(x)[join]] * len(group.ranks)
    leaving = _equal_parts(x, split, group)
    return collectives.all_to_all(x, group, split, leaving, join, arriving, shape(x))


@_converts("_c10d_functional::broadcast")
def broadcast(x: Value, root: int, name: GroupName) -> Value:
    group = _group(name, "needs one rank's value")
    return collectives.broadcast(x, group, root, shape(x), dtype(x))
