"""Inspects flat Relax functions: their operators, their operands and the users of each value.

A function is flat if it is a single dataflow block in which no call is nested in another.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from operator import is_

import tvm_ffi
from tvm import ir, relax

from tessera_tvm.ir.node_table import new_call, node_table
from tessera_tvm.ir.nodes import COMPOUNDS, LEAVES, CachedCall
from tessera_tvm.ir.types import Dim, Value, as_dim
from tessera_tvm.runtime.collectives import KINDS

COLLECTIVES = tuple(f"tessera.{kind}" for kind in KINDS)


def op_name(value: ir.Expr | None) -> str:
    """Returns the name of a call's operator without "relax.", or "" for any other value."""
    if type(value) is CachedCall:
        return value.op_name
    if value is not None and isinstance(value, ir.Call) and isinstance(value.op, ir.Op):
        return str(value.op.name).removeprefix("relax.")
    return ""


def is_control(value: ir.Expr) -> bool:
    return op_name(value) in ("tessera.cond", "tessera.loop")


def is_collective(value: ir.Expr) -> bool:
    return op_name(value) in COLLECTIVES


def callee(value: ir.Expr) -> ir.GlobalVar | None:
    """Returns the global name of the kernel that `value` calls, or None if it calls no kernel."""
    if not isinstance(value, ir.Call) or is_control(value):
        return None
    names = (x for x in (value.op, *value.args[:1]) if type(x) is ir.GlobalVar)
    return next(names, None)


def graph_functions(module: ir.IRModule) -> list[tuple[ir.GlobalVar, relax.Function]]:
    """Returns `main` and the bodies of branches and loops: the functions that are not kernels."""
    items = module.functions_items()
    return [(n, f) for n, f in items if isinstance(f, relax.Function) and "num_input" in f.attrs]


def all_values(module: ir.IRModule) -> Iterator[Value]:
    """Yields the value of every binding in the module, leaving out those inside kernels."""
    for _, function in graph_functions(module):
        yield from Graph(function).values.values()


def kernel_calls(module: ir.IRModule) -> dict[ir.GlobalVar, ir.Call]:
    """Returns the first call of each kernel, in the order of those calls."""
    calls: dict[ir.GlobalVar, ir.Call] = {}
    for value in all_values(module):
        if (name := callee(value)) is not None:
            calls.setdefault(name, value)
    return calls


def with_main(module: ir.IRModule, main: relax.Function) -> ir.IRModule:
    """Returns a copy of `module` that has the given `main`."""
    module = ir.IRModule(dict(module.functions_items()))
    module["main"] = main
    return module


def operand_orders(call: ir.Call) -> list[Sequence[Value]]:
    """Returns a binary call's operands, followed by the swapped pair if the operator commutes."""
    return [call.args, call.args[::-1]] if op_name(call) in ("add", "multiply") else [call.args]


def operands(value: ir.Expr) -> Sequence[Value]:
    """Returns the variables and constants that a flat expression reads, but not sizes or shapes."""
    if type(value) not in COMPOUNDS:
        value = node_table().read(value)
    return value.operands if type(value) in COMPOUNDS else (value,) if type(value) in LEAVES else ()


def substitute(value: ir.Expr, mapping: Mapping[Value, Value]) -> ir.Expr:
    """Returns a flat expression with its variables and constants replaced through `mapping`."""
    if type(value) in LEAVES or isinstance(value, ir.Var | ir.GenericConst):
        return mapping.get(value, value)
    if isinstance(value, ir.Tuple):
        fields = [substitute(field, mapping) for field in value.fields]
        return value if all(map(is_, fields, value.fields)) else ir.Tuple(fields)
    if isinstance(value, ir.TupleGetItem):
        return ir.TupleGetItem(substitute(value.tuple_value, mapping), value.index, value.span)
    if isinstance(value, ir.Call) and not isinstance(value.ty, ir.PrimType):
        return with_args(value, *(substitute(arg, mapping) for arg in value.args))
    return value


def with_args(call: ir.Call, *args: Value) -> Value:
    """Returns a call with the same operator, attributes and span, on other arguments."""
    return new_call(call, list(args), call.span)


def dims(values: ir.Tuple | Iterable[Dim]) -> tuple[Dim, ...]:
    """Converts an attribute array or a Relax tuple to sizes, with literals as Python ints."""
    if isinstance(values, tvm_ffi.Array):  # slicing it is much faster than iterating
        return tuple(map(as_dim, values[:]))
    return tuple(map(as_dim, values.fields[:] if isinstance(values, ir.Tuple) else values))


def permutation(call: ir.Call) -> tuple[int, ...]:
    """Returns the axes of a `permute_dims` call, none of them negative."""
    count = call.args[0].ty.ndim
    if (axes := call.attrs.axes) is None:
        return tuple(reversed(range(count)))
    return tuple(axis % count for axis in dims(axes))


def reduced_axes(call: ir.Call) -> tuple[int, ...]:
    """Returns the axes that a reduction reduces, in increasing order and none of them negative."""
    count = call.args[0].ty.ndim
    if call.attrs.axis is None:
        return tuple(range(count))
    return tuple(sorted(axis % count for axis in dims(call.attrs.axis)))


class Graph:
    """Indexes a flat function: `values` gives each variable's value, and `users` its readers."""

    def __init__(self, function: relax.Function) -> None:
        self.function, table = function, node_table()
        parameters = [table.read(x) for x in function.params[:]]
        count = int(function.attrs.get("num_input", len(parameters)))
        self.inputs, self.weights = parameters[:count], parameters[count:]
        self.bindings = table.bindings(function.body)
        self.values = {binding.var: binding.value for binding in self.bindings}
        result = table.read(function.body.body)
        if isinstance(self.values.get(result), ir.Tuple):
            self.bindings = [x for x in self.bindings if x.var is not result]
            result = self.values.pop(result)
        self.outputs = list(result.fields) if isinstance(result, ir.Tuple) else [result]

    @cached_property
    def users(self) -> dict[Value, list[ir.Var | None]]:
        """The variables whose values read each value. None stands for the function's caller."""
        users: dict[Value, list[ir.Var | None]] = defaultdict(list)
        for var, value in self.values.items():
            for operand in operands(value):
                users[operand].append(var)
        for output in self.outputs:
            users[output].append(None)
        return users

    def with_bindings(self, bindings: Sequence[relax.Binding]) -> relax.Function:
        """Returns the function with its bindings replaced by new ones for the same variables."""
        function, result = self.function, self.function.body.body
        last = relax.VarBinding(result, function.body.blocks[-1].bindings[-1].value)
        return make_function(function.params, [*bindings, last], result, function.attrs.items())


def live_bindings(
    bindings: Sequence[relax.Binding], roots: Sequence[Value]
) -> tuple[list[relax.Binding], set[Value]]:
    """Returns the bindings that `roots` need, and the values that those bindings read.

    Collectives are always kept, as other ranks wait for them. So is whatever may define a size.
    """
    live, kept = set(roots), []
    for binding in reversed(bindings):
        is_kept = binding.var in live or isinstance(binding, relax.MatchCast)
        if is_kept or is_control(binding.value) or is_collective(binding.value):
            kept.append(binding)
            live.update(operands(binding.value))
    return kept[::-1], live


def make_function(
    parameters: Sequence[ir.Var],
    bindings: Sequence[relax.Binding],
    result: ir.Var,
    attrs: Mapping[str, object] | Iterable[tuple[str, object]] = (),
) -> relax.Function:
    """Builds a function of one dataflow block, from bindings that are already typed."""
    body = relax.SeqExpr([relax.DataflowBlock(list(bindings))], result)
    relax.expr._update_type(body, result.ty)
    return relax.Function(list(parameters), body, result.ty).with_attrs(dict(attrs))
