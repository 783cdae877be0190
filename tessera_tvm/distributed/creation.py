"""Functions that make distributed tensors, and that get a rank's shard back."""

import math
from collections.abc import Callable

import numpy as np

from tessera_tvm.base.tensors import numpy_dtype, to_numpy
from tessera_tvm.distributed.mesh import Mesh, required_mesh
from tessera_tvm.distributed.partitioner import sharding_of
from tessera_tvm.distributed.sharding import Layout, Sharding, from_layout
from tessera_tvm.distributed.values import ShardedArray, slice_locally
from tessera_tvm.lang import dtypes, evaluation, truncation
from tessera_tvm.lang.dims import ShapeLike
from tessera_tvm.lang.dtypes import DTypeLike
from tessera_tvm.lang.errors import option_error, shape_error
from tessera_tvm.lang.nodes import history
from tessera_tvm.lang.operands import as_tensor, operator
from tessera_tvm.lang.operators import Spec
from tessera_tvm.lang.ops.creation import checked_shape
from tessera_tvm.lang.scope import SCOPE, call_site
from tessera_tvm.lang.sharded import digest_of, local_array
from tessera_tvm.lang.tensors import (
    Tensor,
    TensorLike,
    from_array,
    from_sharded,
    placeholder,
    reshard,
)

Fill = float | Callable[[tuple[slice, ...]], TensorLike]


def _lazy_tensor(spec: Spec, sharding: Sharding, fill: Fill) -> Tensor:
    if not spec.is_static:
        return placeholder(spec, sharding)
    dtype = numpy_dtype(spec.dtype)
    number = np.array(0 if callable(fill) else fill, dtype).reshape(())

    def make() -> np.ndarray:
        point, shape = sharding.mesh._own_point(), made.local_spec.shape
        if not callable(fill) or 0 in shape:  # untouched zeros take no memory
            return np.full(shape, number) if any(number.tobytes()) else np.zeros(shape, dtype)
        spans = sharding.spans(spec.shape, point) if point else (slice(0, n) for n in shape)
        array = np.array(to_numpy(fill(tuple(spans))), dtype, order="C")
        if array.shape != shape:
            message = f"fill gave the shape {array.shape}, for a shard of {shape}"
            raise shape_error(message, "return the part that the slices select")
        return array

    digest = 0 if callable(fill) else digest_of(number)
    made = ShardedArray(spec, sharding, None, make, digest, call_site())
    return from_sharded(made, spec, None, is_lazy=True)


@operator
def tensor(
    shape: ShapeLike,
    layout: Layout = None,
    mesh: Mesh | None = None,
    dtype: DTypeLike = "fp32",
    fill: Fill = 0,
) -> Tensor:
    """Declares a tensor of the global `shape`, which takes no memory until a program reads it.

    Args:
        layout: A `ShardSpec`, or a DTensor placement for each mesh axis. None replicates it.
        mesh: By default, that of the innermost `with mesh:`, or else the newest.
        fill: A number, or a function that takes a slice for each axis and returns that part.
    """
    spec = Spec(dtypes.canonical(dtype), checked_shape(shape))
    return _lazy_tensor(spec, from_layout(layout, required_mesh(mesh), spec), fill)


@operator
def tensor_like(other: Tensor, dtype: DTypeLike | None = None, fill: Fill = 0) -> Tensor:
    """Declares a tensor as `tensor` does, with the shape and the sharding of another."""
    node = as_tensor(other)._node
    if node.mesh is None:
        raise option_error(f"this {node.spec} is not distributed", "use dist.tensor")
    spec = Spec(dtypes.canonical(dtype or node.spec.dtype), node.spec.shape)
    return _lazy_tensor(spec, sharding_of(node), fill)


def _is_from_parameter(x: Tensor) -> bool:
    return any(node.is_parameter for node in history([x._node], lambda node: node.is_update))


def distribute(x: Tensor, want: Sharding, reason: str) -> Tensor:
    """Reshards a tensor. Outside a module, the result drops its history, to free the whole tensor.

    The history is kept if `x` is distributed already, or was computed from a parameter.
    """
    node, is_outside = x._node, not SCOPE.get().is_deferred and not x.is_symbolic
    detaches = is_outside and (x._is_parameter or not (node.mesh or _is_from_parameter(x)))
    made, value = reshard(x, want, reason), node.value()
    if detaches and value is not None and (kept := slice_locally(value, node.spec, want)):
        made = from_sharded(kept, node.spec, node.device, is_lazy=kept.shard is None)
    evaluation.flush([made._node])
    if detaches and made._node.value() is not None:
        made._node.drop_history()
        truncation.note_copy(made._node, node, truncation.RESHARDED)
    made._is_parameter = is_outside and x._is_parameter
    made._sharded_from = node.serial if is_outside else None
    if not made._node.inputs:
        made._node.coordinate, made._node.from_coordinate = node.coordinate, node.from_coordinate
    return made


@operator
def shard(x: TensorLike, layout: Layout = None, mesh: Mesh | None = None) -> Tensor:
    """Returns the same values in a layout. A plain tensor or array must be equal on every rank."""
    x = as_tensor(x)
    want = from_layout(layout, required_mesh(mesh or x.mesh), x._node.spec)
    return distribute(x, want, "dist.shard asks for this layout")


@operator
def from_local(
    part: TensorLike, layout: Layout, mesh: Mesh | None = None, shape: ShapeLike | None = None
) -> Tensor:
    """Builds a tensor from each rank's own shard. Unequal shards need the global `shape`."""
    x, mesh = as_tensor(part), required_mesh(mesh)
    own, point = x._node.spec, mesh._own_point()
    if x.mesh:
        raise option_error(f"this {own} is distributed already", "use dist.shard")
    if shape is None:
        splits = from_layout(layout, mesh, own).splits
        counts = (math.prod(mesh._sizes[x.axis] for x in each) if point else 1 for each in splits)
        shape = [size * count for size, count in zip(own.shape, counts, strict=True)]
    spec = Spec(own.dtype, checked_shape(shape))
    made = ShardedArray(spec, from_layout(layout, mesh, spec), x._array())
    if made.sharding.used:
        made.given_at = call_site()
    else:
        made.digest = digest_of(made.local())
    if made.local_spec != own:
        message = f"this rank's shard of {spec} is {made.local_spec}, not {own}"
        raise shape_error(message, "give the global shape; dist.inspect shows how that is split")
    result = from_sharded(made, spec, x._node.device)
    truncation.note_copy(result._node, x._node, truncation.LOCAL)
    return result


@operator
def local(x: TensorLike) -> Tensor:
    """Returns this rank's shard as a plain tensor. A gradient through it is refused."""
    node = (x := as_tensor(x))._node
    result = from_array(local_array(x._evaluated()), node.spec.dtype, node.device)
    truncation.note_copy(result._node, node, truncation.LOCAL)
    return result
