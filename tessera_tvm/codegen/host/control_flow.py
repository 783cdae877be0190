"""Writes the host's statements for branches and loops. Their bodies are inlined.

Every result comes back in a block of the heap. A loop frees each state once the next exists, so its
memory does not grow with the iterations, except for what it stacks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tvm import ir

from tessera_tvm.ir.graph import Graph, op_name
from tessera_tvm.ir.loops import load
from tessera_tvm.ir.types import Dim, as_expr, nbytes, type_shape

if TYPE_CHECKING:
    from tessera_tvm.codegen.host.functions import Calls


class _Cell:
    """A variable of the host function."""

    def __init__(self, calls: Calls, value: Dim = 0) -> None:
        self._loops = calls.loops
        self._array = calls.loops.local("cell", "int64")
        self.set(value)

    def get(self) -> Any:
        return load(self._array, 0)

    def set(self, value: Dim) -> None:
        self._loops.store(self._array, as_expr(value), 0)


class _Tensor:
    """The address and the sizes of whichever tensor was last assigned to it."""

    def __init__(self, calls: Calls, ty: Any) -> None:
        self._calls, self.address = calls, _Cell(calls)
        self._sizes = [_Cell(calls) for _ in range(ty.ndim)]

    def assign(self, address: Any, ty: Any) -> None:
        self.address.set(address)
        for cell, size in zip(self._sizes, type_shape(ty), strict=True):
            cell.set(size)

    def as_type(self, ty: Any) -> Any:
        """Define the symbols that are new in `ty`, and return the address."""
        for cell, size in zip(self._sizes, type_shape(ty), strict=True):
            if isinstance(size, ir.Var) and size not in self._calls.defined:
                self._calls.define(size, cell.get())
        return self.address.get()


class _Stack:
    """Values of one size, end to end in a block that doubles when it is full."""

    def __init__(self, calls: Calls, ty: Any) -> None:
        self._calls, self._size = calls, as_expr(_bytes(ty))
        self._capacity, self.address = _Cell(calls, 1), _Cell(calls, calls.allocate(self._size))

    def put(self, position: Any, source: Any) -> None:
        calls, address = self._calls, self.address.get()
        with calls.loops.when(position >= self._capacity.get()):
            larger = calls.allocate(2 * position * self._size)
            calls.copy(larger, address, position * self._size)
            calls.free(address)
            self.address.set(larger)
            self._capacity.set(2 * position)
        calls.copy(address + position * self._size, source, self._size)


def _bytes(ty: Any) -> Dim:
    return nbytes(type_shape(ty), str(ty.dtype))


def _flag(calls: Calls, address: Any) -> Any:
    return load(calls.array_at(address, "uint8", 1), 0).astype("int64")


def _run(calls: Calls, body: Graph, inputs: Sequence[Any]) -> list[tuple[Any, Any]]:
    """The address and the type of each result."""
    addresses = calls.run(body.function, inputs, [None] * len(body.outputs))
    return [(address, x.ty) for address, x in zip(addresses, body.outputs, strict=True)]


def _cond(calls: Calls, call: Any, given: list[Any]) -> list[Any]:
    types = list(call.ty.fields)
    results = [_Tensor(calls, ty) for ty in types]

    def branch(name: Any) -> None:
        values = _run(calls, Graph(calls.module[name]), given[1:])
        for result, value in zip(results, values, strict=True):
            result.assign(*value)

    with calls.loops.when(_flag(calls, given[0]) > 0):
        branch(call.args[0])
    with calls.loops.otherwise():
        branch(call.args[1])
    return [result.as_type(ty) for result, ty in zip(results, types, strict=True)]


def _loop(calls: Calls, call: Any, given: list[Any]) -> list[Any]:
    body, count = Graph(calls.module[call.args[0]]), int(call.attrs["state"])
    types, state = list(call.ty.fields), []
    for x, source in zip(call.args[2 : 2 + count], given[1:], strict=False):
        state.append(_Tensor(calls, x.ty))
        state[-1].assign(calls.allocate(_bytes(x.ty)), x.ty)
        calls.copy(state[-1].address.get(), source, _bytes(x.ty))
    stacks = [_Stack(calls, x.ty) for x in body.outputs[1 + count :]]
    running, done = _Cell(calls, _flag(calls, given[0])), _Cell(calls)

    with calls.loops.loop_while(running.get() > 0):
        inputs = [x.as_type(var.ty) for x, var in zip(state, body.inputs, strict=False)]
        (flag, _), *results = _run(calls, body, [*inputs, *given[1 + count :]])
        running.set(_flag(calls, flag))
        calls.free(flag)
        for x, result in zip(state, results, strict=False):
            calls.free(x.address.get())
            x.assign(*result)
        for stack, (address, _) in zip(stacks, results[count:], strict=True):
            stack.put(done.get(), address)
            calls.free(address)
        done.set(done.get() + 1)

    if stacks:
        calls.define(types[count].shape.values[0], done.get())
    last = [x.as_type(ty) for x, ty in zip(state, types, strict=False)]
    return [*last, *(stack.address.get() for stack in stacks)]


def emit(calls: Calls, call: Any, given: list[Any]) -> list[Any]:
    """Run a branch or a loop whose tensor operands are at `given`; returns its results' blocks."""
    name = op_name(call).removeprefix("tessera.")
    calls.enter(name, call.span, {})
    return (_cond if name == "cond" else _loop)(calls, call, given)
