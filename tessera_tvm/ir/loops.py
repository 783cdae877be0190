"""Builds TIR functions one statement at a time."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from tvm import ir, relax, tirx

from tessera_tvm.ir import builder
from tessera_tvm.ir.types import Dim, Shape, Value, as_dim, as_expr, symbols_in, tensor_type

MEANING = "tessera.meaning"  # a function attribute; see `custom_kernel`
ROUTINES = "tessera.routines"  # a kernel's attribute; see `routines_of`
USES_AMX = "tessera.uses_amx"  # marks a kernel that may run only once Linux has permitted AMX


def buffer(name: str, shape: Sequence[Dim], dtype: str, scope: str = "") -> tirx.Buffer:
    sizes = [as_expr(size) for size in shape]
    return tirx.decl_buffer(sizes, dtype, name, scope=scope, layout=None)


def load(source: tirx.Buffer, *index: Dim) -> ir.Expr:
    return tirx.BufferLoad(source, [as_expr(i) for i in index])


def arrays_of(function: tirx.PrimFunc) -> list[tirx.Buffer]:
    """Returns the parameters that are tensors rather than sizes."""
    return [parameter for parameter in function.params if tirx.is_buffer_var(parameter)]


def routines_of(kernel: ir.BaseFunc) -> list[str]:
    """Names the routines that a kernel calls: functions of its module, which kernels may share."""
    return [str(name) for name in kernel.attrs.get(ROUTINES, ())]


class Loops:
    """The body of a TIR function under construction. Loops and branches are `with` blocks."""

    def __init__(self) -> None:
        self._scopes: list[list[tirx.Stmt]] = [[]]
        self._around_while: list[list[tirx.Stmt]] = []  # the scope that holds each open `while`

    def add(self, statement: tirx.Stmt) -> None:
        self._scopes[-1].append(statement)

    def body(self) -> tirx.Stmt:
        return _sequence(self._scopes[0])

    @contextmanager
    def nested(self, wrap: Callable[[tirx.Stmt], tirx.Stmt]) -> Iterator[None]:
        """Collects the statements that are emitted inside, and adds `wrap` of them."""
        self._scopes.append([])
        try:
            yield
        finally:
            inner = self._scopes.pop()
        self.add(wrap(_sequence(inner)))

    @contextmanager
    def range(self, extent: Dim, name: str = "i", *, parallel: bool = False) -> Iterator[Dim]:
        """Opens a loop from 0, and yields its variable. Parallel loops must not be nested."""
        extent = as_dim(extent)
        if isinstance(extent, int) and extent == 1:
            with self.nested(lambda body: body):
                yield 0
            return
        var = tirx.Var(name, "int64")
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        with self.nested(lambda body: tirx.For(var, as_expr(0), as_expr(extent), kind, body)):
            yield var

    def when(self, condition: ir.Expr) -> AbstractContextManager[None]:
        return self.nested(lambda body: tirx.IfThenElse(condition, body, None))

    def otherwise(self) -> AbstractContextManager[None]:
        """Opens the else branch of the `when` block that has just ended."""
        last = self._scopes[-1].pop()
        return self.nested(lambda body: tirx.IfThenElse(last.condition, last.then_case, body))

    @contextmanager
    def loop_while(self, condition: ir.Expr) -> Iterator[None]:
        self._around_while.append(self._scopes[-1])
        with self.nested(lambda body: tirx.While(condition, body)):
            yield
        self._around_while.pop()

    def let(self, value: Dim, name: str = "t") -> Dim:
        """Binds a scalar to a variable, so that it is computed once."""
        value = as_dim(value) if isinstance(value, tirx.IntImm) else value
        if isinstance(value, int | ir.Var):
            return value
        var = tirx.Var(name, value.ty)
        self.add(tirx.Bind(var, value))
        return var

    def local(self, name: str, dtype: str, size: int = 1) -> tirx.Buffer:
        """Allocates a small mutable array on the stack."""
        array = buffer(name, (size,), dtype, "local")
        # Inside a `while`, TVM would move it to the heap and free it at the wrong place.
        [*self._around_while, self._scopes[-1]][0].append(tirx.AllocBuffer(array))
        return array

    def store(self, target: tirx.Buffer, value: ir.Expr, *index: Dim) -> None:
        self.add(tirx.BufferStore(target, value, [as_expr(i) for i in index]))


class Variable:
    """A mutable value on the stack, with the dtype of its first `value`. A Python int is int64."""

    def __init__(self, loops: Loops, name: str, value: Dim) -> None:
        self._loops, self._slot = loops, loops.local(name, str(as_expr(value).ty))
        self.set(value)

    def get(self) -> ir.Expr:
        return load(self._slot, 0)

    def set(self, value: Dim) -> None:
        self._loops.store(self._slot, as_expr(value), 0)


def _sequence(statements: list[tirx.Stmt]) -> tirx.Stmt:
    if len(statements) > 1:
        return tirx.SeqStmt(statements)
    return statements[0] if statements else tirx.Evaluate(0)


def custom_kernel(
    name: str,
    operands: Sequence[Value],
    results: Sequence[tuple[Shape, str]],
    write: Callable[..., None],
    meaning: str = "",
) -> list[Value]:
    """Emits an operator that is written as loops, by `write(loops, *inputs, *results)` on buffers.

    Use it for what is neither a map nor a reduction, such as a sort. Results start uninitialized,
    and scratch memory is one more result. The kernel is never fused. If a kernel family lists the
    `meaning`, that family replaces the loops on the targets that it supports.
    """
    values = [builder.emit(operand) for operand in operands]
    inputs = [buffer(f"x{i}", builder.shape(x), builder.dtype(x)) for i, x in enumerate(values)]
    outputs = [buffer(f"y{i}", *result) for i, result in enumerate(results)]
    loops = Loops()
    write(loops, *inputs, *outputs)
    sizes = symbols_in([as_expr(size) for array in (*inputs, *outputs) for size in array.shape])
    function = tirx.PrimFunc([*inputs, *sizes, *outputs], loops.body())
    function = function.with_attr(MEANING, meaning) if meaning else function
    callee = builder.current().blocks.add_func(function.with_attr("tirx.noalias", True), name)
    types = [tensor_type(*result) for result in results]
    call = builder.emit(relax.call_tir(callee, (*values, *sizes), types))
    return [call] if len(types) == 1 else [builder.emit(call[i]) for i in range(len(types))]
