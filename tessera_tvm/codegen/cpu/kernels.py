"""Lowers a CPU kernel from Tile IR to a C function, in the calling convention of `abi`."""

import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from tessera_tvm.base import config
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.codegen.abi import c_function, implied_sizes, symbol_of
from tessera_tvm.codegen.cpu.adders import move_additions
from tessera_tvm.codegen.cpu.bounds_checks import with_bounds_checks
from tessera_tvm.codegen.cpu.indices import with_wide_indices
from tessera_tvm.codegen.cpu.tails import peel_tails, rebuilt
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.loops import buffer, load
from tessera_tvm.ir.plan import PLAN, plan_fields
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.ir.types import as_dim, as_expr
from tessera_tvm.schedules.common.blocks import apply, with_safe_vectors
from tessera_tvm.schedules.cpu.emitter import LINE_BYTES, OFFENDING_VALUE
from tessera_tvm.schedules.gpu.launches import array_bytes

_REGISTER_SIZED = 64  # elements; LLVM may keep an array this small in registers
# An array of a kernel from TVM goes on the stack up to the first size, where it may become
# accumulators, and on the heap beyond the second, whatever its scope.
_ACCUMULATOR_BYTES, _STACK_BYTES = 4 << 10, 16 << 10


def _lower_blocks(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Runs TVM's lowering of scheduled blocks, without its simplifier's unsafe float rewrites."""
    blocks, loops = s_tir.transform, tirx.transform
    flat = apply(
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
    )
    flat = with_safe_vectors(flat)
    body = tvm_ffi.structural_map(_place_arrays(flat.body), (tirx.For, _serial_inside))
    if not any(loop.kind == tirx.ForKind.VECTORIZED for loop in nodes_in(body, tirx.For)):
        return apply(flat.with_body(body), loops.UnrollLoop())
    body = tvm_ffi.structural_map(body, (tirx.For, move_additions))
    vectors = apply(peel_tails(flat.with_body(body)), loops.VectorizeLoop())
    body = tvm_ffi.structural_map(with_wide_indices(vectors.body), (tirx.Broadcast, _as_bits))
    return apply(vectors.with_body(body), loops.UnrollLoop())


def _as_bits(vector: tirx.Broadcast) -> ir.Expr:
    """Broadcasts a bfloat16 value as its bits, the only form that TVM can then store."""
    if str(vector.value.ty) != "bfloat16" or op_name(vector.value) != "tirx.reinterpret":
        return vector
    return tirx.reinterpret(str(vector.ty), tirx.Broadcast(vector.value.args[0], vector.lanes))


def _place_arrays(body: tirx.Stmt) -> tirx.Stmt:
    """Gives each array the scope that makes TVM put it on the stack or the heap, by its size."""
    moved: dict[tirx.Buffer, tirx.Buffer] = {}
    for array in (x.buffer for x in nodes_in(body, tirx.AllocBuffer)):
        size, scope = array_bytes(array), array.scope()
        if not isinstance(size, int) or size > _STACK_BYTES:
            scope = "global"
        elif size <= _ACCUMULATOR_BYTES and scope == "global" and not _is_addressed(array, body):
            scope = "local"
        if scope != array.scope():
            moved[array] = buffer(array.name, array.shape, str(array.dtype), scope)
    return tvm_ffi.structural_map(body, (ir.Var, lambda x: moved.get(x, x))) if moved else body


def _is_addressed(array: tirx.Buffer, body: tirx.Stmt) -> bool:
    """Tells whether the body takes a pointer to an array, whose type names the array's scope."""
    return any(array.same_as(x) for call in nodes_in(body, ir.Call) for x in call.args)


def _serial_inside(loop: tirx.For) -> tirx.Stmt:
    """Makes the parallel loops inside a parallel loop serial, since TVM cannot nest them."""

    def serial(inner: tirx.For) -> tirx.Stmt:
        is_parallel = inner.kind == tirx.ForKind.PARALLEL
        return rebuilt(inner, kind=tirx.ForKind.SERIAL) if is_parallel else inner

    if loop.kind != tirx.ForKind.PARALLEL:
        return loop
    return rebuilt(loop, body=tvm_ffi.structural_map(loop.body, (tirx.For, serial)))


def _notify_runtime(statement: tirx.For | tirx.AttrStmt) -> tirx.Stmt:
    """Passes the runtime a parallel loop's trip count, or the value that failed a check."""
    if isinstance(statement, tirx.For) and statement.kind == tirx.ForKind.PARALLEL:
        function, value = "tessera_expect_tasks", statement.extent
    elif isinstance(statement, tirx.AttrStmt) and statement.attr_key == OFFENDING_VALUE:
        function, value, statement = "tessera_note", statement.value, statement.body
    else:
        return statement
    call = tirx.call_extern("void", function, as_expr(value).astype("int64"))
    return tirx.SeqStmt([tirx.Evaluate(call), statement])


def _align_to_cache_line(allocation: tirx.AllocBuffer) -> tirx.Stmt:
    """Aligns a stack array. At TVM's 16 bytes, a wide load could straddle two cache lines."""
    array, size = allocation.buffer, as_dim(allocation.buffer.shape[0])
    if size <= _REGISTER_SIZED:
        return allocation
    itemsize = numpy_dtype(str(array.dtype)).itemsize
    room = buffer(f"{array.name}_room", (size + LINE_BYTES // itemsize,), str(array.dtype), "local")
    gap = (0 - tirx.reinterpret("int64", tirx.address_of(load(room, 0)))) & as_expr(LINE_BYTES - 1)
    start = tirx.address_of(load(room, tirx.truncdiv(gap, as_expr(itemsize))))
    return tirx.SeqStmt([tirx.AllocBuffer(room), tirx.DeclBuffer(array, data=start)])


def _hide_value(binding: tirx.Bind) -> tirx.Stmt:
    """Passes a bound integer through the stack, from where LLVM moves it back to a register.

    TVM's analyzer substitutes each visible binding into every later condition and tries to prove
    it. With symbolic sizes, that takes several times as long as LLVM does.
    """
    if not str(binding.var.ty).startswith("int"):
        return binding
    slot = buffer(binding.var.name, (1,), str(binding.var.ty), "local")
    store = tirx.BufferStore(slot, binding.value, [as_expr(0)])
    return tirx.SeqStmt([tirx.AllocBuffer(slot), store, tirx.Bind(binding.var, load(slot, 0))])


def _as_uint16(tensor: tirx.Buffer, body: tirx.Stmt) -> tuple[tirx.Buffer, tirx.Stmt]:
    """Replaces a bfloat16 buffer, of which the body uses only the address, with a uint16 one."""
    bits = buffer(tensor.name, tensor.shape, "uint16")

    def replace(call: ir.Call) -> ir.Expr:
        return bits.data if len(call.args) == 1 and tensor.same_as(call.args[0]) else call

    return bits, tvm_ffi.structural_map(body, (ir.Call, replace))


def is_from_tvm(function: tirx.PrimFunc) -> bool:
    """Tells whether a kernel arrived as TIR, rather than being written by one of our emitters."""
    return PLAN in function.attrs and plan_fields(function)["family"] == "fallback"


def lower_kernel(
    name: ir.GlobalVar, function: tirx.PrimFunc, target: tvm.target.Target
) -> tirx.PrimFunc:
    """Lowers one kernel. A fallback kernel comes from TVM, and needs TVM's passes too."""
    sizes, from_tvm = implied_sizes(function), is_from_tvm(function)
    symbol = symbol_of(name, function)
    if from_tvm:
        function = _lower_blocks(function.with_attr("target", target))
    parameters, statements, body = [], [], function.body
    for parameter in function.params:
        if tirx.is_buffer_var(parameter):
            # LLVM crashes on any mention of bfloat16. TVM removes it from its own kernels.
            half = str(parameter.dtype) == "bfloat16"
            if half and not from_tvm:
                parameter, body = _as_uint16(parameter, body)
            element = ir.PrimType("bfloat16" if half and from_tvm else "uint8")
            pointer = tirx.Var(parameter.name, ir.PointerType(element, "global"))
            statements.append(tirx.DeclBuffer(parameter, data=pointer))
            parameter = pointer
        parameters.append(parameter)
    if config.is_set("TESSERA_KERNEL_ASSERT"):
        body = with_bounds_checks(body)
    if not from_tvm:
        body = tvm_ffi.structural_map(body, (tirx.AllocBuffer, _align_to_cache_line))
        body = tvm_ffi.structural_map(body, (tirx.Bind, _hide_value))
    body = tvm_ffi.structural_map(body, ((tirx.For, tirx.AttrStmt), _notify_runtime))
    if not from_tvm:
        return c_function(symbol, [*parameters, *sizes], [*statements, body], target)
    for key, value in (("device_id", 0), ("device_type", 1)):  # TVM's workspaces need these
        body = tirx.AttrStmt("default", key, tirx.IntImm("int32", value), body)
    lowered = c_function(symbol, [*parameters, *sizes], [*statements, body], target)
    return apply(lowered, tirx.transform.BF16StorageLegalize(), tirx.transform.LowerTVMBuiltin())
