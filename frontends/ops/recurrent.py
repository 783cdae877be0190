"""Recurrent layers: one matmul for all the inputs, then one kernel that loops over time."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.ir.builder import dtype, emit, shape
from tessera_tvm.ir.loops import Loops, custom_kernel, load
from tessera_tvm.ir.types import Dim, Value, as_expr

Kind = Literal["rnn", "gru", "lstm"]
Activation = Callable[[ir.Expr], ir.Expr]  # on a TIR scalar


def sigmoid(x: ir.Expr) -> ir.Expr:
    return 1 / (1 + tirx.exp(-x))


def tanh(x: ir.Expr) -> ir.Expr:
    return tirx.tanh(x)


def relu(x: ir.Expr) -> ir.Expr:
    return tirx.Select(x < 0, tirx.const(0, x.ty.dtype), x)


@dataclass(frozen=True)
class Cell:
    """The weights and options of one direction of one recurrent layer.

    The weights are (gate * hidden, feature). The gates come in PyTorch's order: input, forget, cell
    and output for an LSTM; reset, update and new for a GRU.
    """

    kind: Kind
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
    """Runs `cell` over `x` (time, batch, feature), from states (batch, feature) or else zeros.

    Returns every hidden state, the last one, and an LSTM's last cell state (`memory`). Steps beyond
    a sequence's entry in `lengths` give zeros and leave its states alone.
    """
    wide = P.widen(x)
    working, (steps, batch, _) = dtype(wide), shape(wide)
    rows, features = shape(cell.hidden_weight)
    size = rows // {"rnn": 1, "gru": 3, "lstm": 4}[cell.kind]

    def or_zeros(value: Value | None, *sizes: Dim) -> Value:
        filled = P.cast(0 if value is None else value, working)
        return R.broadcast_to(filled, list(map(as_expr, sizes)))

    inputs = emit(R.matmul(wide, R.permute_dims(P.cast(cell.input_weight, working))))
    operands = {
        "inputs": inputs if cell.input_bias is None else P.add(inputs, cell.input_bias),
        "weight": R.permute_dims(P.cast(cell.hidden_weight, working)),
        "bias": or_zeros(cell.hidden_bias, rows),
        "first_hidden": or_zeros(hidden, batch, features),
        "first_memory": or_zeros(memory, batch, size),
    }
    if lengths is not None:
        operands["lengths"] = P.cast(lengths, "int64")
    if cell.peepholes is not None:
        operands["peepholes"] = P.cast(cell.peepholes, working)
    if cell.projection is not None:
        operands["projection"] = R.permute_dims(P.cast(cell.projection, working))
    results = {
        "states": (steps, batch, features),
        "hidden": (batch, features),
        "memory": (batch, size),
        "gates": (batch, rows),
        "scratch": (batch, size),
    }

    def write(loops: Loops, *buffers: tirx.Buffer) -> None:
        with loops.range(batch, "sequence", parallel=True) as row:
            named = dict(zip([*operands, *results], buffers, strict=True))
            _SequenceWriter(loops, cell, named, row, size, features).run(steps)

    types = [(sizes, working) for sizes in results.values()]
    states, hidden, memory, *_ = custom_kernel(cell.kind, list(operands.values()), types, write)
    return P.cast(states, dtype(x)), P.cast(hidden, dtype(x)), P.cast(memory, dtype(x))


@dataclass(frozen=True)
class _SequenceWriter:
    """Writes the loops that process one sequence, which is one `row` of the batch."""

    loops: Loops
    cell: Cell
    buffers: Mapping[str, tirx.Buffer]
    row: Dim
    size: int
    features: int

    def get(self, name: str, index: Dim) -> ir.Expr:
        return load(self.buffers[name], self.row, index)

    def put(self, name: str, index: Dim, value: ir.Expr) -> None:
        self.loops.store(self.buffers[name], value, self.row, index)

    @property
    def zero(self) -> ir.Expr:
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
        """Sets a range of gates to their bias plus their weights times the buffer `source`."""
        start, count = first_gate * self.size, gates * self.size
        with self.loops.range(count) as j:
            self.put("gates", start + j, load(self.buffers["bias"], start + j))
        with self.loops.range(self.features, "k") as k:
            factor = self.loops.let(self.get(source, k))
            with self.loops.range(count) as j:
                product = factor * load(self.buffers["weight"], k, start + j)
                self.put("gates", start + j, self.get("gates", start + j) + product)

    def preactivation(self, time: Dim, gate: int, j: Dim, factor: ir.Expr | None = None) -> ir.Expr:
        """Returns a gate's value before its activation. `factor` scales the hidden state's term."""
        index = gate * self.size + j
        share = self.get("gates", index) if factor is None else factor * self.get("gates", index)
        return self.loops.let(load(self.buffers["inputs"], time, self.row, index) + share)

    def rnn(self, time: Dim) -> None:
        self.multiply("hidden", 0, 1)
        with self.loops.range(self.size) as j:
            self.put("hidden", j, self.cell.candidate(self.preactivation(time, 0, j)))

    def gru(self, time: Dim) -> None:
        cell, after = self.cell, self.cell.reset_after_matmul
        self.multiply("hidden", 0, 3 if after else 2)
        if not after:
            with self.loops.range(self.size) as j:
                reset = cell.gate(self.preactivation(time, 0, j))
                self.put("scratch", j, reset * self.get("hidden", j))
            self.multiply("scratch", 2, 1)
        with self.loops.range(self.size) as j:
            reset = cell.gate(self.preactivation(time, 0, j)) if after else None
            update = self.loops.let(cell.gate(self.preactivation(time, 1, j)))
            new = cell.candidate(self.preactivation(time, 2, j, reset))
            self.put("hidden", j, (1 - update) * new + update * self.get("hidden", j))

    def lstm(self, time: Dim) -> None:
        cell, loops = self.cell, self.loops

        def gate(number: int, peephole: int, j: Dim) -> ir.Expr:
            total = self.preactivation(time, number, j)
            if cell.peepholes is not None:
                weight = load(self.buffers["peepholes"], peephole * self.size + j)
                total = loops.let(total + weight * self.get("memory", j))
            return loops.let(cell.gate(total))

        self.multiply("hidden", 0, 4)
        with loops.range(self.size) as j:
            input_gate = gate(0, 0, j)
            forget_gate = 1 - input_gate if cell.coupled else gate(1, 2, j)
            new = cell.candidate(self.preactivation(time, 2, j))
            self.put("memory", j, forget_gate * self.get("memory", j) + input_gate * new)
            hidden = gate(3, 1, j) * cell.output(self.get("memory", j))
            self.put("hidden" if cell.projection is None else "scratch", j, hidden)
        if cell.projection is not None:
            with loops.range(self.features) as j:
                self.put("hidden", j, self.zero)
            with loops.range(self.size, "k") as k, loops.range(self.features) as j:
                product = self.get("scratch", k) * load(self.buffers["projection"], k, j)
                self.put("hidden", j, self.get("hidden", j) + product)
