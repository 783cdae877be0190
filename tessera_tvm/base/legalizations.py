"""Notices when a program replaces TVM's definition of one of TVM's own operators.

Such a definition can change what a file compiles to, and no cache key can describe it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tvm import ir
    from tvm_ffi import Function

_ATTRIBUTE = "FLegalize"
_stock: list[tuple[ir.Op, Function]] = []


def remember_stock() -> None:
    """Records the definitions as they are. Call it as soon as TVM has been imported."""
    from tvm import ir

    if not _stock:
        operators = (ir.Op.get(x) for x in ir.Op.list_op_names()[:] if x.startswith("relax."))
        _stock.extend([(op, found) for op in operators if (found := op.get_attr(_ATTRIBUTE))])


def may_be_replaced() -> bool:
    """Tells whether a definition differs from the recorded one, or none was recorded."""
    return not _stock or not all(known.same_as(op.get_attr(_ATTRIBUTE)) for op, known in _stock)
