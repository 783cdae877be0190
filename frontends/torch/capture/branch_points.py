"""Finds sizes at which a trace would take another branch, by trying values in its conditions."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

import sympy
import torch

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.capture.dynamic_inputs import Point, is_size
from tessera_tvm.frontends.torch.exported_model import Region, Variable
from tessera_tvm.frontends.torch.tracing.size_conditions import Condition, Purpose

_NEAR = 260  # every value up to this is tried
_NEAR_PAIRS = 20  # and every pair of values up to this
_POWERS = tuple(2**n + side for n in range(9, 32) for side in (0, 1))


@functools.lru_cache(maxsize=4096)
def _compiled(expr: sympy.Basic) -> Callable[[Point], object]:
    symbols = list(expr.free_symbols)
    names = [sympy.Symbol(f"x{n}", integer=True) for n in range(len(symbols))]
    with sympy.evaluate(False):
        text = internals.python_source(expr.xreplace(dict(zip(symbols, names, strict=True))))
    function = eval(f"lambda {', '.join(map(str, names))}: {text}", {"math": math, "torch": torch})
    return lambda point: function(*[point[symbol] for symbol in symbols])


def _value(expr: sympy.Basic, point: Point) -> object:
    try:
        return _compiled(expr)(point)
    except (ArithmeticError, ValueError):
        return None


def holds(conditions: Iterable[Condition], point: Point) -> bool:
    return all(_value(x.expr, point) for x in conditions)


def other_side(
    region: Region,
    index: int,
    point: Point,
    bounds: Mapping[sympy.Symbol, Variable],
    is_new: Callable[[Point], bool],
    usual: Region,
) -> Point | None:
    """Finds a new point near `point` at which the condition at `index` is the first to fail.

    A point that eager PyTorch accepts is best. So this prefers points that meet the requirements of
    the region, and that keep equal the sizes that are equal in the `usual` region.
    """
    condition, second_best = region[index], None
    required = [x for x in region if x.purpose is Purpose.REQUIREMENT]
    ties = [x for x in usual if x != condition and x.expr.is_Equality and holds([x], point)]
    for change in _changes(condition, point):
        if _value(condition.expr, {**point, **change}) is not False:
            continue
        moved = _with_equal_sizes([*required, *ties], point, change)
        is_allowed = all(_is_within(moved[x], bounds[x]) for x in moved)
        if is_allowed and holds(region[:index], moved) and not holds([condition], moved):
            if is_new(moved) and holds(required, moved):
                return moved
            second_best = second_best or (moved if is_new(moved) else None)
    return second_best


def _is_within(value: int, allowed: Variable) -> bool:
    is_low = allowed.low is not None and value < allowed.low
    return not is_low and (allowed.high is None or value <= allowed.high)


def _changes(condition: Condition, point: Point) -> Iterator[dict[sympy.Symbol, int]]:
    """Yields new values for one variable or two, the nearest first. Sizes of 1 and 0 come last."""
    variables = sorted(condition.expr.free_symbols, key=list(point).index)
    numbers = [abs(int(x)) for x in condition.expr.atoms(sympy.Number) if x.is_finite]
    landmarks = {*numbers, *point.values(), *map(math.prod, itertools.combinations(numbers[:8], 2))}
    values = sorted({*range(2, _NEAR), *(x + d for x in landmarks for d in (-1, 0, 1)), *_POWERS})
    values = [x for x in values if x > 1]
    singles = (
        (abs(x - point[variable]), n, x) for n, variable in enumerate(variables) for x in values
    )
    yield from ({variables[n]: value} for _, n, value in sorted(singles))
    yield from ({variable: 1} for variable in variables)
    for pair in itertools.combinations(variables[:4], 2):
        near = itertools.product((*range(2, _NEAR_PAIRS), 1), repeat=2)
        yield from (dict(zip(pair, x, strict=True)) for x in near)
    yield from (dict.fromkeys(variables, x) for x in (*values, 1) if len(variables) > 2)
    is_branch = condition.purpose is Purpose.BRANCH
    for variable in variables:
        if not is_size(variable):
            yield {variable: 0}
            yield from ({variable: -x} for x in (1, *values) if is_branch)
        elif is_branch and holds([condition], {**point, variable: 1}):
            yield {variable: 0}  # only if the model treats 0 unlike 1, since few calls are empty


def _with_equal_sizes(
    required: list[Condition], point: Point, change: dict[sympy.Symbol, int]
) -> Point:
    """Applies a change, and also moves each variable that must equal something that moved."""
    moved, settled = {**point, **change}, set(change)
    equalities = [x.expr for x in required if isinstance(x.expr, sympy.Eq)]
    while True:
        broken = (x for x in equalities if not _value(x, moved))
        sides = ((a, b) for x in broken for a, b in (x.args, x.args[::-1]))
        free = next(((a, b) for a, b in sides if a.is_Symbol and a not in settled), None)
        if free is None or not isinstance(value := _value(free[1], moved), int):
            return moved
        moved[free[0]] = value
        settled.add(free[0])
