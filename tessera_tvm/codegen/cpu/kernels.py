"""Lowers a Tile IR kernel to a C function of raw pointers and sizes that returns a status.

The host function is generated along with the kernels, so they need none of the packed calling
convention's checks.
"""

from __future__ import annotations

import re
from typing import Any

import tvm_ffi
from tvm import ir, s_tir, tirx

from tessera_tvm.base import config
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.codegen.cpu.bounds_checks import with_bounds_checks
from tessera_tvm.ir.loops import buffer, load
from tessera_tvm.ir.plan import plan_fields
from tessera_tvm.ir.types import as_dim, as_expr
from tessera_tvm.schedules.common.blocks import apply
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, OFFENDING_VALUE

SYMBOL = "tessera.symbol"
_REGISTER_SIZED = 64  # elements; LLVM may keep an array this small out of memory


def symbol_of(name: Any, function: Any) -> str:
    plain = "kernel_" + re.sub(r"\W", "_", name.name_hint, flags=re.ASCII)
    return str(function.attrs.get(SYMBOL, plain))


def implied_sizes(function: Any) -> dict[Any, tuple[int, int]]:
    """The symbols that only a buffer's shape gives, each with that parameter and axis.

    They become further parameters, in this order.
    """
    given = set(function.params)
    implied: dict[Any, tuple[int, int]] = {}
    for position, parameter in enumerate(function.params):
        for axis, size in enumerate(parameter.shape if tirx.is_buffer_var(parameter) else ()):
            if isinstance(size, ir.Var) and size not in given:
                implied.setdefault(size, (position, axis))
    return implied


def c_function(name: str, parameters: list[Any], statements: list[Any], target: Any) -> Any:
    body = tirx.SeqStmt([*statements, tirx.Return(tirx.IntImm("int32", 0))])
    attrs = {"global_symbol": name, "target": target, "tirx.noalias": True}
    return tirx.PrimFunc(parameters, body, ir.PrimType("int32")).with_attrs(attrs)


def _lower_blocks(function: Any) -> Any:
    """What TVM's pipeline does to a scheduled function, less its simplifier's float rewrites."""
    blocks, loops = s_tir.transform, tirx.transform
    return apply(
        function,
        blocks.CanonicalizeLoop(),
        blocks.LowerInitBlock(),
        blocks.PlanAndUpdateBufferAllocationLocation(),
        blocks.ConvertBlocksToOpaque(),
        blocks.CompactBufferAllocation(),
        blocks.LowerMatchBuffer(),
        blocks.LowerOpaqueBlock(),
        loops.FlattenBuffer(),
        loops.BF16ComputeLegalize(),
        loops.VectorizeLoop(),
        loops.UnrollLoop(),
    )


def _tell_runtime(statement: Any) -> Any:
    """The runtime learns a parallel loop's trip count, and the value that failed a check."""
    if isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL:
        function, value = "tessera_expect_tasks", statement.extent
    elif isinstance(statement, tirx.AttrStmt) and statement.attr_key == OFFENDING_VALUE:
        function, value, statement = "tessera_note", statement.value, statement.body
    else:
        return statement
    call = tirx.call_extern("void", function, as_expr(value).astype("int64"))
    return tirx.SeqStmt([tirx.Evaluate(call), statement])


def _line_aligned(allocation: Any) -> Any:
    """TVM aligns an array on the stack to 16 bytes, where a wide load may straddle two lines."""
    array, size = allocation.buffer, as_dim(allocation.buffer.shape[0])
    if size <= _REGISTER_SIZED:
        return allocation
    itemsize = numpy_dtype(str(array.dtype)).itemsize
    room = buffer(f"{array.name}_room", (size + LINE_BYTES // itemsize,), str(array.dtype), "local")
    gap = (0 - tirx.reinterpret("int64", tirx.address_of(load(room, 0)))) & as_expr(LINE_BYTES - 1)
    start = tirx.address_of(load(room, tirx.truncdiv(gap, as_expr(itemsize))))
    return tirx.SeqStmt([tirx.AllocBuffer(room), tirx.DeclBuffer(array, data=start)])


def _as_bits(tensor: Any, body: Any) -> tuple[Any, Any]:
    """A uint16 buffer in the place of one whose address alone the body uses."""
    bits = buffer(tensor.name, tensor.shape, "uint16")

    def replace(call: Any) -> Any:
        return bits.data if len(call.args) == 1 and tensor.same_as(call.args[0]) else call

    return bits, tvm_ffi.structural_map(body, (ir.Call, replace))


def lower_kernel(name: Any, function: Any, target: Any) -> Any:
    sizes, foreign = implied_sizes(function), plan_fields(function)["family"] == "fallback"
    symbol = symbol_of(name, function)
    if foreign:
        function = _lower_blocks(function.with_attr("target", target))
    parameters, statements, body = [], [], function.body
    for parameter in function.params:
        if tirx.is_buffer_var(parameter):
            # LLVM crashes on any mention of bfloat16. TVM removes it from its own kernels.
            half = str(parameter.dtype) == "bfloat16"
            if half and not foreign:
                parameter, body = _as_bits(parameter, body)
            element = ir.PrimType("bfloat16" if half and foreign else "uint8")
            pointer = tirx.Var(parameter.name, ir.PointerType(element, "global"))
            statements.append(tirx.DeclBuffer(parameter, data=pointer))
            parameter = pointer
        parameters.append(parameter)
    if config.is_set("TESSERA_KERNEL_ASSERT"):
        body = with_bounds_checks(body)
    if not foreign:
        body = tvm_ffi.structural_map(body, (tirx.AllocBuffer, _line_aligned))
    body = tvm_ffi.structural_map(body, ((tirx.For, tirx.AttrStmt), _tell_runtime))
    for key, value in (("device_id", 0), ("device_type", 1)) if foreign else ():  # for workspaces
        body = tirx.AttrStmt("default", key, tirx.IntImm("int32", value), body)
    lowered = c_function(symbol, [*parameters, *sizes], [*statements, body], target)
    if foreign:
        lowered = apply(
            lowered, tirx.transform.BF16StorageLegalize(), tirx.transform.LowerTVMBuiltin()
        )
    return lowered
