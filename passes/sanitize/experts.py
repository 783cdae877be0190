"""Exposes the matmuls of a mixture of experts to the passes that narrow their operands."""

from tvm import ir

from tessera_tvm.ir.types import Value
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rule
from tessera_tvm.schedules.families.grouped_matmul import as_matmuls, grouped_matmul


@rule(grouped_matmul.name, required=True)
def split_grouped_matmul(call: ir.Call) -> Value | None:
    """Splits a grouped matmul if a `precision` is set, since that applies to plain matmuls."""
    return as_matmuls(call) if context().precision else None
