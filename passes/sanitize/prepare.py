"""Brings any Relax module into the flat form that the other passes expect, and checks its TIR."""

from functools import partial
from operator import is_

import numpy as np
from tvm import ir, relax

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir import builder, control
from tessera_tvm.ir.graph import Graph, is_control, op_name, operands, substitute
from tessera_tvm.ir.location import location
from tessera_tvm.ir.nodes import CachedBinding, CachedCall, CachedConstant
from tessera_tvm.ir.types import Value
from tessera_tvm.passes.sanitize.kernels import check_kernels


def prepare(module: ir.IRModule) -> ir.IRModule:
    """Inlines calls, makes each function one block with a flat result, and arrays into weights."""
    names, blocks, done = [module.get_global_var("main")], relax.BlockBuilder(module), {}
    for name in names:
        done[name] = _flatten(blocks.get()[name], blocks)
        controls = filter(is_control, Graph(done[name]).values.values())
        names += [x for call in controls for x in call.args if isinstance(x, ir.GlobalVar)]
    kept = dict(blocks.get().functions_items())
    kernels = {n: f for n, f in kept.items() if not isinstance(f, relax.Function)}
    return check_kernels(ir.IRModule(kernels | done))


def _flatten(function: relax.Function, blocks: relax.BlockBuilder) -> relax.Function:
    count = int(function.attrs.get("num_input", len(function.params)))
    with builder.Builder(blocks) as flat:
        parameters = function.params[:]
        flat.adopt_weights(parameters[count:])
        outputs = _leaves(_inline(function.body, {}, blocks.get(), keep=True))
        result = flat.function(parameters[:count], outputs)
    return result.with_attrs(dict(function.attrs.items()) | {"num_input": count})


def _leaves(value: Value) -> list[Value]:
    """Returns the tensors in a possibly nested tuple, in order."""
    value = builder.emit(value)
    if not isinstance(value.ty, ir.TupleType):
        return [value]
    return [x for n in range(len(value.ty.fields)) for x in _leaves(ir.TupleGetItem(value, n))]


def _is_prepared(binding: relax.Binding, mapped: dict[Value, Value]) -> bool:
    """Tells whether emitting a binding again would change nothing but its variable."""
    flat, call = builder.current(), binding.value
    if type(binding) is not CachedBinding or type(call) is not CachedCall or not call.op_name:
        return False
    if any(x in mapped or (type(x) is CachedConstant and x.ty.ndim) for x in call.operands):
        return False
    if binding.var.ty is not call.ty or not all(map(is_, map(flat.emit, call.args), call.args)):
        return False
    return flat.nodes.has_inferred_type(call, flat.blocks.normalize)


def _inline(
    body: relax.SeqExpr, mapped: dict[Value, Value], module: ir.IRModule, keep: bool = False
) -> Value:
    """Emits a body into the open builder and returns its result. `mapped` gains its variables.

    With `keep`, which suits a body that is emitted only once, prepared bindings stay as they are.
    """
    flat = builder.current()
    for binding in flat.nodes.bindings(body):
        borrowed = _kernels_span(binding.value, module)
        if keep and borrowed is None and _is_prepared(binding, mapped):
            flat.append(binding)
            continue
        with flat.at(binding.value.span or borrowed or flat.span):
            value = _substitute(binding.value, mapped)
            if isinstance(binding, relax.MatchCast) and not binding.ty.is_base_of(binding.value.ty):
                mapped[binding.var] = flat.match_cast(value, binding.ty)
            elif isinstance(value, ir.Call) and isinstance(value.op, ir.GlobalVar):
                mapped[binding.var] = _inline_call(value, module)
            elif isinstance(value, relax.If):
                mapped[binding.var] = _inline_if(value, mapped, module)
            elif isinstance(value, relax.Function):
                raise _unsupported("a Relax function inside a function")
            else:
                mapped[binding.var] = flat.emit(value)
    return _substitute(body.body, mapped)


def _kernels_span(value: Value, module: ir.IRModule) -> ir.Span | None:
    """Returns the location of the TIR function that is called, if the call has none itself."""
    if not op_name(value).startswith("call_tir") or value.span is not None:
        return None
    return module[value.args[0]].span if value.args[0] in module.functions else None


def _inline_if(choice: relax.If, mapped: dict[Value, Value], module: ir.IRModule) -> Value:
    def branch(body: relax.SeqExpr) -> list[Value]:
        return _leaves(_inline(body, dict(mapped), module))

    def nested(ty: ir.Type) -> Value:
        is_tuple = isinstance(ty, ir.TupleType)
        return ir.Tuple([nested(part) for part in ty.fields]) if is_tuple else next(results)

    branches = (partial(branch, body) for body in (choice.true_branch, choice.false_branch))
    results = iter(control.cond(substitute(choice.cond, mapped), *branches))
    return builder.emit(nested(choice.ty))


def _inline_call(call: ir.Call, module: ir.IRModule) -> Value:
    callee = module[call.op]
    if not isinstance(callee, relax.Function) or relax.analysis.detect_recursion(module):
        raise _unsupported(f"a direct or recursive call of {call.op.name_hint}")
    sizes = {
        formal: actual
        for parameter, arg in zip(callee.params, call.args, strict=True)
        if isinstance(parameter.ty, relax.TensorType) and parameter.ty.shape is not None
        for formal, actual in zip(parameter.ty.shape.values, arg.ty.shape.values, strict=True)
        if isinstance(formal, ir.Var)
    }
    callee = callee.bind_symbolic_vars(sizes) if sizes else callee
    return _inline(callee.body, dict(zip(callee.params, call.args, strict=True)), module)


def _substitute(value: ir.Expr, mapped: dict[Value, Value]) -> ir.Expr:
    """Replaces an expression's variables through `mapped`, and its arrays with weights."""
    for x in operands(value):
        if x not in mapped and isinstance(x, ir.GenericConst) and x.ty.ndim:
            mapped[x] = builder.constant(np.asarray(x.value.numpy()))
    return substitute(value, mapped)


def _unsupported(what: str) -> CompileError:
    return CompileError(
        f"{what} is not supported",
        code="E_UNSUPPORTED_OP",
        where=location(builder.current().span),
        hints=["call other functions of the module, without recursion"],
    )
