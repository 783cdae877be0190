"""Gives users' converters and passes a `relax.BlockBuilder.current()` to emit kernels into."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import NoReturn

import tvm_ffi
from tvm import ir, relax, tirx

from tessera_tvm.base.errors import CompileError, Location
from tessera_tvm.base.scopes import scoped
from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Value

UNCHECKED = "tessera.unchecked"  # marks a user's TIR function, until the sanitizers have read it

# Holds the module of a user's pass while that runs, and None while a converter does.
_PASS_BLOCKS: ContextVar[relax.BlockBuilder | None] = ContextVar("pass_blocks")


def _blocks() -> relax.BlockBuilder:
    return _PASS_BLOCKS.get() or builder.current().blocks


class _CurrentBuilder(relax.BlockBuilder):
    """Forwards to the function that is being built, which may be a branch or a loop's body.

    TVM keeps one stack of builders for all threads, so this one holds no state of its own.
    """

    def emit(self, expr: Value, name_hint: str = "") -> Value:
        expr = self._normalize_python_tuple(expr)
        if (blocks := _PASS_BLOCKS.get()) is None:
            return builder.emit(expr)
        # A pass binds the expression itself, wherever it puts it. Here it only gets its type.
        if expr.ty.is_missing():
            blocks._begin_dataflow_block()
            try:
                ty = blocks.normalize(expr).ty
            finally:
                blocks._end_block()
            if expr.ty.is_missing():  # TVM has typed a flat expression in place
                relax.expr._update_type(expr, ty)
        return expr

    emit_output = emit

    def normalize(self, expr: Value) -> Value:
        return self.emit(expr)

    def call_te(self, func: Callable[..., object], *args: object, **kwargs: object) -> Value:
        kwargs.setdefault("primfunc_name_hint", _kernel_name(func))
        typed = {name: self._typed(x) for name, x in kwargs.items()}
        return super().call_te(func, *map(self._typed, args), **typed)

    def _typed(self, argument: object) -> object:
        if type(argument) in (list, tuple):
            return type(argument)(map(self._typed, argument))  # type: ignore[call-arg, call-overload]
        is_untyped = isinstance(argument, ir.Expr) and argument.ty.is_missing()
        return self.emit(argument) if is_untyped else argument

    def match_cast(self, value: Value, ty: ir.Type, name_hint: str = "") -> Value:
        if _PASS_BLOCKS.get() is not None:
            _refuse("bind a match_cast in a pass", "use the builder_ of your mutator")
        return builder.current().match_cast(value, ty)

    def lookup_binding(self, var: ir.Var) -> Value | None:
        return builder.current().producers.get(var) if _PASS_BLOCKS.get() is None else None

    def add_func(self, func: ir.BaseFunc, func_name: str) -> ir.GlobalVar:
        return _blocks().add_func(as_unchecked(_located(func)), func_name)

    def update_func(self, gv: ir.GlobalVar, updated_func: ir.BaseFunc) -> None:
        _blocks().update_func(gv, as_unchecked(updated_func))

    def get(self) -> ir.IRModule:
        return _blocks().get()

    def dataflow(self) -> AbstractContextManager[None]:
        return nullcontext()  # the whole function is one dataflow block

    def current_block_is_dataflow(self) -> bool:
        return True

    def function(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("start another function", "build it with a new relax.BlockBuilder()")

    def emit_func_output(self, *args: object, **kwargs: object) -> NoReturn:
        _refuse("end the model's function", "return the value instead")


def _located(function: ir.BaseFunc) -> ir.BaseFunc:
    """Gives a kernel the line of the pass that adds it, since its calls have none in the model."""
    if _PASS_BLOCKS.get() is None or not isinstance(function, tirx.PrimFunc):
        return function
    frames = ((x.f_code.co_filename, line) for x, line in traceback.walk_stack(sys._getframe()))
    span = next((to_span(Location(*frame)) for frame in frames if is_user_code(*frame)), None)
    return tirx.PrimFunc(function.params, function.body, function.ret_type, function.attrs, span)


def _refuse(what: str, hint: str) -> NoReturn:
    raise CompileError(f"BlockBuilder.current() cannot {what}", hints=hint)


def _kernel_name(function: Callable[..., object]) -> str:
    name = getattr(getattr(function, "func", function), "__name__", "")
    return name if name.isidentifier() else "te_kernel"


def as_unchecked(function: tvm_ffi.Object) -> tvm_ffi.Object:
    """Marks a TIR function as the user's, and returns any other function unchanged."""
    return function.with_attr(UNCHECKED, True) if isinstance(function, tirx.PrimFunc) else function


@contextmanager
def current_block_builder(blocks: relax.BlockBuilder | None = None) -> Iterator[None]:
    """Makes `BlockBuilder.current()` emit into the open function, or add kernels to `blocks`."""
    relax.BlockBuilder._stack.append(current := _CurrentBuilder())
    try:
        with scoped(_PASS_BLOCKS, blocks):
            yield
    finally:
        relax.BlockBuilder._stack.remove(current)
