"""Lays out the operands of attention as the CPU kernel reads them."""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.builder import producer, rank, shape
from tessera_tvm.ir.graph import op_name, with_args
from tessera_tvm.ir.types import Value, is_one, numel
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import rewriter, rule
from tessera_tvm.schedules.common import movement
from tessera_tvm.schedules.families.attention.cpu_plans import panel_width

_LARGEST_MASK = 1 << 22  # elements


def _read_in_place(value: Value) -> Value | None:
    """Rebuilds a view of a concatenation on a `JOIN`, if nothing else uses the concatenation."""
    call = producer(value, "concat", "reshape", "permute_dims", "broadcast_to")
    if call is None or not rewriter().used_once(value):
        return None
    if op_name(call) != "concat":
        inner = _read_in_place(call.args[0])
        return None if inner is None else with_args(call, inner, *call.args[1:])
    parts, axis = call.args[0].fields, (call.attrs.axis or 0) % rank(call)
    return movement.JOIN(*parts, axis=axis) if len(parts) == 2 and axis < rank(call) - 1 else None


@rule("tessera.attention")
def attend_to_parts(call: ir.Call) -> Value | None:
    """Reads a KV cache and the newest keys in place, instead of copying them into one tensor."""
    if context().opt_level < 2 or not isinstance(context().target, CpuTarget):
        return None
    found = [_read_in_place(x) for x in call.args[1:3]]
    if all(x is None for x in found):
        return None
    operands = (old if new is None else new for old, new in zip(call.args[1:], found, strict=False))
    return with_args(call, call.args[0], *operands, *call.args[3:])


@rule("tessera.attention")
def fold_mask(call: ir.Call) -> Value | None:
    """Stores a mask that depends on weights alone, such as a relative position bias.

    Constant folding leaves it, since it is much larger than the tables that it is made from.
    """
    driver, is_wanted = (
        rewriter(),
        isinstance(context().target, CpuTarget) and context().opt_level >= 2,
    )
    if not is_wanted or len(call.args) < 4 or rank(mask := call.args[3]) == 5:
        return None
    size = numel(shape(mask))
    if evaluate.literal(mask) is not None or not isinstance(size, int) or size > _LARGEST_MASK:
        return None
    if ("mask", mask) not in driver.notes:  # layers share the copy
        recipe = evaluate.weight(mask)
        driver.notes["mask", mask] = recipe is not None and driver.weight(recipe, "mask")
    stored = driver.notes["mask", mask]
    return None if isinstance(stored, bool) else with_args(call, *call.args[:3], stored)


@rule("tessera.attention", required=True)
def pack_mask(call: ir.Call) -> Value | None:
    """Transposes and packs a mask, since vectors run along queries. Layers share the copy."""
    target = context().target
    if len(call.args) < 4 or rank(call.args[3]) == 5 or is_one(shape(call.args[3])[2]):
        return None
    if not isinstance(target, CpuTarget):
        return None
    mask = R.permute_dims(call.args[3], (0, 1, 3, 2))
    mask = movement.PACK(mask, width=panel_width(call, target))
    return with_args(call, *call.args[:3], mask)
