"""Writes TIR functions statement by statement."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tvm import ir, relax, tirx

from tessera_tvm.ir import builder
from tessera_tvm.ir.types import Dim, Shape, Value, as_dim, as_expr, symbols_in, tensor_type

MEANING = "tessera.meaning"


def buffer(name: str, shape: Sequence[Dim], dtype: str, scope: str = "") -> Any:
    sizes = [as_expr(size) for size in shape]
    return tirx.decl_buffer(sizes, dtype, name, scope=scope, layout=None)


def load(source: Any, *index: Any) -> Any:
    return tirx.BufferLoad(source, [as_expr(i) for i in index])


def arrays_of(function: tirx.PrimFunc) -> list[tirx.Buffer]:
    """Returns the parameters that are tensors rather than sizes."""
    return [parameter for parameter in function.params if tirx.is_buffer_var(parameter)]


class Loops:
    """The body of a TIR function under construction. Loops and branches are `with` blocks."""

    def __init__(self) -> None:
        self._scopes: list[list[Any]] = [[]]

    def add(self, statement: Any) -> None:
        self._scopes[-1].append(statement)

    def body(self) -> Any:
        return _sequence(self._scopes[0])

    @contextmanager
    def nested(self, wrap: Callable[[Any], Any]) -> Iterator[None]:
        """Collect the statements written inside, and add `wrap` of them."""
        self._scopes.append([])
        try:
            yield
        finally:
            inner = self._scopes.pop()
        self.add(wrap(_sequence(inner)))

    @contextmanager
    def range(self, extent: Dim, name: str = "i", *, parallel: bool = False) -> Iterator[Any]:
        """A loop from 0. Parallel loops must not nest."""
        extent = as_dim(extent)
        if isinstance(extent, int) and extent == 1:
            with self.nested(lambda body: body):
                yield 0
            return
        var = tirx.Var(name, "int64")
        kind = tirx.ForKind.PARALLEL if parallel else tirx.ForKind.SERIAL
        with self.nested(lambda body: tirx.For(var, as_expr(0), as_expr(extent), kind, body)):
            yield var

    def when(self, condition: Any) -> Any:
        return self.nested(lambda body: tirx.IfThenElse(condition, body, None))

    def otherwise(self) -> Any:
        """The else branch of the `when` block that just ended."""
        last = self._scopes[-1].pop()
        return self.nested(lambda body: tirx.IfThenElse(last.condition, last.then_case, body))

    def loop_while(self, condition: Any) -> Any:
        return self.nested(lambda body: tirx.While(condition, body))

    def let(self, value: Any, name: str = "t") -> Any:
        """Name a scalar, so that it is computed once."""
        value = as_dim(value) if isinstance(value, tirx.IntImm) else value
        if isinstance(value, int | ir.Var):
            return value
        var = tirx.Var(name, value.ty)
        self.add(tirx.Bind(var, value))
        return var

    def local(self, name: str, dtype: str, size: int = 1) -> Any:
        """A small mutable array on the stack."""
        array = buffer(name, (size,), dtype, "local")
        self.add(tirx.AllocBuffer(array))
        return array

    def store(self, target: Any, value: Any, *index: Any) -> None:
        self.add(tirx.BufferStore(target, value, [as_expr(i) for i in index]))


def _sequence(statements: list[Any]) -> Any:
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
    """An operator given as loops: `write(loops, *input_buffers, *result_buffers)`.

    For what is not a map or a reduction, such as a sort or a scatter. The results start
    uninitialised, and scratch memory is one more result. It is never fused. A target that knows
    the `meaning` may compute the results in its own way.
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
