"""Reads and applies the `trace` of a TIR kernel's plan.

That is a MetaSchedule trace in JSON. MetaSchedule needs static sizes, so for a kernel with symbolic
ones it is an object such as `{"7,256": trace, "90,256": trace}`. The kernel then holds a copy for
each of those sizes, and runs its default schedule at all others.
"""

import functools
import json
from collections.abc import Callable, Mapping

from tvm import ir, s_tir, tirx

from tessera_tvm.base.logging import LOG
from tessera_tvm.ir.loops import arrays_of
from tessera_tvm.ir.types import symbols_in
from tessera_tvm.schedules.common import blocks

Values = tuple[int, ...]  # a value for each of `symbols_of(function)`

TVM_ERRORS = (RuntimeError, ValueError, TypeError, LookupError)  # as TVM's errors arrive


def symbols_of(function: tirx.PrimFunc) -> list[ir.Var]:
    """Returns the symbolic sizes in a function's parameters."""
    found = symbols_in([x.shape if tirx.is_buffer_var(x) else x for x in function.params])
    return [x for x in found if "int" in str(x.ty)]


def specialized(function: tirx.PrimFunc, values: Values) -> tirx.PrimFunc:
    """Returns a copy of a function in which each symbolic size has a value."""
    if not values:
        return function
    pairs = zip(symbols_of(function), values, strict=True)
    constants = {symbol: tirx.IntImm(str(symbol.ty), value) for symbol, value in pairs}
    given = set(function.params)
    parameters = [*function.params, *(x for x in constants if x not in given)]
    explicit = tirx.PrimFunc(parameters, function.body, function.ret_type, attrs=function.attrs)
    return s_tir.renew_defs(explicit.specialize(constants))


def as_json(trace: s_tir.Trace) -> str:
    return json.dumps(trace.as_json(), default=lambda x: x.value)


def by_sizes(text: str) -> dict[Values, str]:
    """Splits a plan's `trace` by sizes. A trace that holds at any size has the key `()`."""
    if not text.lstrip().startswith("{"):
        return {(): text} if text else {}
    return {tuple(map(int, key.split(","))): json.dumps(x) for key, x in json.loads(text).items()}


def joined(traces: Mapping[Values, str]) -> str:
    """Undoes `by_sizes`."""
    if not traces or () in traces:
        return traces.get((), "")
    return json.dumps({",".join(map(str, x)): json.loads(traces[x]) for x in sorted(traces)})


def applies(function: tirx.PrimFunc, text: str) -> bool:
    """Tells whether a plan's `trace`, which may come from a damaged record, fits a function."""
    try:
        for values, trace in by_sizes(text).items():
            blocks.replay(specialized(function, values), trace)
    except TVM_ERRORS as error:
        LOG.debug("a MetaSchedule trace does not apply: %s", error)
        return False
    return True


def scheduled(
    function: tirx.PrimFunc,
    text: str,
    default: Callable[[tirx.PrimFunc], tirx.PrimFunc],
    finish: Callable[[tirx.PrimFunc], tirx.PrimFunc] = lambda function: function,
) -> tirx.PrimFunc:
    """Applies a plan's `trace` and then `finish`, or `default` at the sizes that have no trace."""
    traces = by_sizes(text)
    if () in traces:
        return finish(blocks.apply_trace(function, traces[()]))
    result = default(function)
    for values, trace in traces.items():
        copy = finish(blocks.apply_trace(specialized(function, values), trace))
        arrays = zip(arrays_of(copy), arrays_of(result), strict=True)
        views = [tirx.DeclBuffer(view, data=array.data) for view, array in arrays]
        sizes = zip(symbols_of(result), values, strict=True)
        matches = functools.reduce(
            tirx.And, (tirx.EQ(x, tirx.IntImm(str(x.ty), n)) for x, n in sizes)
        )
        branch = tirx.IfThenElse(matches, tirx.SeqStmt([*views, copy.body]), result.body)
        result = result.with_body(branch)
    return result
