"""Replaces an operator by its family's reference wherever its kernel is not to be used.

Below opt level 2 every reference is used, so those levels can serve to check the kernels.
"""

from tvm import ir
from tvm.relax import op as R

from tessera_tvm.base.target import CpuTarget
from tessera_tvm.frontends.ops.normalization import decomposed_group_norm, is_plain_group_norm
from tessera_tvm.ir import ops
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.types import Value, is_float, is_one, numel
from tessera_tvm.passes.context import context
from tessera_tvm.passes.rewrite import ANY, rewriter, rule, rules_of
from tessera_tvm.passes.sanitize import canonicalize, dtypes, guards, indices, statistics
from tessera_tvm.schedules.dispatch import family_of, family_of_operator
from tessera_tvm.schedules.families import FAMILIES

CHOICES = tuple(
    dict.fromkeys(x.switch(name) for x in FAMILIES.values() if x.reference for name in x.anchors)
)

# A reference is expanded after the `sanitize` pass, and its operators need the same repairs.
SANITIZERS = rules_of(canonicalize, dtypes, statistics, indices, guards)
_LONG_REDUCTION, _MAX_PIECES = 1 << 17, 64


def reference_for(call: ir.Call) -> Value | None:
    """Returns what the reference of a call's family makes of it, if there is such a reference."""
    family = family_of_operator(op_name(call))
    if family is None or family.reference is None:
        return None
    with rewriter().also_applying(SANITIZERS):
        results = family.reference(call)
        if isinstance(results, list | tuple):
            results = ir.Tuple(list(results)) if isinstance(call.ty, ir.TupleType) else results[0]
        return emit(results)


@rule(ANY, required=True)
def use_reference(call: ir.Call) -> Value | None:
    family = family_of(call, context().target) if context().opt_level >= 2 else None
    if family and family.reference:
        # Decide once for each original call. Later rules adapt a kept call to its kernel, after
        # which the reference would no longer apply.
        switch, kept = family.switch(op_name(call)), rewriter().notes
        if (rewriter().origin, switch) in kept or context().allows(switch, call.span):
            kept[rewriter().origin, switch] = True
            return None
    return reference_for(call)


@rule("nn.group_norm", required=True)
def decompose_group_norm(call: ir.Call) -> Value | None:
    if not is_plain_group_norm(call):
        return None
    x, gamma, beta = call.args
    return decomposed_group_norm(x, int(call.attrs.num_groups), gamma, beta, call.attrs.epsilon)


@rule("sum", "mean", "max", "min")
def split_long_reduction(call: ir.Call) -> Value | None:
    """Splits a long reduction to one element into two steps, so that threads can share it.

    A CPU's kernel does that itself, except under strict numerics, where it must match a GPU's.
    """
    if isinstance(context().target, CpuTarget) and not context().target.strict:
        return None
    (x,) = call.args
    count, single = numel(shape(x)), is_one(numel(shape(call)))
    if context().opt_level < 2 or not (
        single and isinstance(count, int) and count > _LONG_REDUCTION
    ):
        return None
    pieces = next(n for n in range(_MAX_PIECES, 0, -1) if count % n == 0)
    if pieces == 1 or (op_name(call) == "mean" and not is_float(dtype(x))):
        return None
    reduce, sizes = getattr(R, op_name(call)), (pieces, count // pieces)
    total = ops.in_working_dtype(call, lambda x: reduce(reduce(R.reshape(x, sizes), 1)))
    return R.reshape(total, shape(call))
