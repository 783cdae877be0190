"""Chooses the integers that a TIR kernel is checked on, from what the kernel does with them.

An integer that is only computed with takes a wide range, so that a wrong candidate shows. One that
may steer an access or a loop must stay within what is safe.
"""

from collections import defaultdict
from collections.abc import Iterable

from tvm import ir, s_tir, tirx

from tessera_tvm.ir.graph import op_name
from tessera_tvm.ir.loops import arrays_of
from tessera_tvm.ir.tir_nodes import DIVISIONS, nodes_in

Range = tuple[int, int]  # the lowest value, and one more than the highest

_DATA, _DIVISOR, _STEERING, _ONE = (-100, 100), (1, 100), (0, 2), (1, 2)


def _mentioned(nodes: Iterable[ir.Expr]) -> set[ir.Var]:
    return {var for node in nodes for var in nodes_in(node, ir.Var)}


def integer_ranges(function: tirx.PrimFunc) -> list[Range]:
    """Returns the range for each array among a function's parameters, should it hold integers."""
    body = function.body
    stores, loads = nodes_in(body, tirx.BufferStore), nodes_in(body, ir.TensorLoad)
    sources = defaultdict[ir.Var, set[ir.Var]](set)  # what each array or variable is computed from
    flows = [(x.buffer, x.value) for x in stores]
    flows += [(x.var, x.value) for kind in (tirx.Bind, tirx.Let) for x in nodes_in(body, kind)]
    flows += [(x.buffer, x.data) for x in nodes_in(body, tirx.DeclBuffer)]
    for realize in nodes_in(body, s_tir.SBlockRealize):
        flows += zip((x.var for x in realize.block.iter_vars), realize.iter_values, strict=True)
        flows += [(x.buffer, x.source.source) for x in realize.block.match_buffers]
    for var, value in flows:
        sources[var] |= _mentioned([value])

    def feeding(nodes: Iterable[ir.Expr]) -> set[ir.Var]:
        found = _mentioned(nodes)
        while new := {x for var in found for x in sources[var]} - found:
            found |= new
        return found

    steering = [x for loop in nodes_in(body, tirx.For) for x in (loop.min, loop.extent)]
    for kind in (tirx.While, tirx.AssertStmt, tirx.IfThenElse):
        steering += (x.condition for x in nodes_in(body, kind))
    steering += (x.b for kind in (tirx.LShift, tirx.RShift) for x in nodes_in(body, kind))
    steering += (x for x in nodes_in(body, ir.Call) if op_name(x).endswith("call_extern"))
    steering += (x.value for x in nodes_in(body, tirx.Evaluate))
    bounds = defaultdict[ir.Var, list[int]](list)  # the dimensions that an array directly indexes
    for array, at in [
        *((x.buffer, x.indices) for x in stores),
        *((x.source, x.indices) for x in loads),
    ]:
        for index, size in zip(at, array.shape, strict=True):
            index = index.value if isinstance(index, tirx.Cast) else index
            if isinstance(index, ir.TensorLoad) and isinstance(size, tirx.IntImm):
                bounds[index.source].append(size.value)
            else:
                steering.append(index)
    steers = feeding([*steering, *(x for array in bounds for x in sources[array])])
    divisors = feeding(x.b for kind in DIVISIONS for x in nodes_in(body, kind))

    def range_of(array: tirx.Buffer) -> Range:
        if array in divisors:
            return _ONE if array in steers or array in bounds else _DIVISOR
        if array in steers:
            return _STEERING
        return (0, max(min(bounds[array]), 1)) if array in bounds else _DATA

    return [*map(range_of, arrays_of(function))]
