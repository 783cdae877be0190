"""What one step of a recurrent layer computes, on any device.

A step has one or two *stages*. Each multiplies a vector of the state by packed weights, which is
left to the device's emitter, and then applies the gates to each unit's sums.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tvm import tirx

from tessera_tvm.ir.types import Dim, Value, type_shape
from tessera_tvm.schedules.common import Coord, Kernel, Vector, ix, vec
from tessera_tvm.schedules.common.index import Index
from tessera_tvm.schedules.common.kernel import E
from tessera_tvm.schedules.families.recurrent.activations import clamped
from tessera_tvm.schedules.families.recurrent.operator import (
    ROLES,
    Options,
    optional_operands,
    weights_of,
)

# A sequence's state consists of these vectors. The hidden state alternates between the first two.
_MEMORY, _BETWEEN_STAGES, _VECTORS = 2, 3, 4


class Place(NamedTuple):
    """One sequence of the batch, in one direction, after a number of steps."""

    direction: Dim
    row: Dim
    step: Dim


class Stage(NamedTuple):
    weight: Value  # (direction, gate, panel, feature, unit)
    units: Dim
    source: Callable[[Place], Dim]  # returns the offset in the state of the vector to multiply
    finish: Callable[[Place, Coord, Sequence[Vector]], None]  # takes units, and each gate's sum


class Cell:
    """A layer's stages. The emitter must set `state` to an array of `state_size` elements."""

    state: tirx.Buffer

    def __init__(self, kernel: Kernel[E]) -> None:
        call, self.kernel, self.e = kernel.call, kernel, kernel.e
        self.options, self.optional = Options.of(call), optional_operands(call)
        self.inputs, _, _, self.bias = call.args[:4]
        self.steps = kernel.shape[1 if self.options.batch_first else 0]
        self.directions, self.batch, self.features = kernel.shapes[1]
        _, self.gates, self.units = type_shape(self.bias.ty)

        first, *second = weights_of(call)
        width = type_shape(first.ty)[-1]
        self._pitch = ix.mul(ix.ceil_div(ix.max(self.units, self.features), width), width)
        # The padding keeps the rows of a register tile out of each other's cache sets.
        self._stride = ix.add(ix.mul(self._pitch, _VECTORS), width)
        self.state_size = ix.mul(ix.mul(self.batch, self.directions), self._stride)

        self._has_two_stages, kind = bool(second), self.options.kind
        gates = {"rnn": self._rnn, "gru": self._gru, "lstm": self._lstm}[kind]
        self.stages = [Stage(first, self.units, self._hidden, gates)]
        if second:
            last = self._gru_new_gate if kind == "gru" else self._projection
            self.stages.append(Stage(second[0], self.features, self._between_stages, last))

    def load_states(self, direction: Dim, row: Dim, for_each: Callable[..., None]) -> None:
        """Copies in a sequence's initial states. `for_each(count, body)` loops over elements."""
        at = Place(direction, row, 0)
        for n, start in ((1, self._hidden(at)), (2, self._offset(at, _MEMORY))):

            def copy(unit: Coord, n: int = n, start: Dim = start) -> None:
                value = self.kernel.read(self.kernel.call.args[n], (direction, row, unit))
                self._put(start, unit, value)

            for_each(self.kernel.shapes[n][-1], copy)

    def store_states(self, direction: Dim, row: Dim, for_each: Callable[..., None]) -> None:
        """Copies a sequence's last states to the results, as the inverse of `load_states`."""
        at = Place(direction, row, self.steps)
        for n, start in ((1, self._hidden(at)), (2, self._offset(at, _MEMORY))):

            def copy(unit: Coord, n: int = n, start: Dim = start) -> None:
                index = Index(self.kernel.shapes[n], (direction, row, unit))
                self.kernel.write(index, self._get(start, unit), n)

            for_each(self.kernel.shapes[n][-1], copy)

    def streams(self, at: Place, unit: Dim) -> list[tuple[tirx.Buffer, Dim]]:
        """Returns where the gates of a unit read their inputs, and where its result goes."""
        inputs, results = self.kernel.memory[self.inputs], self.kernel.results[0]
        reads = [(inputs, self._input_index(at, gate, unit).flat) for gate in range(self.gates)]
        return [*reads, (results, self._result_index(at, unit).flat)]

    def _offset(self, at: Place, vector: Dim) -> Dim:
        sequence = ix.add(ix.mul(at.direction, self.batch), at.row)
        return ix.add(ix.mul(sequence, self._stride), ix.mul(vector, self._pitch))

    def _hidden(self, at: Place) -> Dim:
        return self._offset(at, ix.mod(at.step, 2))

    def _between_stages(self, at: Place) -> Dim:
        return self._offset(at, _BETWEEN_STAGES)

    def _get(self, start: Dim, unit: Coord) -> Vector:
        return self.e.keep(self.e.get(self.state, ix.add(unit, start)))

    def _put(self, start: Dim, unit: Coord, value: Vector) -> None:
        self.e.put(self.state, ix.add(unit, start), value)

    def _by_direction(self, at: Place, values: Sequence[Vector]) -> Vector:
        if len(values) == 1:
            return values[0]
        return vec.select(vec.equal(ix.expr(at.direction), 0), *values)

    def _time(self, at: Place) -> Dim:
        times = [self.steps - 1 - at.step if x else at.step for x in self.options.reverse]
        return self._by_direction(at, list(map(ix.expr, times)))

    def _position(self, at: Place) -> tuple[Dim, Dim]:
        """Returns the first two coordinates in the inputs and in the first result."""
        time = self.e.let(self._time(at), "time")
        return (at.row, time) if self.options.batch_first else (time, at.row)

    def _unless_ended(self, at: Place, value: Vector, otherwise: Vector) -> Vector:
        if "lengths" not in self.optional:
            return value
        length = self.kernel.read(self.optional["lengths"], [at.row])
        return vec.select(self._time(at) < length, value, otherwise)

    def _activate(self, at: Place, role: str, x: Vector) -> Vector:
        if role != "output" and self.options.clip < math.inf:
            x = clamped(self.e.keep(x), -self.options.clip, self.options.clip)
        distinct = dict.fromkeys(self.options.activations[ROLES.index(role) :: len(ROLES)])
        return self._by_direction(at, [function(self.e, x) for function in distinct])

    def _input_index(self, at: Place, gate: int, unit: Coord) -> Index:
        column = ix.ravel((at.direction, gate, unit), (self.directions, self.gates, self.units))
        return Index(type_shape(self.inputs.ty), (*self._position(at), column))

    def _result_index(self, at: Place, unit: Coord) -> Index:
        column = ix.add(unit, ix.mul(at.direction, self.features))
        return Index(self.kernel.shape, (*self._position(at), column))

    def _input_term(self, at: Place, gate: int, unit: Coord) -> Vector:
        return self.kernel.read(self.inputs, self._input_index(at, gate, unit))

    def _hidden_term(self, at: Place, gate: int, unit: Coord, total: Vector) -> Vector:
        return total + self.kernel.read(self.bias, (at.direction, gate, unit))

    def _both_terms(self, at: Place, gate: int, unit: Coord, total: Vector) -> Vector:
        return self._input_term(at, gate, unit) + self._hidden_term(at, gate, unit, total)

    def _advance(self, at: Place, unit: Coord, hidden: Vector) -> None:
        """Stores a new hidden state, for the next step and as a result."""
        hidden, after = self.e.keep(hidden), at._replace(step=at.step + 1)
        kept = self._unless_ended(at, hidden, self._get(self._hidden(at), unit))
        self._put(self._hidden(after), unit, kept)
        result = self._unless_ended(at, hidden, vec.like(0, hidden))
        self.kernel.write(self._result_index(at, unit), result)

    def _rnn(self, at: Place, unit: Coord, sums: Sequence[Vector]) -> None:
        total = self._both_terms(at, 0, unit, sums[0])
        self._advance(at, unit, self._activate(at, "candidate", total))

    def _gru(self, at: Place, unit: Coord, sums: Sequence[Vector]) -> None:
        totals = [self._both_terms(at, gate, unit, sums[gate]) for gate in (0, 1)]
        reset, update = (self._activate(at, "gate", total) for total in totals)
        if self._has_two_stages:  # the update gate waits where an LSTM keeps its cell state
            self._put(self._between_stages(at), unit, reset * self._get(self._hidden(at), unit))
            self._put(self._offset(at, _MEMORY), unit, update)
        else:
            term = reset * self._hidden_term(at, 2, unit, sums[2])
            self._gru_mix(at, unit, update, term + self._input_term(at, 2, unit))

    def _gru_new_gate(self, at: Place, unit: Coord, sums: Sequence[Vector]) -> None:
        update = self._get(self._offset(at, _MEMORY), unit)
        self._gru_mix(at, unit, update, self._both_terms(at, 2, unit, sums[0]))

    def _gru_mix(self, at: Place, unit: Coord, update: Vector, total: Vector) -> None:
        new, old = self._activate(at, "candidate", total), self._get(self._hidden(at), unit)
        self._advance(at, unit, update * old + (vec.like(1, new) - update) * new)

    def _lstm(self, at: Place, unit: Coord, sums: Sequence[Vector]) -> None:
        def gate(number: int, peephole: int, memory: Vector) -> Vector:
            total = self._both_terms(at, number, unit, sums[number])
            if (weights := self.optional.get("peepholes")) is not None:
                total = self.kernel.read(weights, (at.direction, peephole, unit)) * memory + total
            return self._activate(at, "gate", total)

        start = self._offset(at, _MEMORY)
        old = self._get(start, unit)
        admit = gate(0, 0, old)
        forget = vec.like(1, admit) - admit if self.options.coupled else gate(1, 2, old)
        new = self._activate(at, "candidate", self._both_terms(at, 2, unit, sums[2]))
        memory = self.e.keep(forget * old + admit * new)
        hidden = self.e.keep(gate(3, 1, memory) * self._activate(at, "output", memory))
        self._put(start, unit, self._unless_ended(at, memory, old))
        if self._has_two_stages:
            self._put(self._between_stages(at), unit, hidden)
        else:
            self._advance(at, unit, hidden)

    def _projection(self, at: Place, unit: Coord, sums: Sequence[Vector]) -> None:
        self._advance(at, unit, sums[0])
