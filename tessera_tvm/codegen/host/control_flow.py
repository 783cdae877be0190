"""Emits the host code of branches and loops, with their bodies inlined.

Every result is returned in a block of the heap. A loop frees each state once the next one exists,
so its memory does not grow with the iterations, except for the outputs that it stacks.
"""

from collections.abc import Callable

from tvm import ir, relax

from tessera_tvm.codegen.host.emitter import Addresses, HostEmitter
from tessera_tvm.ir.graph import Graph
from tessera_tvm.ir.loops import Variable, load
from tessera_tvm.ir.types import as_expr, type_nbytes, type_shape

# Emits a body on the given input addresses, and returns the address and type of each result.
EmitBody = Callable[[Graph, Addresses], list[tuple[ir.Expr, ir.Type]]]


class _TensorVariable:
    """Holds the address and the sizes of the tensor that was last assigned to it."""

    def __init__(self, host: HostEmitter, ty: relax.TensorType) -> None:
        self._host, self.address = host, Variable(host.loops, "cell", 0)
        self._sizes = [Variable(host.loops, "cell", 0) for _ in range(ty.ndim)]

    def assign(self, address: ir.Expr, ty: relax.TensorType) -> None:
        self.address.set(address)
        for variable, size in zip(self._sizes, type_shape(ty), strict=True):
            variable.set(size)

    def as_type(self, ty: relax.TensorType) -> ir.Expr:
        """Defines the symbolic sizes that are new in `ty`, and returns the tensor's address."""
        for variable, size in zip(self._sizes, type_shape(ty), strict=True):
            if isinstance(size, ir.Var) and size not in self._host.sizes:
                self._host.sizes.define(size, variable.get())
        return self.address.get()


class _Stack:
    """Stacks a loop's outputs end to end, in a block that doubles in size when it is full."""

    def __init__(self, host: HostEmitter, ty: relax.TensorType) -> None:
        self._host, self._size = host, as_expr(type_nbytes(ty))
        self._capacity = Variable(host.loops, "cell", 1)
        self.address = Variable(host.loops, "cell", host.allocate(self._size))

    def put(self, position: ir.Expr, source: ir.Expr) -> None:
        host, address = self._host, self.address.get()
        with host.loops.when(position >= self._capacity.get()):
            larger = host.allocate(2 * position * self._size, varies=True)
            host.copy(larger, address, position * self._size)
            host.free(address)
            self.address.set(larger)
            self._capacity.set(2 * position)
        host.copy(address + position * self._size, source, self._size)


def _read_flag(host: HostEmitter, address: ir.Expr) -> ir.Expr:
    return load(host.read_tensor(address, "uint8", 1), 0).astype("int64")


def emit_cond(host: HostEmitter, call: ir.Call, given: Addresses, emit_body: EmitBody) -> Addresses:
    """Emits a branch whose tensor operands are at `given`, and returns its results' addresses."""
    types = list(call.ty.fields)
    results = [_TensorVariable(host, ty) for ty in types]

    def branch(name: ir.GlobalVar) -> None:
        values = emit_body(Graph(host.module[name]), given[1:])
        for result, value in zip(results, values, strict=True):
            result.assign(*value)

    with host.loops.when(_read_flag(host, given[0]) > 0):
        branch(call.args[0])
    with host.loops.otherwise():
        branch(call.args[1])
    return [result.as_type(ty) for result, ty in zip(results, types, strict=True)]


def emit_loop(host: HostEmitter, call: ir.Call, given: Addresses, emit_body: EmitBody) -> Addresses:
    """Emits a loop whose tensor operands are at `given`, and returns its results' addresses."""
    body, count = Graph(host.module[call.args[0]]), int(call.attrs["state"])
    types, state = list(call.ty.fields), []
    for x, source in zip(call.args[2 : 2 + count], given[1:], strict=False):
        state.append(_TensorVariable(host, x.ty))
        state[-1].assign(host.allocate(type_nbytes(x.ty)), x.ty)
        host.copy(state[-1].address.get(), source, type_nbytes(x.ty))
    stacks = [_Stack(host, x.ty) for x in body.outputs[1 + count :]]
    running = Variable(host.loops, "cell", _read_flag(host, given[0]))
    done = Variable(host.loops, "cell", 0)

    with host.loops.loop_while(running.get() > 0):
        inputs = [x.as_type(var.ty) for x, var in zip(state, body.inputs, strict=False)]
        (flag, _), *results = emit_body(body, [*inputs, *given[1 + count :]])
        running.set(_read_flag(host, flag))
        host.free(flag)
        for x, result in zip(state, results, strict=False):
            host.free(x.address.get())
            x.assign(*result)
        for stack, (address, _) in zip(stacks, results[count:], strict=True):
            stack.put(done.get(), address)
            host.free(address)
        done.set(done.get() + 1)

    if stacks:
        host.sizes.define(types[count].shape.values[0], done.get())
    last = [x.as_type(ty) for x, ty in zip(state, types, strict=False)]
    return [*last, *(stack.address.get() for stack in stacks)]
