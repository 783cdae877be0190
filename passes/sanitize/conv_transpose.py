"""Expands transposed convolutions if a `precision` is set, which applies only to ordinary ones."""

from tvm import ir

from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.schedules.families.transposed import CONV_TRANSPOSE, as_convolution


@rule(CONV_TRANSPOSE.name, required=True)
def expose_convolution_to_precision(call: ir.Call) -> Value | None:
    return as_convolution(call) if context().precision else None
