"""Compiles a part of a kernel as a *routine*: a function that all kernels with that part call.

LLVM then compiles the part once for a model, and the cache of object files serves other models.
A routine is emitted once in a process, and is named after its constants.
"""

import inspect
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Concatenate, ParamSpec

from tvm import ir, tirx

from tessera_tvm.base import hashing
from tessera_tvm.ir.loops import buffer
from tessera_tvm.schedules.cpu.emitter import CpuEmitter

_P = ParamSpec("_P")


@dataclass(frozen=True)
class _Parameter:
    """Stands for an argument whose value the routine gets at run time."""

    dtype: str
    is_array: bool


def call_routine(
    e: CpuEmitter,
    emit: Callable[Concatenate[CpuEmitter, _P], None],
    *args: _P.args,
    **kwargs: _P.kwargs,
) -> None:
    """Emits a call of a routine that does what `emit(e, *args)` would emit in its place.

    Flat arrays and scalar expressions, also within tuples, are passed at run time. Each other value
    is a constant of the routine, so a size is best given as an expression. The routine must not
    fail, nor open a parallel loop, and an array that it writes must be passed only once.
    """
    assert not kwargs
    if not e.calls_routines:
        return emit(e, *args, **kwargs)
    values: list[ir.Expr] = []
    lengths: list[ir.Expr] = []  # these come last, since only bounds checks read them

    def abstract(value: Hashable, name: str) -> Hashable:
        if not isinstance(value, ir.Expr):
            return value
        if not tirx.is_buffer_var(value):
            values.append(value)
            return _Parameter(str(value.ty), is_array=False)
        values.append(value.data)
        lengths.append(value.shape[0])
        return _Parameter(str(value.dtype), is_array=True)

    symbol, function = _define(emit, _map_leaves(abstract, args, ""), e.strict, e.fma)
    e.routines[symbol] = function
    e.add(tirx.Evaluate(tirx.call_extern("void", symbol, *values, *lengths)))


@lru_cache(maxsize=256)
def _define(
    emit: Callable[..., None], signature: tuple[Hashable, ...], strict: bool, fma: bool
) -> tuple[str, tirx.PrimFunc]:
    e = CpuEmitter()
    e.strict, e.fma = strict, fma
    parameters: list[ir.Var] = []
    lengths: list[ir.Var] = []

    def declare(value: Hashable, name: str) -> Hashable:
        if not isinstance(value, _Parameter):
            return value
        if not value.is_array:
            parameters.append(tirx.Var(name, value.dtype))
            return parameters[-1]
        lengths.append(tirx.Var(f"{name}_length", "int64"))
        array = buffer(name, lengths[-1:], value.dtype)
        parameters.append(tirx.Var(f"{name}_data", array.data.ty))
        e.add(tirx.DeclBuffer(array, data=parameters[-1]))
        return array

    names = list(inspect.signature(emit).parameters)[1:]
    emit(e, *(_map_leaves(declare, *x) for x in zip(signature, names, strict=True)))
    function = tirx.PrimFunc([*parameters, *lengths], e.body()).with_attr("tirx.noalias", True)
    digest = hashing.digest(repr((emit.__module__, signature, strict, fma)).encode())
    return f"{emit.__name__.lstrip('_')}_{digest[:16]}", function


def _map_leaves(
    function: Callable[[Hashable, str], Hashable], tree: Hashable, name: str
) -> Hashable:
    """Maps the values in nested tuples. `function` also gets a name for each, from their fields."""
    if not isinstance(tree, tuple):
        return function(tree, name)
    fields = getattr(tree, "_fields", None)
    parts = zip(tree, fields or range(len(tree)), strict=True)
    mapped = [_map_leaves(function, part, f"{name}_{field}") for part, field in parts]
    return getattr(tree, "_make", tuple)(mapped)
