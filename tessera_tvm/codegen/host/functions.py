"""Emits the host code of one Relax function: it places the tensors and calls the kernels."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from tvm import ir, relax

from tessera_tvm.codegen.abi import call_checked, implied_sizes, symbol_of
from tessera_tvm.codegen.host.collectives import emit_collective
from tessera_tvm.codegen.host.control_flow import emit_cond, emit_loop
from tessera_tvm.codegen.host.emitter import Addresses, HostEmitter
from tessera_tvm.ir import memory
from tessera_tvm.ir.graph import Graph, is_collective, is_control, op_name
from tessera_tvm.ir.loops import load
from tessera_tvm.ir.ops import FAILURE
from tessera_tvm.ir.types import as_expr


def emit_function(
    host: HostEmitter, graph: Graph, inputs: Addresses, outputs: Sequence[ir.Expr | None]
) -> Addresses:
    """Emits a function inline, and returns the addresses of its results.

    `inputs` and `outputs` are addresses. An output that is None is allocated on the heap.
    """
    blocks, storage = memory.find_blocks(graph)
    offsets = memory.block_offsets(graph.function, blocks)
    arena = host.arena_base + as_expr(host.layout.arena_bytes)
    host.layout.arena_bytes += int(graph.function.attrs[memory.ARENA_BYTES])

    address = dict(zip(graph.inputs, inputs, strict=True))
    for var in graph.weights:
        address[var] = host.weight_base + as_expr(host.weights.offsets[var.name])
    placed: dict[memory.Block, ir.Expr] = {}
    to_free: dict[int, list[ir.Expr]] = defaultdict(list)  # by the position of the last use

    def operand(x: ir.Expr) -> ir.Expr:
        return address[x] if x in address else host.sizes.shared(x)

    def place(block: memory.Block, filled: ir.Expr | None = None) -> ir.Expr:
        """Gives a block its address. `filled` is heap memory that already holds its value."""
        if block.output is not None and outputs[block.output] is not None:
            placed[block] = outputs[block.output]
        elif offsets[block] >= 0:
            placed[block] = arena + as_expr(offsets[block])
        else:
            placed[block] = host.allocate(block.size) if filled is None else filled
            if block.output is None:
                to_free[block.last].append(placed[block])
            return placed[block]
        if filled is not None:
            host.copy(placed[block], filled, block.size)
            host.free(filled)
        return placed[block]

    for position, binding in enumerate(graph.bindings):
        var, value = binding.var, binding.value
        if isinstance(binding, relax.MatchCast):
            sizes = host.read_tensor(address[value], "int64", len(binding.ty.values))
            for n, symbol in enumerate(binding.ty.values):
                host.sizes.define(symbol, load(sizes, n))
        elif isinstance(value, ir.TupleGetItem):
            address[var] = placed[storage[var][0]]
        elif op_name(value) == "call_tir":
            name, arguments = value.args[0], [operand(x) for x in value.args[1].fields]
            host.enter_site(name.name_hint, value, host.module[name].attrs.get(FAILURE))
            results = [place(block) for block in storage[var]]
            _call_kernel(host, value, [*arguments, *results])
            address[var] = results[0]
        elif is_collective(value):
            host.enter_site(op_name(value).removeprefix("tessera."), value)
            (block,) = storage[var]
            address[var] = placed[block] if block in placed else place(block)
            emit_collective(host, value, address.get(value.args[0], 0), address[var])
        elif is_control(value):
            host.enter_site(op_name(value).removeprefix("tessera."), value)
            given = [address[x] for x in value.args if not isinstance(x, ir.GlobalVar)]
            emit = emit_cond if op_name(value) == "tessera.cond" else emit_loop
            results = emit(host, value, given, partial(_emit_body, host))
            for block, filled in zip(storage[var], results, strict=True):
                place(block, filled)
        else:
            address[var] = address[value.args[0]]
        for allocation in to_free.pop(position, ()):
            host.free(allocation)
    return [address[output] for output in graph.outputs]


def _emit_body(host: HostEmitter, body: Graph, inputs: Addresses) -> list[tuple[ir.Expr, ir.Type]]:
    with host.sizes.scope():
        addresses = emit_function(host, body, inputs, [None] * len(body.outputs))
    return [(address, x.ty) for address, x in zip(addresses, body.outputs, strict=True)]


def _call_kernel(host: HostEmitter, call: ir.Call, arguments: Addresses) -> None:
    name, (result_type,) = call.args[0], call.ty_args
    types = [x.ty for x in call.args[1].fields]
    types += result_type.fields if isinstance(result_type, ir.TupleType) else [result_type]
    sizes = [types[n].shape.values[axis] for n, axis in implied_sizes(host.module[name]).values()]
    call_checked(
        host.loops, symbol_of(name, host.module[name]), *arguments, *map(host.sizes.shared, sizes)
    )
