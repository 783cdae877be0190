"""Emits the host's call of a collective, which the native runtime forwards to the transport."""

import json

from tvm import ir, tirx

from tessera_tvm.base.target import GpuTarget
from tessera_tvm.codegen.abi import call_checked
from tessera_tvm.codegen.host.emitter import HostEmitter
from tessera_tvm.ir import loops
from tessera_tvm.ir.collectives import buffer_bytes, group_of, kind_of
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.location import location
from tessera_tvm.ir.types import Dim, as_expr


def emit_collective(host: HostEmitter, call: ir.Call, source: Dim, result: ir.Expr) -> None:
    """Emits the call, given the addresses of its buffers. `source` is 0 if there is no operand."""
    checked_shape, splits = (dims(x.values) for x in call.args[-2:])
    emulated = isinstance(host.target, GpuTarget) and host.target.emulated
    description = group_of(call)._asdict() | {
        "kind": kind_of(call),
        "dtype": str(call.attrs["dtype"]),
        "root": int(call.attrs.get("root", -1)),
        "axes": len(checked_shape),
        "on_gpu": isinstance(host.target, GpuTarget) and not emulated,
        "where": str(location(call.span)).rpartition("/")[2],
    }
    values = [source, result, *buffer_bytes(call), *checked_shape, *splits]
    numbers = host.loops.local("numbers", "int64", len(values))
    for n, value in enumerate(values):
        host.loops.store(numbers, as_expr(value), n)
    host.layout.reads_back = True
    address = tirx.address_of(loops.load(numbers, 0))
    arguments = ir.StringImm(json.dumps(description)), address, as_expr(len(values))
    call_checked(host.loops, "tessera_collective", *arguments, as_expr(int(emulated)))
