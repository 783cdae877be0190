"""Follows one axis of an input through a tape, to see whether its positions stay independent.

A pipeline needs that of a batch's examples, and a derivative in space of a coordinate's points.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tessera_tvm.lang import axis_rules, dtypes
from tessera_tvm.lang.operators import Op
from tessera_tvm.lang.scope import Place
from tessera_tvm.lang.tape import Tape, flattened

_SELECTIONS = (
    axis_rules.reshaping,
    axis_rules.subscripting,
    axis_rules.gathering,
    axis_rules.block,
    axis_rules.padding,
)


class Mixed(NamedTuple):
    """An element depends on several positions, since this operator combined them."""

    name: str
    place: Place
    is_drawn: bool = False  # or else it gave each position random numbers of its own


class Followed(NamedTuple):
    """The positions lie along this axis; None if they were rearranged beyond following."""

    axis: int | None


class Drawn(NamedTuple):
    """It depends on random numbers from this place, and not on the input."""

    place: Place


State = Mixed | Followed | Drawn | None  # None does not depend on the input
_REARRANGED = Followed(None)


def _selects(op: Op) -> bool:
    """Whether it only moves elements, so that needing a whole axis does not combine them."""
    return op.definition.axes in _SELECTIONS or op.definition.name in ("concat", "flip")


def _through(op: Op, states: Sequence[State], result: int, place: Place) -> State:
    if op.definition.placement:
        return states[0]
    if mixed := next((x for x in states if isinstance(x, Mixed)), None):
        return mixed
    drawn = {n: x for n, x in enumerate(states) if isinstance(x, Drawn)}
    if not any(isinstance(x, Followed) for x in states):
        return next(iter(drawn.values()))
    if not (op.origin or op.definition.axes):
        return _REARRANGED
    rule = op.definition.axes(op) if op.definition.axes else axis_rules.of(op)
    pairs = zip(states, rule.operands, strict=True)
    dependent = [(x.axis, labels) for x, labels in pairs if isinstance(x, Followed)]
    if not (found := {labels[axis] for axis, labels in dependent if axis is not None}):
        return _REARRANGED
    along, own = found.pop(), [x and x.label for x in rule.results[result]]
    for n, state in drawn.items():
        if along and along in rule.operands[n]:
            return Mixed("random", state.place, is_drawn=True)
    is_shared = not found and all(along in labels for _, labels in dependent)
    if along is None or along.scale != 1 or along.label not in own or not is_shared:
        return _REARRANGED if op.origin or _selects(op) else Mixed(op.definition.name, place)
    is_followed = all(axis is not None for axis, _ in dependent)
    return Followed(own.index(along.label)) if is_followed else _REARRANGED


@lru_cache(maxsize=256)
def follow(tape: Tape, count: int, axis: int, differentiably: bool = False) -> tuple[State, ...]:
    """What becomes of `axis` of the first `count` inputs, in each output."""
    flat, outputs = flattened(tape)
    states: list[State] = [Followed(axis)] * count + [None] * (len(tape.inputs) - count)
    for (op, reads, _), place in zip(flat.steps, flat.places, strict=True):
        given = [states[x] for x in reads]
        for number, spec in enumerate(op.results):
            is_constant = op.definition.is_constant or not dtypes.is_inexact(spec.dtype)
            is_reached = any(given) and not (differentiably and is_constant)
            if op.definition.name == "random" and not differentiably:
                states.append(Drawn(place))
            else:
                states.append(_through(op, given, number, place) if is_reached else None)
    return tuple(states[x] for x in outputs)
