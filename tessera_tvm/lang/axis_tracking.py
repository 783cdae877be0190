"""Follows one axis of an input through a tape, to see whether its positions stay independent.

A pipeline needs a batch's examples to stay independent, and a spatial derivative needs the same of
a coordinate's points.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tessera_tvm.lang import axis_rules as rules
from tessera_tvm.lang import dtypes
from tessera_tvm.lang.operators import Op, Tape
from tessera_tvm.lang.scope import CallSite
from tessera_tvm.lang.tape import flatten

_SELECTIONS = (rules.reshaping, rules.subscripting, rules.gathering, rules.slicing, rules.padding)


class Mixed(NamedTuple):
    """An element depends on several positions, because the named operator combined them."""

    name: str
    site: CallSite
    is_random: bool = False  # instead, each position was given random numbers of its own


class Tracked(NamedTuple):
    """The positions lie along `axis`, which is None if they were rearranged beyond tracking."""

    axis: int | None


class Random(NamedTuple):
    """The value depends on random numbers that were drawn at `site`, and not on the input."""

    site: CallSite


State = Mixed | Tracked | Random | None  # None means that the value does not depend on the input
_REARRANGED = Tracked(None)


def _only_moves_elements(op: Op) -> bool:
    return op.definition.axes in _SELECTIONS or op.definition.name in ("concat", "flip")


def _propagate(op: Op, states: Sequence[State], result: int, site: CallSite) -> State:
    """Returns the state of one result of an operator, given the states of its operands."""
    if op.definition.constraint:
        return states[0]
    if mixed := next((x for x in states if isinstance(x, Mixed)), None):
        return mixed
    random = {n: x for n, x in enumerate(states) if isinstance(x, Random)}
    if not any(isinstance(x, Tracked) for x in states):
        return next(iter(random.values()))
    if not (op.vjp_of or op.definition.axes):
        return _REARRANGED
    axes = op.definition.axes(op) if op.definition.axes else rules.axes_of(op)
    pairs = zip(states, axes.operands, strict=True)
    dependent = [(x.axis, labels) for x, labels in pairs if isinstance(x, Tracked)]
    if not (found := {labels[axis] for axis, labels in dependent if axis is not None}):
        return _REARRANGED
    label, result_names = found.pop(), [x and x.name for x in axes.results[result]]
    for n, state in random.items():
        if label and label in axes.operands[n]:
            return Mixed("random", state.site, is_random=True)
    is_shared = not found and all(label in labels for _, labels in dependent)
    if label is None or label.scale != 1 or label.name not in result_names or not is_shared:
        is_harmless = op.vjp_of or _only_moves_elements(op)
        return _REARRANGED if is_harmless else Mixed(op.definition.name, site)
    is_tracked = all(axis is not None for axis, _ in dependent)
    return Tracked(result_names.index(label.name)) if is_tracked else _REARRANGED


@lru_cache(maxsize=256)
def track(tape: Tape, count: int, axis: int, differentiably: bool = False) -> tuple[State, ...]:
    """Returns, for each output, what becomes of `axis` of the tape's first `count` inputs."""
    flat, outputs = flatten(tape)
    states: list[State] = [Tracked(axis)] * count + [None] * (len(tape.inputs) - count)
    for (op, reads, _), site in zip(flat.steps, flat.sites, strict=True):
        given = [states[x] for x in reads]
        for number, spec in enumerate(op.results):
            is_constant = op.definition.stops_gradient or not dtypes.is_inexact(spec.dtype)
            is_reached = any(given) and not (differentiably and is_constant)
            if op.definition.name == "random" and not differentiably:
                states.append(Random(site))
            else:
                states.append(_propagate(op, given, number, site) if is_reached else None)
    return tuple(states[x] for x in outputs)
