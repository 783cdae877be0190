"""The calling convention between the host function and its kernels.

A kernel is a C function of raw pointers and sizes, which returns zero unless it fails. Both sides
are generated together, so they need none of the checks in TVM's packed calling convention.
"""

import re

import tvm
from tvm import ir, tirx

from tessera_tvm.ir.loops import Loops

SYMBOL = "tessera.symbol"  # the attribute that overrides a kernel's linker symbol


def symbol_of(name: ir.GlobalVar, kernel: tirx.PrimFunc) -> str:
    plain = "kernel_" + re.sub(r"\W", "_", name.name_hint, flags=re.ASCII)
    return str(kernel.attrs.get(SYMBOL, plain))


def implied_sizes(kernel: tirx.PrimFunc) -> dict[ir.Var, tuple[int, int]]:
    """Maps each symbolic size that occurs only in a buffer's shape to that parameter and axis.

    These sizes are passed as additional arguments, in this order.
    """
    given = set(kernel.params)
    implied: dict[ir.Var, tuple[int, int]] = {}
    for position, parameter in enumerate(kernel.params):
        for axis, size in enumerate(parameter.shape if tirx.is_buffer_var(parameter) else ()):
            if isinstance(size, ir.Var) and size not in given:
                implied.setdefault(size, (position, axis))
    return implied


def c_function(
    name: str, parameters: list[ir.Var], statements: list[tirx.Stmt], llvm: tvm.target.Target
) -> tirx.PrimFunc:
    body = tirx.SeqStmt([*statements, tirx.Return(tirx.IntImm("int32", 0))])
    attrs = {"global_symbol": name, "target": llvm, "tirx.noalias": True}
    return tirx.PrimFunc(parameters, body, ir.PrimType("int32")).with_attrs(attrs)


def fail_if(loops: Loops, condition: ir.Expr) -> None:
    with loops.when(condition):
        loops.add(tirx.Evaluate(tirx.tvm_throw_last_error()))  # this compiles to `return -1`


def call_checked(loops: Loops, function: str, *args: ir.Expr) -> None:
    """Emits a call of a C function, and fails in turn if it returns a status other than zero."""
    fail_if(loops, tirx.NE(tirx.call_extern("int32", function, *args), tirx.IntImm("int32", 0)))
