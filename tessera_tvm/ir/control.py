"""Builds branches and loops, as calls of `tessera.cond` and `tessera.loop`.

Each body is a function of its own, which every pass treats like `main`. It takes the tensors that
it reads as parameters, and sees the symbolic sizes of the code around it. If the result of a branch
or loop has a symbolic size that is not yet defined, that call defines it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tvm import ir, relax, tirx

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.ir import builder, evaluate, ops
from tessera_tvm.ir.builder import Builder, dtype, emit, rank, shape
from tessera_tvm.ir.graph import is_control, live_bindings, operands, substitute
from tessera_tvm.ir.types import Dim, Value, as_expr, same_dim, symbols_in, tensor_type

Iteration = tuple[Value, Sequence[Value], Sequence[Value]]  # (whether to continue, state, outputs)

_COND = ops.declare("cond", lambda call: call.ty_args[0])
_LOOP = ops.declare("loop", lambda call: call.ty_args[0])


@dataclass(frozen=True)
class _Trace:
    """The bindings that a body emitted, before they are made into a function."""

    bindings: list[relax.Binding]
    results: list[Value]
    captured: list[Value]  # the tensors that the body reads from the code around it
    new_sizes: set[ir.Var]  # the symbolic sizes that exist only inside the body

    def is_outer(self, size: Dim) -> bool:
        return not _mentions(size, self.new_sizes)


def cond(
    predicate: Value,
    if_true: Callable[[], Sequence[Value]],
    if_false: Callable[[], Sequence[Value]],
) -> list[Value]:
    """Emits a branch. Its two sides' results must match in dtype and rank, but not in size."""
    predicate = _as_predicate(predicate)
    if (known := evaluate.constant_value(predicate)) is not None:
        return [emit(x) for x in (if_true if known.all() else if_false)()]
    first, second = _trace(if_true, []), _trace(if_false, [])
    _check_dtypes_and_ranks(first.results, second.results, "the two branches give")
    types = []
    for a, b in zip(first.results, second.results, strict=True):
        pairs = zip(shape(a), shape(b), strict=True)
        sizes = [m if first.is_outer(m) and same_dim(m, n) else _new_size() for m, n in pairs]
        types.append(tensor_type(sizes, dtype(a)))
    captured = list(dict.fromkeys(first.captured + second.captured))
    bodies = [_outline("then", first, captured), _outline("else", second, captured)]
    return _emit_call(_COND, [*bodies, predicate, *captured], types)


def loop(
    running: Value, state: Sequence[Value], body: Callable[[list[Value]], Iteration]
) -> tuple[list[Value], list[Value]]:
    """Emits a loop that repeats `body` while `running`. Returns the last state and stacked outputs.

    `body` is traced again each time that it is found to change a size of the state.
    """
    running, state = _as_predicate(running), [emit(x) for x in state]
    parameters, varying, trace = _trace_to_fixed_point(state, body)
    outputs = trace.results[1 + len(state) :]
    if any(not trace.is_outer(n) or _mentions(n, varying) for x in outputs for n in shape(x)):
        raise ModelImportError(
            "a loop stacks outputs whose size may change from one iteration to the next",
            code="E_UNSUPPORTED_OP",
            hints="keep them in the loop's state, and concatenate there",
        )
    types = [
        tensor_type([_new_size() if _mentions(n, varying) else n for n in shape(x)], dtype(x))
        for x in parameters
    ]
    count = _new_size("iterations")
    types += [tensor_type((count, *shape(x)), dtype(x)) for x in outputs]
    function = _outline("body", trace, [*parameters, *trace.captured])
    results = _emit_call(
        _LOOP, [function, running, *state, *trace.captured], types, state=len(state)
    )
    return results[: len(state)], results[len(state) :]


def _trace_to_fixed_point(
    state: list[Value], body: Callable[[list[Value]], Iteration]
) -> tuple[list[Value], set[ir.Var], _Trace]:
    """Traces a loop's body, with a new symbol for each size of the state that the body changes."""
    shapes: list[list[Dim]] = [list(shape(x)) for x in state]
    varying: set[ir.Var] = set()

    def iterate(*parameters: Value) -> list[Value]:
        running, after, outputs = body(list(parameters))
        after = [emit(x) for x in after]
        _check_dtypes_and_ranks(state, after, "a loop's state before and after an iteration is")
        return [_as_predicate(running), *after, *outputs]

    while True:
        types = map(tensor_type, shapes, map(dtype, state))
        parameters = [relax.Var(f"state{n}", ty) for n, ty in enumerate(types)]
        trace = _trace(iterate, parameters)
        changed = [
            (sizes, axis)
            for sizes, after in zip(shapes, trace.results[1:], strict=False)
            for axis, size in enumerate(shape(after))
            if not _mentions(sizes[axis], varying) and not same_dim(sizes[axis], size)
        ]
        if not changed:
            return parameters, varying, trace
        for sizes, axis in changed:
            sizes[axis] = _new_size()
            varying.add(sizes[axis])


def _new_size(name: str = "size") -> ir.Var:
    return tirx.Var(name, "int64")


def _mentions(size: Dim, symbols: set[ir.Var]) -> bool:
    return not symbols.isdisjoint(symbols_in(as_expr(size)))


def _as_predicate(value: Value) -> Value:
    value = emit(value)
    if dtype(value) != "bool" or any(isinstance(n, int) and n != 1 for n in shape(value)):
        message = f"a condition must be one bool, not {dtype(value)}{list(shape(value))}"
        raise ModelImportError(message, hints="reduce it with any or all")
    return emit(relax.op.reshape(value, ())) if rank(value) else value


def _check_dtypes_and_ranks(first: Sequence[Value], second: Sequence[Value], what: str) -> None:
    a, b = ([f"{dtype(x)} of rank {rank(x)}" for x in side] for side in (first, second))
    if a != b:
        raise ModelImportError(
            f"{what} ({', '.join(a)}) and ({', '.join(b)})",
            code="E_UNSUPPORTED_OP",
            hints="dtypes and ranks must be known before the model runs",
        )


def _free_variables(
    bindings: Sequence[relax.Binding], results: Sequence[Value], parameters: Sequence[Value]
) -> list[Value]:
    own = {*parameters, *(binding.var for binding in bindings)}
    read = [*(x for binding in bindings for x in operands(binding.value)), *results]
    return [x for x in dict.fromkeys(read) if isinstance(x, ir.Var) and x not in own]


def _trace(body: Callable[..., Sequence[Value]], parameters: list[Value]) -> _Trace:
    outer = builder.current()
    inner = Builder(outer.blocks)
    inner.span, inner.producers = outer.span, outer.producers
    inner.weight_of, inner.folded = outer.weight_of, outer.folded
    with inner:
        results = [emit(x) for x in body(*parameters)]
        bindings, _ = live_bindings(inner.bindings, results)
    captured = _free_variables(bindings, results, parameters)
    new_sizes = set()
    for binding in bindings:
        if isinstance(binding, relax.MatchCast):
            new_sizes.update(symbols_in(binding.ty))
        elif is_control(binding.value):
            new_sizes.update(symbols_in(binding.var.ty))
    new_sizes -= set(symbols_in([x.ty for x in (*parameters, *captured)]))
    return _Trace(bindings, results, [x for x in captured if not evaluate.weight(x)], new_sizes)


def _outline(name: str, trace: _Trace, inputs: Sequence[Value]) -> ir.GlobalVar:
    """Adds a trace to the module as a function. Constants from outside become its own weights."""
    outer = builder.current()
    mapped = {x: relax.Var(x.name, x.ty) for x in inputs}
    free = _free_variables(trace.bindings, trace.results, inputs)
    constants = {x: evaluate.weight(x) for x in free}
    with Builder(outer.blocks) as inner:
        mapped |= {x: inner.weight(weight, x.name) for x, weight in constants.items() if weight}
        for binding in trace.bindings:
            mapped[binding.var] = inner.rebind(binding, substitute(binding.value, mapped))
        results = [mapped.get(x, x) for x in trace.results]
        function = inner.function([mapped[x] for x in inputs], results)
    # TVM would merge equal functions, although their symbols belong to different scopes.
    serial = len(outer.blocks.get().functions)
    return outer.blocks.add_func(function.with_attr("serial", serial), f"{name}_{serial}")


def _emit_call(op: ir.Op, args: list[Value], types: list[ir.Type], **attrs: int) -> list[Value]:
    call = ir.Call(op, args, ir.make_node("ir.DictAttrs", **attrs), [ir.TupleType(types)])
    whole = emit(call)
    return [emit(ir.TupleGetItem(whole, n)) for n in range(len(types))]
