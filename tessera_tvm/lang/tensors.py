"""The tensor that users hold, and the functions that make one or apply an operator to some."""

from __future__ import annotations

import math
import re
import weakref
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tessera_tvm.base import target
from tessera_tvm.base.tensors import to_numpy, to_torch
from tessera_tvm.lang import dims, dtypes, evaluation, primitives, programs, truncation
from tessera_tvm.lang.calls import CURRENT_CALL
from tessera_tvm.lang.errors import dtype_error, option_error, shape_error
from tessera_tvm.lang.nodes import CPU, Cell, Device, Node, add_nodes
from tessera_tvm.lang.operators import Definition, Op, Spec, specialize
from tessera_tvm.lang.partitioning import partitioner_of
from tessera_tvm.lang.sharded import Array, Sharded, Sharding, Value, local_array


class Tensor:
    """An array that is computed, by compiled code, when its value is first needed."""

    __array_ufunc__ = None  # makes NumPy leave `array + tensor` to our reflected method
    _is_parameter = _is_trained = False
    # Once the tensor is overwritten, these are the serial numbers of its first and latest nodes.
    _first_serial = _overwritten_at = -1
    _sharded_from: int | None = None  # the serial number of the node that dist.shard was given

    if TYPE_CHECKING:  # operators are built on this class, so ops/methods.py attaches these

        def _method(self, *others: object, **options: object) -> Tensor: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _method
        __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _method
        __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __lt__ = __le__ = __gt__ = __ge__ = _method
        __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = __invert__ = _method
        __getitem__ = assign = reshape = sum = mean = max = min = all = any = _method
        T = real = imag = property(_method)

    def __init__(self, node: Node) -> None:
        self._node, self._cell = node, Cell()
        node.cell, node.holder = weakref.ref(self._cell), weakref.ref(self)

    @property
    def shape(self) -> dims.Shape:
        return self._node.spec.shape

    @property
    def dtype(self) -> str:
        return dtypes.DType(dtypes.NAMES[self._node.spec.dtype])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> dims.Size:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        return str(self._node.device or CPU)

    @property
    def layout(self) -> str:
        return self._node.layout

    @property
    def mesh(self) -> Any:
        """Returns the `dist.Mesh` that the tensor is distributed over, or None if it is plain."""
        return self._node.mesh

    @property
    def is_symbolic(self) -> bool:
        """Tells whether the tensor has no value, because it is or depends on a placeholder."""
        return self._node.is_symbolic

    def _evaluated(self) -> Value:
        evaluation.evaluate([self._node])
        return self._node.known_value()

    def _array(self) -> Array:
        """Returns the whole value. For a sharded tensor, this is a collective."""
        value, mesh = self._evaluated(), self._node.mesh
        if mesh and isinstance(value, Sharded) and not value.is_complete():
            whole = partitioner_of(mesh).replicated_like(self._node)
            return reshard(self, whole, "its values are read")._array()
        return local_array(value)

    def numpy(self) -> np.ndarray:
        """Returns a copy of the values."""
        return np.array(to_numpy(self._array()))

    def item(self) -> Any:
        if self.size != 1:
            raise shape_error(f"{self._node.spec} is not one number", "reduce it, or call .numpy()")
        return self.numpy().item()

    def astype(self, dtype: dtypes.DTypeLike) -> Tensor:
        converted = cast(self, dtypes.canonical(dtype))
        return apply(primitives.identity, self) if converted is self else converted

    def to(self, device: str, emulate: bool = False) -> Tensor:
        """Returns a copy on "cpu", "cuda", "cuda:1" or a target such as "cuda:sm_90"."""
        parts = re.fullmatch(r"(emulated )?(.*?)(?::(\d+))?", str(device), re.S)
        assert parts
        place = Device(parts[2], int(parts[3] or 0), bool(emulate or parts[1]))
        if place == (self._node.device or CPU):
            return self if self._is_parameter else apply(primitives.identity, self)
        if isinstance(target.resolve(place.target, 1), target.CpuTarget) and place != CPU:
            raise option_error(f"there is no device {place}", 'use "cpu", or a GPU\'s target')
        value = self._evaluated()
        array = programs.on_device(np.array(to_numpy(local_array(value))), place)
        if isinstance(value, Sharded):
            moved = from_sharded(value.with_shard(array), self._node.spec, place)
        else:
            moved = from_array(array, self._node.spec.dtype, place)
        truncation.note_copy(moved._node, self._node, truncation.MOVED)
        moved._is_parameter, moved._node.coordinate = self._is_parameter, self._node.coordinate
        moved._node.from_coordinate = self._node.from_coordinate
        return moved

    def _overwrite(self, new: Tensor, is_assignment: bool = False) -> Tensor:
        """Gives the tensor a new value, for `assign` or for an in-place operator such as `-=`."""
        old, dtype = self._node, self._node.spec.dtype
        if new.shape != self.shape:
            message = f"{old.spec} cannot be overwritten by {new._node.spec}"
            raise shape_error(message, "use `x = ...`")
        if dtypes.KINDS[new._node.spec.dtype] > dtypes.KINDS[dtype]:
            message = f"{old.spec} cannot be overwritten by {new._node.spec}"
            raise dtype_error(message, "use `x = ...`, or convert it with .astype")
        changes_sharding = is_assignment and new._sharded_from == old.serial
        new, call = cast(new, dtype), CURRENT_CALL.get()
        if old.mesh and not changes_sharding:
            new = apply(primitives.reshard_like, new, self, reason=primitives.KEEPS_LAYOUT)
        is_step = self._is_trained and new._node.from_gradient and not truncation.is_derived(old)
        is_update = self._is_parameter or is_step or (is_assignment and bool(old.coordinate))
        if is_assignment or is_update:
            if old.is_assigned and not (call or old.is_symbolic):
                evaluation.evaluate([old])  # otherwise assignments that nothing reads pile up
            new = apply(primitives.stop_gradient if is_update else primitives.identity, new)
            new._node.is_assigned, new._node.is_update = True, is_update
            new._node.device = new._node.device or old.device
        if is_update:
            new._node.inherit_coordinate(old)
        if call:
            call.note_assignment(self)
        self._take_value_of(new)
        if new._node.is_eager:
            evaluation.flush([new._node])
        return self

    def _take_value_of(self, new: Tensor) -> None:
        if self._overwritten_at < 0:
            self._first_serial = self._node.serial
        self._point_at(new._node, new._cell)
        self._overwritten_at = new._node.serial

    def _point_at(self, node: Node, cell: Cell) -> None:
        self._node, self._cell, node.holder = node, cell, weakref.ref(self)

    def __setitem__(self, *_: object) -> None:
        raise option_error("part of a tensor cannot be overwritten", "use op.where or op.concat")

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise shape_error(f"{self._node.spec} has no fixed length", "use .shape")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        return bool(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __format__(self, form: str) -> str:
        return format(self.item(), form) if form else str(self)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> object:
        """Exports a copy. With `copy=False` it exports the memory, which must not be written to."""
        own = self._array()
        if isinstance(own, torch.Tensor):
            return (own if copy is False else own.clone()).__dlpack__(**options)
        return to_torch(own if copy is False else own.copy()).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        own = self._array()
        return own.__dlpack_device__() if isinstance(own, torch.Tensor) else (1, 0)

    def __reduce__(self) -> tuple[object, ...]:
        """A copy or a pickle has the values, on the CPU, and no history."""
        if self.is_symbolic and not self._node.inputs:
            return placeholder, (self._node.spec, self._node.sharding)
        state = {"_is_parameter": self._is_parameter}
        return value, (self.numpy(), self._node.spec.dtype, CPU), state

    def __repr__(self) -> str:
        spec, mesh = self._node.spec, self._node.mesh
        if mesh and (self._node.value() is None or self.size != 1):  # values would need every rank
            return f"Tensor({spec}, {partitioner_of(mesh).sharding_of(self._node)}, on {mesh})"
        values = "symbolic" if self.is_symbolic else np.array2string(self.numpy(), prefix=" " * 7)
        return f"Tensor({values}, {spec}{f', on {self.device}' * (self.device != 'cpu')})"


TensorLike = Tensor | Array | np.generic | dims.Dim | complex | float | int | Sequence[object]


def from_array(array: Array, dtype: str, device: Device | None) -> Tensor:
    """Returns a tensor that takes ownership of the array, without copying it."""
    node = Node(Spec(dtype, tuple(array.shape)))
    node.data, node.device = array, device
    node.count_bytes(array.nbytes)
    return Tensor(node)


def value(array: Array, dtype: str, device: Device) -> Tensor:
    """Rebuilds a pickled tensor. Stored pickles name this function and `Device`: move neither."""
    return from_array(array, dtype, device)


def from_sharded(
    value: Sharded, spec: Spec, device: Device | None, is_lazy: bool = False
) -> Tensor:
    """Returns a distributed tensor. If `is_lazy`, its shard takes no memory yet."""
    node = Node(spec)
    node.data, node.device, node.mesh = value, device, value.sharding.mesh
    node.count_bytes(0 if is_lazy else value.nbytes)
    return Tensor(node)


def placeholder(spec: Spec, sharding: Sharding | None = None) -> Tensor:
    """Returns a tensor without a value, which stands for an input while a module is traced."""
    node = Node(spec)
    node.is_symbolic, node.sharding, node.mesh = True, sharding, sharding.mesh if sharding else None
    return Tensor(node)


def apply_op(op: Op, inputs: tuple[Node, ...]) -> list[Tensor]:
    results = list(map(Tensor, add_nodes(op, inputs)))
    if op.communicates and (call := CURRENT_CALL.get()):
        call.collectives[results[0]._node] = results[0]._cell
    return results


def apply(definition: Definition, *operands: Tensor, **parameters: object) -> Tensor:
    """Records an operator with one result. 8-bit floats are computed as float32, then rounded."""
    nodes = tuple([x._node for x in operands])
    specs = tuple([x.spec for x in nodes])
    for spec in specs:
        if spec.dtype in dtypes.FP8 and not definition.takes_fp8:
            wide = (cast(x, dtypes.compute_dtype(x._node.spec.dtype)) for x in operands)
            result = apply(definition, *wide, **parameters)
            return cast(result, spec.dtype) if result._node.spec.dtype == "float32" else result
    op = specialize(definition, specs, **parameters)
    return apply_op(op, nodes)[0] if op.communicates else Tensor(add_nodes(op, nodes)[0])


def cast(x: Tensor, dtype: str) -> Tensor:
    """Converts a tensor, or returns the very same one if it already has the dtype."""
    own = x._node.spec.dtype
    if own == dtype:
        return x
    if own in dtypes.FP8:
        return cast(apply(primitives.fp8, x, dtype="float32"), dtype)
    if dtype in dtypes.FP8:
        return apply(primitives.fp8, cast(x, "float32"), dtype=dtype)
    return apply(primitives.astype, x, dtype=dtype)


def reshard(x: Tensor, sharding: Sharding, reason: str) -> Tensor:
    return apply(primitives.reshard, x, mesh=sharding.mesh, sharding=sharding, reason=reason)
