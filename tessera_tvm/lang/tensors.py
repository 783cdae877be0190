"""The tensor that users hold."""

from __future__ import annotations

import importlib
import math
import re
import weakref
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from tessera_tvm.base import target
from tessera_tvm.base.tensors import is_torch, to_numpy, to_torch
from tessera_tvm.distributed import constraints, partitioner
from tessera_tvm.distributed.values import Sharded
from tessera_tvm.lang import dtypes, evaluation, primitives, programs, truncation
from tessera_tvm.lang.nodes import CPU, Cell, Device, Node, applied
from tessera_tvm.lang.operators import Definition, Op, Spec, typed
from tessera_tvm.lang.scope import SCOPE, mistake, wrong_option


@cache
def _operator(name: str) -> Any:
    """Operators are built on tensors, so a method finds its own on first use."""
    module, _, function = name.partition(".")
    return getattr(importlib.import_module(f"{__package__}.ops.{module}"), function)


def _method(name: str) -> Any:
    return lambda self, *others, **options: _operator(name)(self, *others, **options)


def _arithmetic(name: str) -> tuple[Any, Any, Any]:
    """The plain, reflected and in-place methods."""
    name = name if "." in name else f"elementwise.{name}"
    return (
        _method(name),
        lambda self, other: _operator(name)(other, self),
        lambda self, other: self._become(_operator(name)(self, other)),
    )


class Tensor:
    """An array that is computed, by compiled code, when its value is first needed."""

    __array_ufunc__ = None  # so that NumPy leaves `array + tensor` to us
    _is_parameter = _is_trained = False
    _overwritten = -1  # when it last was, as a serial number
    _first_serial = -1  # that of its first value, once it has been overwritten
    _placed_from: int | None = None  # the serial number of what dist.shard made it from

    def __init__(self, node: Node) -> None:
        self._node, self._cell = node, Cell()
        node.cell, node.handle = weakref.ref(self._cell), weakref.ref(self)

    @property
    def shape(self) -> tuple[Any, ...]:
        return self._node.spec.shape

    @property
    def dtype(self) -> str:
        return dtypes.DType(dtypes.NAMES[self._node.spec.dtype])

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def device(self) -> str:
        return str(self._node.device or CPU)

    @property
    def layout(self) -> str:
        return self._node.layout

    @property
    def mesh(self) -> Any:
        """That across which it lies; None for a plain tensor."""
        return self._node.mesh

    @property
    def is_symbolic(self) -> bool:
        """Whether it only stands for a value."""
        return self._node.is_unbound

    def _value(self) -> Any:
        """All of it, which for a sharded tensor takes every rank."""
        evaluation.evaluate([self._node])
        known, mesh = self._node.value(), self._node.mesh
        if mesh and known.sharding.used and mesh._own_point():
            where = {"mesh": mesh, "sharding": partitioner.replicated(self._node)}
            return apply(constraints.exactly, self, **where, reason="its values are read")._value()
        return partitioner.plain(known)

    def numpy(self) -> np.ndarray:
        """A copy of the values."""
        return np.array(to_numpy(self._value()))

    def item(self) -> Any:
        if self.size != 1:
            raise mistake(f"{self._node.spec} is not one number", "reduce it, or call .numpy()")
        return self.numpy().item()

    def astype(self, dtype: Any) -> Tensor:
        converted = cast(self, dtypes.named(dtype))
        return apply(primitives.identity, self) if converted is self else converted

    def to(self, device: str, emulate: bool = False) -> Tensor:
        """A copy on "cpu", "cuda", "cuda:1" or a target such as "cuda:sm_90"."""
        name, ordinal = re.fullmatch(r"(?:emulated )?(.*?)(?::(\d+))?", str(device), re.S).groups()  # type: ignore[union-attr]
        place = Device(
            name, int(ordinal or 0), bool(emulate) or str(device).startswith("emulated ")
        )
        if place == (self._node.device or CPU):
            return self if self._is_parameter else apply(primitives.identity, self)
        if isinstance(target.resolve(name, 1), target.CpuTarget) and place != CPU:
            raise wrong_option(f"there is no device {place}", 'use "cpu", or a GPU\'s target')
        evaluation.evaluate([self._node])
        known = self._node.value()
        array = programs.on_device(np.array(to_numpy(partitioner.plain(known))), place)
        if self._node.mesh:
            moved = distributed(replace(known, shard=array), place)
        else:
            moved = value(array, self._node.spec.dtype, place)
        truncation.copied(moved._node, self._node, truncation.MOVED)
        moved._is_parameter, moved._node.coordinate = self._is_parameter, self._node.coordinate
        moved._node.from_coordinate = self._node.from_coordinate
        return moved

    def assign(self, new: Any) -> Tensor:
        """Take another value, of this shape, in this dtype. For a parameter, that is an update."""
        moves = isinstance(new, Tensor) and new._placed_from == self._node.serial
        return self._become(_operator("creation.like")(self, new), assigns=True, moves=moves)

    def _become(self, new: Tensor, assigns: bool = False, moves: bool = False) -> Tensor:
        old, dtype = self._node, self._node.spec.dtype
        if new.shape != self.shape:
            raise mistake(f"{old.spec} cannot be overwritten by {new._node.spec}", "use `x = ...`")
        if dtypes.KINDS[new._node.spec.dtype] > dtypes.KINDS[dtype]:
            message = f"{old.spec} cannot be overwritten by {new._node.spec}"
            raise dtypes.wrong_dtype(message, "use `x = ...`, or convert it with .astype")
        new, call = cast(new, dtype), SCOPE.get().call
        if old.mesh and not moves:
            new = apply(
                constraints.like, new, self, reason="a tensor keeps its layout when overwritten"
            )
        is_step = self._is_trained and new._node.from_gradient and not truncation.is_derived(old)
        is_update = self._is_parameter or is_step or (assigns and bool(old.coordinate))
        if assigns or is_update:
            if old.is_assigned and not (call or old.is_unbound):
                evaluation.evaluate([old])  # or assignments that nothing reads would pile up
            new = apply(primitives.stop_gradient if is_update else primitives.identity, new)
            new._node.is_assigned, new._node.is_update = True, is_update
            new._node.device = new._node.device or old.device
        if is_update:
            new._node.stand_for(old)
        if call:
            call.note_assignment(self)
        self._take(new)
        if new._node.is_urgent:
            evaluation.settle([new._node])
        return self

    def _take(self, new: Tensor) -> None:
        if self._overwritten < 0:
            self._first_serial = self._node.serial
        self._point_at(new._node, new._cell)
        self._overwritten = new._node.serial

    def _point_at(self, node: Node, cell: Cell) -> None:
        self._node, self._cell, node.handle = node, cell, weakref.ref(self)

    __add__, __radd__, __iadd__ = _arithmetic("add")
    __sub__, __rsub__, __isub__ = _arithmetic("subtract")
    __mul__, __rmul__, __imul__ = _arithmetic("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic("floor_divide")
    __mod__, __rmod__, __imod__ = _arithmetic("mod")
    __pow__, __rpow__, __ipow__ = _arithmetic("power")
    __and__, __rand__, __iand__ = _arithmetic("bitwise_and")
    __or__, __ror__, __ior__ = _arithmetic("bitwise_or")
    __xor__, __rxor__, __ixor__ = _arithmetic("bitwise_xor")
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic("linalg.matmul")
    __eq__, __ne__ = _method("elementwise.equal"), _method("elementwise.not_equal")
    __lt__, __le__ = _method("elementwise.less"), _method("elementwise.less_equal")
    __gt__, __ge__ = _method("elementwise.greater"), _method("elementwise.greater_equal")
    __neg__, __abs__ = _method("elementwise.negative"), _method("elementwise.abs")
    __invert__, __getitem__ = _method("elementwise.invert"), _method("shapes.subscript")
    __hash__ = object.__hash__
    sum, mean = _method("reductions.reduce_sum"), _method("reductions.reduce_mean")
    max, min = _method("reductions.reduce_max"), _method("reductions.reduce_min")
    all, any = _method("reductions.reduce_all"), _method("reductions.reduce_any")
    T = property(_method("shapes.transpose"))
    real, imag = property(_method("elementwise.real")), property(_method("elementwise.imag"))

    def reshape(self, *shape: Any) -> Tensor:
        return _operator("shapes.reshape")(self, shape[0] if len(shape) == 1 else shape)

    def __setitem__(self, *_: Any) -> None:
        raise wrong_option("part of a tensor cannot be overwritten", "use op.where or op.concat")

    def __len__(self) -> int:
        if not self.shape or not isinstance(self.shape[0], int):
            raise mistake(f"{self._node.spec} has no fixed length", "use .shape")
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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, copy: bool | None = None, **options: Any) -> Any:
        """A copy, unless `copy=False`; then the memory must not be written to."""
        own = self._value()
        shared = own if is_torch(own) else to_torch(own if copy is False else own.copy())
        return (shared.clone() if is_torch(own) and copy is not False else shared).__dlpack__(
            **options
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        own = self._value()
        return own.__dlpack_device__() if is_torch(own) else (1, 0)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle has the values, on the CPU, and no history."""
        if self.is_symbolic and not self._node.inputs:
            return stand_in, (self._node.spec, self._node.sharding)
        return (
            value,
            (self.numpy(), self._node.spec.dtype, CPU),
            {"_is_parameter": self._is_parameter},
        )

    def __repr__(self) -> str:
        spec, mesh = self._node.spec, self._node.mesh
        if mesh and (self._node.value() is None or self.size != 1):  # or it would need every rank
            return f"Tensor({spec}, {partitioner.sharding_of(self._node)}, on {mesh})"
        values = "symbolic" if self.is_symbolic else np.array2string(self.numpy(), prefix=" " * 7)
        return f"Tensor({values}, {spec}{f', on {self.device}' * (self.device != 'cpu')})"


def value(array: Any, dtype: str, device: Device | None) -> Tensor:
    """A tensor that takes the array as its own."""
    node = Node(Spec(dtype, tuple(array.shape)))
    node.data, node.device = array, device
    node.weigh()
    return Tensor(node)


def distributed(sharded: Sharded, device: Device | None) -> Tensor:
    node = Node(sharded.spec)
    node.data, node.device, node.mesh = sharded, device, sharded.sharding.mesh
    if sharded.shard is not None:
        node.weigh()
    return Tensor(node)


def stand_in(spec: Spec, sharding: Any = None) -> Tensor:
    node = Node(spec)
    node.is_unbound, node.sharding, node.mesh = True, sharding, sharding and sharding.mesh
    return Tensor(node)


def results_of(op: Op, inputs: tuple[Node, ...]) -> list[Tensor]:
    """Within a module, a collective is carried out even if this rank has no use for its result."""
    results = list(map(Tensor, applied(op, inputs)))
    if op.communicates and (call := SCOPE.get().call):
        kept = Tensor(Node(op.results[0]))  # which the user cannot overwrite
        kept._node, kept._cell = results[0]._node, results[0]._cell
        call.effects.append(kept)
    return results


def apply(definition: Definition, *operands: Tensor, **parameters: Any) -> Tensor:
    """8-bit floats are computed as float32, and the result is rounded."""
    nodes = tuple([x._node for x in operands])
    specs = tuple([x.spec for x in nodes])
    for spec in specs:
        if spec.dtype in dtypes.FP8 and definition not in _KEEPING_FP8:
            wide = (cast(x, dtypes.carrier(x._node.spec.dtype)) for x in operands)
            result = apply(definition, *wide, **parameters)
            return cast(result, spec.dtype) if result._node.spec.dtype == "float32" else result
    op = typed(definition, specs, *parameters.items())
    return results_of(op, nodes)[0] if op.communicates else Tensor(applied(op, nodes)[0])


_KEEPING_FP8: tuple[Definition, ...] = (
    primitives.fp8,
    primitives.identity,
    primitives.stop_gradient,
)
_KEEPING_FP8 += (constraints.exactly, constraints.like, constraints.along)


def cast(x: Tensor, dtype: str) -> Tensor:
    """The same tensor, if it has that dtype."""
    own = x._node.spec.dtype
    if own == dtype:
        return x
    if own in dtypes.FP8:
        return cast(apply(primitives.fp8, x, dtype="float32"), dtype)
    if dtype in dtypes.FP8:
        return apply(primitives.fp8, cast(x, "float32"), dtype=dtype)
    return apply(primitives.astype, x, dtype=dtype)
