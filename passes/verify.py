"""Checks the invariants of each IR level. An error names the call and the user's source line."""

from tvm import ir, relax, tirx

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir.graph import (
    Graph,
    callee,
    graph_functions,
    is_collective,
    is_control,
    op_name,
    operands,
)
from tessera_tvm.ir.location import location
from tessera_tvm.ir.nodes import CachedType, CachedVar
from tessera_tvm.ir.plan import PLAN
from tessera_tvm.ir.types import DTYPES, type_shape
from tessera_tvm.ir.weights import active_weights


def _type_problem(module: ir.IRModule, binding: relax.Binding) -> str | None:
    ty = binding.var.ty
    if isinstance(binding, relax.MatchCast):
        sizes = isinstance(ty, relax.ShapeType) and all(isinstance(n, ir.Var) for n in ty.values)
        return None if sizes else "casts to a type that only a run could check"
    if type(ty) is CachedType and ty.dtype_name in DTYPES:
        return None
    for part in ty.fields if isinstance(ty, ir.TupleType) else [ty]:
        if not isinstance(part, relax.TensorType):
            continue
        if not isinstance(part.shape, relax.ShapeExpr):
            return "has a result whose shape cannot be inferred"
        if str(part.dtype) not in DTYPES:
            return f"has a result of the unsupported dtype {part.dtype}"
    return None


def _plan_problem(module: ir.IRModule, binding: relax.Binding) -> str | None:
    name, value = callee(binding.value), binding.value
    if name is not None:
        return None if PLAN in module[name].attrs else "is a kernel without a plan"
    is_view = op_name(value) in ("reshape", "tensor_to_shape") or isinstance(value, ir.TupleGetItem)
    in_host = is_control(value) or is_collective(value) or isinstance(binding, relax.MatchCast)
    return None if is_view or in_host else "belongs to no kernel"


def _lowering_problem(module: ir.IRModule, binding: relax.Binding) -> str | None:
    name = callee(binding.value)
    return None if name is None or isinstance(module[name], tirx.PrimFunc) else "is not TIR"


_CHECKS = {
    "graph": (_type_problem,),
    "schedule": (_type_problem, _plan_problem),
    "tile": (_plan_problem, _lowering_problem),
}


def _interface(module: ir.IRModule) -> tuple[list[str], int]:
    graph = Graph(module["main"])
    return [str(x.ty) for x in graph.inputs], len(graph.outputs)


def verify_interface(before: ir.IRModule, after: ir.IRModule) -> None:
    """Checks that a user's pass kept the interface that callers and weights are laid out for."""
    weights = active_weights()
    stored = (x for _, function in graph_functions(after) for x in Graph(function).weights)
    if _interface(before) != _interface(after) or any(
        (type_shape(x.ty), str(x.ty.dtype)) != (weights[x.name].shape, weights[x.name].dtype)
        for x in stored
    ):
        raise CompileError(
            "the pass changed the types of main's parameters, or the number of its results",
            hints=["keep them as they are, and convert inside the function"],
        )


def verify(module: ir.IRModule, level: str) -> None:
    for _, function in graph_functions(module):
        graph = Graph(function)
        defined = {*graph.inputs, *graph.weights}
        for binding in graph.bindings:
            reads = (x for x in operands(binding.value) if type(x) is CachedVar)
            problems = [f"reads {x.name} before it is defined" for x in reads if x not in defined]
            problems += filter(None, (check(module, binding) for check in _CHECKS[level]))
            if problems:
                raise CompileError(
                    f"in {level} IR, {op_name(binding.value) or binding.var.name} {problems[0]}",
                    where=location(binding.value.span),
                    hints=["if the module or a pass is your own, give every tensor a full type"],
                )
            defined.add(binding.var)
