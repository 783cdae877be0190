"""Reading flat Relax: operators, operands and who uses what."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tvm import ir, relax

from tessera_tvm.ir.types import Dim, Value, as_dim
from tessera_tvm.runtime.collectives import KINDS

COLLECTIVES = tuple(f"tessera.{kind}" for kind in KINDS)


def op_name(value: Any) -> str:
    """The operator that a call applies, without "relax."; empty for anything else."""
    if isinstance(value, ir.Call) and isinstance(value.op, ir.Op):
        return str(value.op.name).removeprefix("relax.")
    return ""


def is_control(value: Any) -> bool:
    return op_name(value) in ("tessera.cond", "tessera.loop")


def is_collective(value: Any) -> bool:
    return op_name(value) in COLLECTIVES


def callee(value: ir.Expr) -> ir.GlobalVar | None:
    """Returns the global name of the kernel that `value` calls, or None if it calls no kernel."""
    if not isinstance(value, ir.Call) or is_control(value):
        return None
    names = (x for x in (value.op, *value.args[:1]) if isinstance(x, ir.GlobalVar))
    return next(names, None)


def graph_functions(module: ir.IRModule) -> list[tuple[ir.GlobalVar, relax.Function]]:
    """Returns `main` and the bodies of branches and loops: the functions that are not kernels."""
    items = module.functions_items()
    return [(n, f) for n, f in items if isinstance(f, relax.Function) and "num_input" in f.attrs]


def operands(value: Any) -> Iterator[Value]:
    """The variables and constants that a flat expression reads, sizes and shapes aside."""
    if isinstance(value, ir.Call | ir.Tuple):
        if isinstance(value.ty, ir.PrimType):
            return
        for part in value.args if isinstance(value, ir.Call) else value.fields:
            yield from operands(part)
    elif isinstance(value, ir.TupleGetItem):
        yield value.tuple_value
    elif isinstance(value, ir.Var | ir.GenericConst) and not isinstance(value.ty, ir.PrimType):
        yield value


def substitute(value: Any, mapping: dict[Any, Any]) -> Any:
    """A flat expression with its variables replaced."""
    if isinstance(value, ir.Var | ir.GenericConst):
        return mapping.get(value, value)
    if isinstance(value, ir.Tuple):
        return ir.Tuple([substitute(field, mapping) for field in value.fields])
    if isinstance(value, ir.TupleGetItem):
        return ir.TupleGetItem(substitute(value.tuple_value, mapping), value.index, value.span)
    if isinstance(value, ir.Call) and not isinstance(value.ty, ir.PrimType):
        return with_args(value, *(substitute(arg, mapping) for arg in value.args))
    return value


def with_args(call: Any, *args: Value) -> Value:
    """The same operator and attributes on other arguments."""
    return ir.Call(call.op, list(args), call.attrs, call.ty_args, call.span)


def dims(values: Any) -> tuple[Dim, ...]:
    """An attribute array or a tuple of sizes, as Python ints where they are literal."""
    return tuple(as_dim(v) for v in (values.fields if isinstance(values, ir.Tuple) else values))


def permutation(call: Any) -> tuple[int, ...]:
    """The axes of a `permute_dims`."""
    count = call.args[0].ty.ndim
    if call.attrs.axes is None:
        return tuple(reversed(range(count)))
    return tuple(axis % count for axis in dims(call.attrs.axes))


def reduced_axes(call: Any) -> tuple[int, ...]:
    """The axes of a reduction, in increasing order."""
    count = call.args[0].ty.ndim
    if call.attrs.axis is None:
        return tuple(range(count))
    return tuple(sorted(axis % count for axis in dims(call.attrs.axis)))


class Graph:
    """A flat function's bindings, indexed by variable and by user."""

    def __init__(self, function: Any) -> None:
        self.function = function
        count = int(function.attrs.get("num_input", len(function.params)))
        self.inputs, self.weights = list(function.params)[:count], list(function.params)[count:]
        self.bindings = [binding for block in function.body.blocks for binding in block.bindings]
        self.values = {binding.var: binding.value for binding in self.bindings}
        result = function.body.body
        if isinstance(self.values.get(result), ir.Tuple):
            self.bindings = [b for b in self.bindings if not b.var.same_as(result)]
            result = self.values.pop(result)
        self.outputs = list(result.fields) if isinstance(result, ir.Tuple) else [result]
        self.users: dict[Any, list[Any]] = defaultdict(list)  # None stands for the caller
        for var, value in self.values.items():
            for operand in operands(value):
                self.users[operand].append(var)
        for output in self.outputs:
            self.users[output].append(None)

    def with_bindings(self, bindings: Sequence[Any]) -> Any:
        """The same function with other bindings for the same variables."""
        function, result = self.function, self.function.body.body
        last = relax.VarBinding(result, function.body.blocks[-1].bindings[-1].value)
        return make_function(function.params, [*bindings, last], result, function.attrs.items())


def live_bindings(bindings: Sequence[Any], roots: Sequence[Any]) -> tuple[list[Any], set[Any]]:
    """The bindings that `roots` or other ranks need or that may define a size, and their reads."""
    live, kept = set(roots), []
    for binding in reversed(bindings):
        is_kept = binding.var in live or isinstance(binding, relax.MatchCast)
        if is_kept or is_control(binding.value) or is_collective(binding.value):
            kept.append(binding)
            live.update(operands(binding.value))
    return kept[::-1], live


def make_function(
    parameters: Sequence[Any], bindings: Sequence[Any], result: Any, attrs: Any = None
) -> Any:
    """A function of one dataflow block, from bindings that have their types already."""
    body = relax.SeqExpr([relax.DataflowBlock(list(bindings))], result)
    relax.expr._update_type(body, result.ty)
    return relax.Function(list(parameters), body, result.ty).with_attrs(dict(attrs or {}))
