"""Restricts a kernel to arithmetic that gives the same bits on every target."""

import re

import tvm_ffi
from tvm import ir, tirx

from tessera_tvm.base.errors import NumericsError
from tessera_tvm.base.target import GpuTarget, Target
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.tir_nodes import nodes_in
from tessera_tvm.schedules.common.functions import ROUNDED

# The math library's functions that each platform rounds in its own way.
_INEXACT = re.compile(
    r"(a?(sin|cos|tan)h?|atan2|exp(2|10|m1)?|log(2|10|1p)?|erfc?|pow|sigmoid|cbrt|hypot|[lt]gamma)f?"
)


def make_strict(kernel: tirx.PrimFunc, target: Target) -> tirx.PrimFunc:
    """Rejects libm calls, and rounds each multiplication, since back ends form FMAs differently."""
    for call in nodes_in(kernel.body, ir.Call):
        name = op_name(call).rpartition(".")[2]
        name = str(call.args[0].value) if name.endswith("extern") else name
        if found := _INEXACT.fullmatch(name):
            raise NumericsError(
                f"{found[1]} comes from each platform's math library, so its bits would differ",
                code="E_NONDETERMINISTIC",
                phase="compile",
                hints='write it with other operators, or use numerics.profile("deterministic")',
            )

    def rounded(product: tirx.Mul) -> ir.Expr:
        dtype = str(product.ty)
        if not dtype.startswith("float"):
            return product
        if isinstance(target, GpuTarget):
            return tirx.call_pure_extern(dtype, ROUNDED, product)
        return tirx.call_llvm_pure_intrin(dtype, "llvm.arithmetic.fence", product)

    return kernel.with_body(tvm_ffi.structural_map(kernel.body, (tirx.Mul, rounded)))
