"""Reduces the traces of a search to the fewest cases, and gives the variables their ranges."""

import dataclasses
from collections.abc import Hashable, Sequence

import sympy
import torch

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch.capture import state_aliasing, value_numbering
from tessera_tvm.frontends.torch.capture.dynamic_inputs import Leaf, Variables, is_size
from tessera_tvm.frontends.torch.capture.search import SearchResult
from tessera_tvm.frontends.torch.capture.traces import Trace
from tessera_tvm.frontends.torch.exported_model import Case, ExportedModel, Region, Variable
from tessera_tvm.frontends.torch.fx.programs import example_of
from tessera_tvm.frontends.torch.tensors import NUMBER_TYPES
from tessera_tvm.frontends.torch.tracing.size_conditions import Substitution
from tessera_tvm.runtime.signature import IN_ORDER, Layout

_RANGE_HINT = "narrow that range in dynamic_shapes, or use torch.export.Dim.AUTO"


def merge(
    name: str, found: SearchResult, leaves: Sequence[Leaf], variables: Variables
) -> ExportedModel:
    """Joins a search's traces into a model, leaving out any state that changes no result."""
    traces = _usable(found.traces)
    state_aliasing.check(traces, found.start)
    cases = _deduplicated([trace.case for trace in traces])
    has_slots = any(case.writes or case.stage for case in cases)
    has_state = has_slots and not value_numbering.is_stateless(cases, found.start.slots)
    cases = [case for case in cases if has_state or case.stage == 0]
    ordered = (x.case.parameters for x in traces if IN_ORDER in repr(x.case.parameters))
    cases[0] = dataclasses.replace(cases[0], parameters=next(ordered, cases[0].parameters))
    bounds = {x: _range(x, stated, traces) for x, stated in found.bounds.items()}
    for variable in (x for x in variables.bounds if x in variables.required):
        _check_range(variable, variables.bounds[variable], bounds[variable], cases)
    bounds |= {x: stated for x, stated in found.bounds.items() if x not in variables.bounds}
    layouts: dict[int, Layout] = {}
    for trace in reversed(traces):
        layouts |= {n: x for n, x in trace.layouts.items() if n < len(trace.case.arguments)}
    required = tuple(layouts[position] for position in sorted(layouts))
    known = {} if has_state else {x: sympy.Integer(n) for x, n in found.start.point().items()}
    known |= _eliminated(cases, list(variables.bounds))
    return ExportedModel(
        name,
        found.first,
        tuple(_substituted(case, known) for case in cases),
        bounds,
        tuple(tuple(size.xreplace(known) for size in leaf.formulas) for leaf in leaves),
        required,
        found.start.slots,
        has_state,
    )


def _eliminated(cases: Sequence[Case], variables: Sequence[sympy.Symbol]) -> Substitution:
    """Finds the arguments' variables that equal one number, or one formula, in every case."""
    known: dict[sympy.Symbol, sympy.Expr] = {}
    for variable, value in (pair for case in cases for pair in case.values.items()):
        free = {x for x in variables if is_size(variable) and is_size(x) and x not in known}
        is_used = any(variable in x.free_symbols for x in known.values())
        is_formula = value.is_integer and value.free_symbols <= free
        if variable in variables and variable not in known and is_formula and not is_used:
            sides = ((x.xreplace(case.values) for x in (variable, value)) for case in cases)
            known |= {variable: value} if all(a == b for a, b in sides) else {}
    return known


def _substituted(case: Case, known: Substitution) -> Case:
    def narrowed(region: Region) -> Region:
        conditions = (dataclasses.replace(x, expr=x.expr.xreplace(known)) for x in region)
        return tuple(x for x in conditions if x.expr is not sympy.true)

    symbols = {symbol: formula.xreplace(known) for symbol, formula in case.symbols.items()}
    return dataclasses.replace(case, symbols=symbols, regions=tuple(map(narrowed, case.regions)))


def _result_structure(case: Case) -> Hashable:
    """Returns what every case of one model must have in common, since the signature states it."""

    def kind(value: object) -> object:
        if isinstance(value, torch.Tensor):
            return value.dtype, value.ndim
        return value if isinstance(value, str) else NUMBER_TYPES.get(type(value), type(value))

    return repr((case.result, case.assignments, [kind(example_of(x)) for x in case.results]))


def _usable(traces: Sequence[Trace]) -> list[Trace]:
    """Keeps the traces whose results look like the first's, and whose next stage has a trace."""
    wanted = _result_structure(traces[0].case)
    usable = [trace for trace in traces if _result_structure(trace.case) == wanted]
    while dead := {x.case.next_stage for x in usable} - {x.case.stage for x in usable}:
        usable = [trace for trace in usable if trace.case.next_stage not in dead]
    if not usable or usable[0] is not traces[0]:
        raise ExportError(
            "the model's results have another structure, rank or dtype on a later call",
            hints="return the same kind of result from each call, or call it once before compiling",
        )
    return usable


def _deduplicated(cases: Sequence[Case]) -> list[Case]:
    """Merges equivalent cases. The graph for any length often serves a length of 1 too."""
    served: dict[Case, list[Case]] = {}
    for case in sorted(cases, key=lambda x: len(x.values)):
        general = next((x for x in served if value_numbering.covers(x, case)), case)
        served.setdefault(general, []).append(case)
    in_order = sorted(served, key=lambda x: min(map(cases.index, served[x])))
    return [
        dataclasses.replace(
            x,
            regions=tuple(case.regions[0] for case in served[x]),
            is_needed=any(case.is_needed for case in served[x]),
        )
        for x in in_order
    ]


def _range(variable: sympy.Symbol, stated: Variable, traces: Sequence[Trace]) -> Variable:
    """Returns the smallest range that holds a variable's ranges in all the traces."""
    ranges = [trace.ranges.get(variable, stated) for trace in traces]
    lows, highs = [x.low for x in ranges], [x.high for x in ranges]
    low = stated.low if None in lows else min(x for x in lows if x is not None)
    high = None if None in highs else max(x for x in highs if x is not None)
    return Variable(low, high, stated.name)


def _check_range(
    variable: sympy.Symbol, stated: Variable, actual: Variable, cases: Sequence[Case]
) -> None:
    """Refuses a model that serves fewer sizes than `dynamic_shapes` asked for."""
    values = [case.values.get(variable, variable) for case in cases]
    if all(value.is_Integer for value in values) and len(set(values)) < _count(stated):
        problem = f"fixes {variable.name} at {values[0]}"
    elif stated.high is not None and actual.high is not None and actual.high < stated.high:
        problem = f"needs {variable.name} to be at most {actual.high}, not {stated.high}"
    elif stated.low is not None and actual.low is not None and 2 < stated.low < actual.low:
        problem = f"needs {variable.name} to be at least {actual.low}, not {stated.low}"
    else:
        return
    conditions = [x for x in cases[0].regions[0] if variable in x.expr.free_symbols]
    fixing = [x for x in conditions if isinstance(x.expr, sympy.Eq) and x.expr.rhs.is_Integer]
    where = next((x.where for x in (*fixing, *conditions) if x.where), "dynamic_shapes")
    raise ExportError(f"the model {problem}", where=where, hints=[_RANGE_HINT])


def _count(stated: Variable) -> float:
    """Counts the values in a range, leaving out a size of 0."""
    if stated.low is None or stated.high is None:
        return float("inf")
    return stated.high - max(stated.low, 1) + 1
