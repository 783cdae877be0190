"""Writes the host's call of a collective, which native/collective.c hands on."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from tvm import ir, tirx

from tessera_tvm.ir import loops
from tessera_tvm.ir.collectives import buffer_bytes, group_of, kind_of
from tessera_tvm.ir.graph import dims
from tessera_tvm.ir.location import location
from tessera_tvm.ir.types import as_expr

if TYPE_CHECKING:
    from tessera_tvm.codegen.host.functions import Calls


def emit(calls: Calls, call: Any, source: Any, target: Any) -> None:
    agreed, splits = (dims(x.values) for x in call.args[-2:])
    description = group_of(call)._asdict() | {
        "kind": kind_of(call),
        "dtype": str(call.attrs["dtype"]),
        "root": int(call.attrs.get("root", -1)),
        "axes": len(agreed),
        "on_gpu": calls.on_gpu and not calls.emulated,
        "where": str(location(call.span)).rpartition("/")[2],
    }
    values = [source, target, *buffer_bytes(call), *agreed, *splits]
    numbers = calls.loops.local("numbers", "int64", len(values))
    for n, value in enumerate(values):
        calls.loops.store(numbers, as_expr(value), n)
    calls.layout.reads_back = True
    calls.checked(
        "tessera_collective",
        ir.StringImm(json.dumps(description)),
        tirx.address_of(loops.load(numbers, 0)),
        as_expr(len(values)),
        as_expr(int(calls.emulated)),
    )
