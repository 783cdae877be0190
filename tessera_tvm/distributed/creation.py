"""Making distributed tensors, and getting a rank's shard back."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tessera_tvm.base.tensors import is_torch, numpy_dtype, to_numpy
from tessera_tvm.distributed import constraints, partitioner, resharding
from tessera_tvm.distributed.mesh import Mesh, required
from tessera_tvm.distributed.sharding import Sharding, resolved, whole
from tessera_tvm.distributed.values import Sharded, digest_of
from tessera_tvm.lang import dtypes, evaluation, truncation
from tessera_tvm.lang.nodes import Node, history
from tessera_tvm.lang.operands import as_tensor, operator
from tessera_tvm.lang.operators import Spec
from tessera_tvm.lang.ops.creation import checked_shape
from tessera_tvm.lang.scope import SCOPE, here, mistake, wrong_option
from tessera_tvm.lang.tensors import Tensor, apply, distributed, stand_in, value

Fill = Callable[[tuple[slice, ...]], Any]


def _declared(spec: Spec, sharding: Sharding, fill: Any) -> Tensor:
    if not spec.is_static:
        return stand_in(spec, sharding)
    dtype = numpy_dtype(spec.dtype)
    number = None if callable(fill) else np.array(fill, dtype).reshape(())

    def make() -> np.ndarray:
        point, shape = sharding.mesh._own_point(), made.own.shape
        if number is not None or 0 in shape:
            is_zero = number is None or not any(number.tobytes())
            return np.zeros(shape, dtype) if is_zero else np.full(shape, number)
        spans = sharding.spans(spec.shape, point) if point else (slice(0, n) for n in shape)
        array = np.array(to_numpy(fill(tuple(spans))), dtype, order="C")
        if array.shape != shape:
            message = f"fill gave the shape {array.shape}, for a shard of {shape}"
            raise mistake(message, "return the part that the slices select")
        return array

    made = Sharded(spec, sharding, None, make, 0 if number is None else digest_of(number), here())
    return distributed(made, None)


@operator
def tensor(
    shape: Any,
    layout: Any = None,
    mesh: Mesh | None = None,
    dtype: Any = "fp32",
    fill: float | Fill = 0,
) -> Tensor:
    """A tensor of the whole `shape`, which takes no memory until a program reads it.

    Args:
        layout: A `ShardSpec`, or a DTensor placement for each mesh axis. None replicates it.
        mesh: By default, that of the innermost `with mesh:`, or else the newest.
        fill: A number; or a function that is given a slice for each axis and returns that part.
    """
    spec = Spec(dtypes.named(dtype), checked_shape(shape))
    return _declared(spec, resolved(layout, required(mesh), spec), fill)


@operator
def tensor_like(other: Tensor, dtype: Any = None, fill: float | Fill = 0) -> Tensor:
    """As `tensor`, with another's shape and sharding."""
    node = as_tensor(other)._node
    if node.mesh is None:
        raise wrong_option(f"this {node.spec} is not distributed", "use dist.tensor")
    spec = Spec(dtypes.named(dtype or node.spec.dtype), node.spec.shape)
    return _declared(spec, partitioner.sharding_of(node), fill)


def kept_part(known: Any, spec: Spec, want: Sharding) -> Sharded | None:
    """The part of a value that this rank is to keep, if it has that already."""
    source = known if isinstance(known, Sharded) else Sharded(spec, whole(want.mesh, spec), known)
    point, digest = want.mesh._own_point() if want.mesh._is_live else None, digest_of(known)
    if any(move.kind != resharding.FREE for move in resharding.route(source.sharding, want)):
        return None

    def make() -> Any:
        if (point := want.mesh._own_point()) is None:
            return source.array()
        if not want.holds(point):
            return np.zeros(want.part(spec, point).shape, numpy_dtype(spec.dtype))
        spans = zip(*(x.spans(spec.shape, point) for x in (source.sharding, want)), strict=True)
        part = source.array()[
            (*(slice(b.start - a.start, b.stop - a.start) for a, b in spans), ...)
        ]
        return part.clone() if is_torch(part) else part.copy()

    made = Sharded(spec, want, None, make, digest, source=source if source.is_unchecked else None)
    if point and source.shard is not None:  # so that the rest can be freed
        made.compare_copies()
        made.array()
    return made


def _is_from_parameter(node: Node) -> bool:
    held = (x.handle() for x in history([node], lambda x: x.is_update) if x.is_held)
    return any(x._is_parameter for x in held)


def placed(x: Tensor, want: Sharding, reason: str) -> Tensor:
    """Outside a module, the result lets go of the whole tensor, unless that came of a parameter."""
    node, is_outside = x._node, not SCOPE.get().is_nested and not x.is_symbolic
    is_fresh = is_outside and (x._is_parameter or not (node.mesh or _is_from_parameter(node)))
    made = apply(constraints.exactly, x, mesh=want.mesh, sharding=want, reason=reason)
    if (
        is_fresh
        and (known := node.value()) is not None
        and (kept := kept_part(known, node.spec, want))
    ):
        made = distributed(kept, node.device)
    evaluation.settle([made._node])
    if is_fresh and made._node.value() is not None:
        made._node.release()
        truncation.copied(made._node, node, truncation.RELAID)
    made._is_parameter = is_outside and x._is_parameter
    made._placed_from = node.serial if is_outside else None
    if not made._node.inputs:
        made._node.coordinate, made._node.from_coordinate = node.coordinate, node.from_coordinate
    return made


@operator
def shard(x: Any, layout: Any = None, mesh: Mesh | None = None) -> Tensor:
    """The same values, in this layout. A plain tensor or an array must be equal on every rank."""
    x = as_tensor(x)
    want = resolved(layout, required(mesh or x._node.mesh), x._node.spec)
    return placed(x, want, "dist.shard asks for this layout")


@operator
def from_local(part: Any, layout: Any, mesh: Mesh | None = None, shape: Any = None) -> Tensor:
    """The tensor of which each rank gives its own shard. Unequal shards need the whole `shape`."""
    x, mesh = as_tensor(part), required(mesh)
    own, point = x._node.spec, mesh._own_point()
    if x._node.mesh:
        raise wrong_option(f"this {own} is distributed already", "use dist.shard")
    if shape is None:
        cuts = resolved(layout, mesh, own).cuts
        counts = (math.prod(mesh._sizes[x.axis] for x in each) if point else 1 for each in cuts)
        shape = [size * count for size, count in zip(own.shape, counts, strict=True)]
    spec = Spec(own.dtype, checked_shape(shape))
    made = Sharded(spec, resolved(layout, mesh, spec), x._value())
    if made.sharding.used:
        made.given_at = here()
    else:
        made.digest = digest_of(made.shard)
    if made.own != own:
        message = f"this rank's shard of {spec} is {made.own}, not {own}"
        raise mistake(message, "give the whole shape; dist.inspect shows how that is cut")
    result = distributed(made, x._node.device)
    truncation.copied(result._node, x._node, truncation.LOCAL)
    return result


@operator
def local(x: Any) -> Tensor:
    """This rank's shard, as a plain tensor. A gradient through it is refused."""
    node = (x := as_tensor(x))._node
    evaluation.evaluate([node])
    result = value(partitioner.plain(node.value()), node.spec.dtype, node.device)
    truncation.copied(result._node, node, truncation.LOCAL)
    return result
