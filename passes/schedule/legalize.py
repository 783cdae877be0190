"""Gives a kernel to every operator that has none, and memory of its own to every output."""

import tvm
from tvm import ir, relax
from tvm.relax import op as R

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir import builder
from tessera_tvm.ir.graph import COLLECTIVES, op_name, operands, substitute
from tessera_tvm.ir.types import HALF_FLOATS, Value
from tessera_tvm.ir.weights import Weight
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import ANY, rewrite, rewriter, rule
from tessera_tvm.passes.schedule.decompose import reference_for
from tessera_tvm.schedules.dispatch import family_of, family_of_operator

# The host function runs these, on tensors in memory.
_CONTROL = ("tessera.cond", "tessera.loop")
_HOST_OPERATORS = ("call_tir", "reshape", "tensor_to_shape", *_CONTROL, *COLLECTIVES)


def _widened(call: ir.Call) -> Value | None:
    """Runs a 16-bit call in float32, since TVM's definitions accumulate in the operands' dtype."""
    if not isinstance(call.ty, relax.TensorType) or str(call.ty.dtype) not in HALF_FLOATS:
        return None
    half = str(call.ty.dtype)
    wide = {
        x: builder.emit(R.astype(x, "float32")) for x in operands(call) if builder.dtype(x) == half
    }
    return R.astype(substitute(call, wide), half) if wide else None


@rule(ANY, required=True)
def use_tvm_definition(call: ir.Call) -> Value | None:
    """Lowers a call that no family accepts to its reference, or else to TVM's own TIR for it."""
    if op_name(call) in _HOST_OPERATORS or family_of(call, context().target) is not None:
        return None
    if (reference := reference_for(call)) is not None:
        return reference
    if (wide := _widened(call)) is not None:
        return wide
    legalize = call.op.get_attr("FLegalize")
    result = None if legalize is None else rewriter().with_tvm(lambda x: legalize(x, call))
    if result is None or result.same_as(call):
        hint = "write it with other Relax operators, or as a TIR function under call_tir"
        if op_name(call).startswith("tessera.") and not family_of_operator(op_name(call)):
            hint = "no family has it as an anchor: import its Family in schedules/families"
        message = f"{call.op.name} has no kernel for these operands"
        raise CompileError(message, code="E_UNSUPPORTED_OP", hints=hint)
    return result


@rule(*_HOST_OPERATORS, required=True)
def constant_in_memory(call: ir.Call) -> Value | None:
    """Stores scalar constants as weights, since only our own kernels take immediates."""
    numbers = [x for x in operands(call) if isinstance(x, ir.GenericConst)]
    stored = {x: rewriter().weight(Weight.of(x.value.numpy())) for x in numbers}
    return substitute(call, stored) if stored else None


def _own_outputs(outputs: list[Value]) -> list[Value]:
    """Copies each output that aliases an input, a weight or another output. Callers own theirs."""
    driver, taken, owned = rewriter(), set(), []
    for output in outputs:
        root = output
        while (view := builder.producer(root, "reshape")) is not None:
            root = view.args[0]
        if root in taken or root not in driver.producers:
            copy = driver.typed(R.broadcast_to(output, builder.shape(output)))
            output = builder.Builder.bind(driver, copy)  # bypasses the driver's CSE
        taken.add(root)
        owned.append(output)
    return owned


def legalize(module: tvm.IRModule) -> tvm.IRModule:
    return rewrite(module, (use_tvm_definition, constant_in_memory), _own_outputs)
