"""Moves additions to the FMA units, in the loops for which tuning has found that to be faster.

Some cores have units that only add and compare, beside those that multiply and add. A kernel with
no products leaves the latter idle. `a * 1 + b` runs there, and has exactly the bits of `a + b`.
"""

import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.codegen.cpu.tails import rebuilt

AS_FMA = "tessera.additions_as_fma"  # annotates a loop with how many of a store's additions move


def is_plain_addition(node: ir.Expr) -> bool:
    """Tells whether a node adds or subtracts floats, and is not part of an FMA already."""
    if not isinstance(node, tirx.Add | tirx.Sub) or str(node.ty) not in ("float32", "float64"):
        return False
    return not isinstance(node.a, tirx.Mul) and not isinstance(node.b, tirx.Mul)


def move_additions(loop: tirx.For) -> tirx.Stmt:
    if AS_FMA not in loop.annotations:
        return loop
    remaining = int(loop.annotations[AS_FMA])

    def as_fma(node: tirx.Add | tirx.Sub) -> ir.Expr:
        nonlocal remaining
        if remaining <= 0 or not is_plain_addition(node):
            return node
        remaining, dtype = remaining - 1, str(node.ty)
        sign = tirx.const(1 if isinstance(node, tirx.Add) else -1, dtype)
        # LLVM would turn an FMA by a sign that it can see back into an addition.
        hidden = tirx.call_llvm_pure_intrin(dtype, "llvm.arithmetic.fence", sign)
        return tirx.call_intrin(dtype, "tirx.fma", node.b, hidden, node.a)

    return rebuilt(loop, body=tvm_ffi.structural_map(loop.body, ((tirx.Add, tirx.Sub), as_fma)))
