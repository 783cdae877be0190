"""Recurrent layers: one matmul for all the inputs, then one kernel that loops over time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.loops import Loops, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr

Activation = Callable[[Any], Any]  # on a TIR scalar


def sigmoid(x: Any) -> Any:
    return 1 / (1 + tirx.exp(-x))


def tanh(x: Any) -> Any:
    return tirx.tanh(x)


def relu(x: Any) -> Any:
    return tirx.Select(x < 0, tirx.const(0, x.ty.dtype), x)


@dataclass(frozen=True)
class Cell:
    """One direction of one layer.

    The weights are (gate * hidden, feature). The gates come in PyTorch's order: input, forget,
    cell and output for an LSTM; reset, update and new for a GRU.
    """

    kind: Literal["rnn", "gru", "lstm"]
    input_weight: Value
    hidden_weight: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    reverse: bool = False
    gate: Activation = sigmoid
    candidate: Activation = tanh  # also the only activation of a plain RNN
    output: Activation = tanh
    reset_after_matmul: bool = True  # GRU
    coupled: bool = False  # LSTM: the forget gate is one minus the input gate
    peepholes: Value | None = None  # LSTM: (3 * hidden), for input, output and forget
    projection: Value | None = None  # LSTM: (output feature, hidden)


def recurrent(
    cell: Cell,
    x: Value,
    hidden: Value | None = None,
    memory: Value | None = None,
    lengths: Value | None = None,
) -> tuple[Value, Value, Value]:
    """Run over `x` (time, batch, feature) from states (batch, feature) that default to zeros.

    Returns every hidden state, the last one, and an LSTM's last memory. Steps beyond a sequence's
    entry in `lengths` give zeros and leave its states alone.
    """
    wide = P.widen(x)
    real, (steps, batch, _) = dtype(wide), shape(wide)
    rows, features = shape(cell.hidden_weight)
    size = rows // {"rnn": 1, "gru": 3, "lstm": 4}[cell.kind]

    def given(value: Value | None, *sizes: Dim) -> Value:
        return R.broadcast_to(
            P.cast(0 if value is None else value, real), list(map(as_expr, sizes))
        )

    inputs = emit(R.matmul(wide, R.permute_dims(P.cast(cell.input_weight, real))))
    operands = {
        "inputs": inputs if cell.input_bias is None else P.add(inputs, cell.input_bias),
        "weight": R.permute_dims(P.cast(cell.hidden_weight, real)),
        "bias": given(cell.hidden_bias, rows),
        "first_hidden": given(hidden, batch, features),
        "first_memory": given(memory, batch, size),
    }
    if lengths is not None:
        operands["lengths"] = P.cast(lengths, "int64")
    if cell.peepholes is not None:
        operands["peepholes"] = P.cast(cell.peepholes, real)
    if cell.projection is not None:
        operands["projection"] = R.permute_dims(P.cast(cell.projection, real))
    results = {
        "states": (steps, batch, features),
        "hidden": (batch, features),
        "memory": (batch, size),
        "gates": (batch, rows),
        "scratch": (batch, size),
    }

    def write(loops: Loops, *buffers: Any) -> None:
        with loops.range(batch, "sequence", parallel=True) as row:
            named = dict(zip([*operands, *results], buffers, strict=True))
            _Sequence(loops, cell, named, row, size, features).run(steps)

    types = [(sizes, real) for sizes in results.values()]
    states, hidden, memory, *_ = custom_kernel(cell.kind, list(operands.values()), types, write)
    return P.cast(states, dtype(x)), P.cast(hidden, dtype(x)), P.cast(memory, dtype(x))


@dataclass(frozen=True)
class _Sequence:
    """Writes the loops for one row of the batch."""

    loops: Loops
    cell: Cell
    buffers: Mapping[str, Any]
    row: Any
    size: int
    features: int

    def get(self, name: str, index: Any) -> Any:
        return load(self.buffers[name], self.row, index)

    def put(self, name: str, index: Any, value: Any) -> None:
        self.loops.store(self.buffers[name], value, self.row, index)

    @property
    def zero(self) -> Any:
        return tirx.const(0, self.get("hidden", 0).ty.dtype)

    def run(self, steps: Dim) -> None:
        loops, states = self.loops, self.buffers["states"]
        for name, count in (("hidden", self.features), ("memory", self.size)):
            with loops.range(count) as j:
                self.put(name, j, self.get(f"first_{name}", j))
        limited = "lengths" in self.buffers
        length = load(self.buffers["lengths"], self.row) if limited else as_expr(steps)
        with loops.range(steps, "step") as step:
            time = as_expr(steps - 1 - step if self.cell.reverse else step)
            with loops.when(time < length):
                {"rnn": self.rnn, "gru": self.gru, "lstm": self.lstm}[self.cell.kind](time)
                with loops.range(self.features) as j:
                    loops.store(states, self.get("hidden", j), time, self.row, j)
            with loops.otherwise(), loops.range(self.features) as j:
                loops.store(states, self.zero, time, self.row, j)

    def multiply(self, source: str, first_gate: int, gates: int) -> None:
        """Set some gates to their bias plus their weights times `source`."""
        start, count = first_gate * self.size, gates * self.size
        with self.loops.range(count) as j:
            self.put("gates", start + j, load(self.buffers["bias"], start + j))
        with self.loops.range(self.features, "k") as k:
            factor = self.loops.let(self.get(source, k))
            with self.loops.range(count) as j:
                product = factor * load(self.buffers["weight"], k, start + j)
                self.put("gates", start + j, self.get("gates", start + j) + product)

    def total(self, time: Any, gate: int, j: Any, factor: Any = None) -> Any:
        """A gate before its activation. `factor` scales the hidden state's share."""
        index = gate * self.size + j
        share = self.get("gates", index) if factor is None else factor * self.get("gates", index)
        return self.loops.let(load(self.buffers["inputs"], time, self.row, index) + share)

    def rnn(self, time: Any) -> None:
        self.multiply("hidden", 0, 1)
        with self.loops.range(self.size) as j:
            self.put("hidden", j, self.cell.candidate(self.total(time, 0, j)))

    def gru(self, time: Any) -> None:
        cell, after = self.cell, self.cell.reset_after_matmul
        self.multiply("hidden", 0, 3 if after else 2)
        if not after:
            with self.loops.range(self.size) as j:
                self.put("scratch", j, cell.gate(self.total(time, 0, j)) * self.get("hidden", j))
            self.multiply("scratch", 2, 1)
        with self.loops.range(self.size) as j:
            reset = cell.gate(self.total(time, 0, j)) if after else None
            update = self.loops.let(cell.gate(self.total(time, 1, j)))
            new = cell.candidate(self.total(time, 2, j, reset))
            self.put("hidden", j, (1 - update) * new + update * self.get("hidden", j))

    def lstm(self, time: Any) -> None:
        cell, loops = self.cell, self.loops

        def gate(number: int, peephole: int, j: Any) -> Any:
            total = self.total(time, number, j)
            if cell.peepholes is not None:
                weight = load(self.buffers["peepholes"], peephole * self.size + j)
                total = loops.let(total + weight * self.get("memory", j))
            return loops.let(cell.gate(total))

        self.multiply("hidden", 0, 4)
        with loops.range(self.size) as j:
            admit = gate(0, 0, j)
            keep = 1 - admit if cell.coupled else gate(1, 2, j)
            new = cell.candidate(self.total(time, 2, j))
            self.put("memory", j, keep * self.get("memory", j) + admit * new)
            shown = gate(3, 1, j) * cell.output(self.get("memory", j))
            self.put("hidden" if cell.projection is None else "scratch", j, shown)
        if cell.projection is not None:
            with loops.range(self.features) as j:
                self.put("hidden", j, self.zero)
            with loops.range(self.size, "k") as k, loops.range(self.features) as j:
                product = self.get("scratch", k) * load(self.buffers["projection"], k, j)
                self.put("hidden", j, self.get("hidden", j) + product)
