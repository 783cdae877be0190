"""Rewrites a user's kernel for the host, which passes int64 sizes and never reuses an operand."""

from contextlib import ExitStack

from tvm import ir, s_tir, tirx

from tessera_tvm.ir.accesses import with_values
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.loops import Loops, arrays_of, buffer, load
from tessera_tvm.ir.types import as_dim, symbols_in
from tessera_tvm.passes.sanitize.kernels.signature import BoundCall


def in_host_convention(bound: BoundCall) -> tuple[tirx.PrimFunc, list[ir.Expr]]:
    """Returns the function for a plain `call_tir`, and its operands. Most need no change."""
    function = bound.function
    if _is_plain(bound):
        return function, list(bound.operands)
    inputs, operands, copies = [], [], Loops()
    for parameter, operand in zip(bound.inputs, bound.operands, strict=True):
        if not tirx.is_buffer_var(parameter):
            continue
        if any(map(parameter.same_as, bound.outputs)):
            source = buffer(f"{parameter.name}_in", parameter.shape, str(parameter.dtype))
            _copy(copies, source, parameter)
            parameter = source
        inputs.append(parameter)
        operands.append(operand)
    in_place = op_name(bound.call) == "call_tir_inplace"
    body = _prepended(copies.body(), function.body) if in_place else function.body
    special = with_values(tirx.PrimFunc([*inputs, *bound.outputs], body), bound.values)
    sizes, arrays = symbols_in(list(bound.values.values())), special.params[:]
    parameters = [*arrays[: len(inputs)], *sizes, *arrays[len(inputs) :]]
    kernel = tirx.PrimFunc(parameters, special.body, attrs=function.attrs, span=function.span)
    return kernel.without_attr("global_symbol"), [*operands, *sizes]


def _is_plain(bound: BoundCall) -> bool:
    """Tells whether every scalar is an int64 that is an operand, or a whole size of a buffer."""
    sizes = (size for array in arrays_of(bound.function) for size in array.shape)
    passed = {*bound.inputs, *(size for size in sizes if isinstance(size, ir.Var))}
    numbers = [*bound.values, *(x for x in bound.operands if isinstance(x.ty, ir.PrimType))]
    is_int64 = all(str(x.ty) == "int64" for x in numbers)
    return (
        is_int64 and passed.issuperset(bound.values) and op_name(bound.call) != "call_tir_inplace"
    )


def _copy(loops: Loops, source: tirx.Buffer, target: tirx.Buffer) -> None:
    with ExitStack() as nest:
        index = [
            nest.enter_context(loops.range(as_dim(size.astype("int64")), parallel=axis == 0))
            for axis, size in enumerate(source.shape)
        ]
        loops.store(target, load(source, *index), *index)


def _sequence(*parts: tirx.Stmt) -> tirx.Stmt:
    lists = (part.seq if isinstance(part, tirx.SeqStmt) else [part] for part in parts)
    return tirx.SeqStmt([statement for statements in lists for statement in statements])


def _prepended(first: tirx.Stmt, body: tirx.Stmt) -> tirx.Stmt:
    """Puts a statement before a function's body, inside its root block if it has one."""
    if not isinstance(body, s_tir.SBlockRealize):
        return _sequence(first, body)
    root = body.block
    block = s_tir.SBlock(
        root.iter_vars,
        root.reads,
        root.writes,
        root.name_hint,
        _sequence(first, root.body),
        root.init,
        root.alloc_buffers,
        root.match_buffers,
        root.annotations,
    )
    return s_tir.SBlockRealize(body.iter_values, body.predicate, block)
