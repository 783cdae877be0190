"""Value range analysis: finds the values that an input may take, from the tables that it indexes.

Each gather and each computed size constrains its operand to a range. The constraint is propagated
backwards through casts, views, offsets, branches and loops until it reaches an input.
"""

from collections.abc import Iterator

import numpy as np
import tvm
from tvm import ir, relax

from tessera_tvm.compiler.options import check_options
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.graph import Graph, is_control, op_name, operands
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.types import Value, is_integer, symbols_in, type_shape
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.passes import pipeline
from tessera_tvm.verify.sizes import Sizes
from tessera_tvm.verify.values import ValueRange

# Each element of these operators' results is an element of their first operand.
DATA_MOVEMENT = frozenset(
    """astype reshape flatten expand_dims squeeze permute_dims broadcast_to strided_slice
    dynamic_strided_slice split flip repeat tile concat take nn.pad
    tessera.check""".split()  # noqa: SIM905
)
# These operators do not change an index that is in range.
_CLAMPS = ("minimum", "maximum", "clip", "abs", "mod", "floor_mod", "bitwise_and")
_SIZES = ValueRange(1, 4, is_size=True)


class RangeAnalysis:
    """Finds the ranges of a model's inputs at given sizes, on which a table's length may depend."""

    def __init__(self, imported: ImportedModel) -> None:
        self._module, self._weights = imported.module, Weights(imported.weights)
        self._found: dict[tuple[int, ...], dict[int, ValueRange]] = {}
        if not imported.sizes_checked:  # a user's Relax module is not flat, and has no guards yet
            with self._weights.active(), check_options().context().active():
                for step in pipeline.SANITIZE:
                    self._module = step.as_pass()(self._module.clone())

    def at(self, sizes: Sizes) -> dict[int, ValueRange]:
        """Returns the range of each flat input that has one."""
        if (key := tuple(sizes.values())) not in self._found:
            try:
                analysis = _BackwardPass(self._module, self._weights, sizes, self._module["main"])
                self._found[key] = analysis.of_inputs()
            except (ValueError, RuntimeError):  # Relax refuses these sizes
                self._found[key] = {}
        return self._found[key]


class _BackwardPass:
    """Propagates ranges through one function, with its symbolic sizes bound."""

    def __init__(
        self, module: tvm.IRModule, weights: Weights, sizes: Sizes, function: relax.Function
    ) -> None:
        self._module, self._weights, self._sizes = module, weights, sizes
        symbols = symbols_in([parameter.ty for parameter in function.params])
        if bound := {x: sizes[x.name] for x in symbols if x.name in sizes}:
            function = function.bind_symbolic_vars(bound)
        self._graph = Graph(function)
        self._constants: dict[Value, Weight | None] = {
            var: weights.get(var.name) for var in self._graph.weights
        }
        self._constants |= dict.fromkeys(self._graph.inputs)
        self._input_dependent = set(self._graph.inputs)
        for var, value in self._graph.values.items():
            if not self._input_dependent.isdisjoint(operands(value)):
                self._input_dependent.add(var)

    def of_inputs(self) -> dict[int, ValueRange]:
        required: dict[Value, ValueRange] = {}
        for var, value in reversed(self._graph.values.items()):
            if var not in self._input_dependent:
                continue
            constraints = list(self._own_constraints(value))
            if var in required and not (constraints and op_name(value) == "tessera.check"):
                constraints += self._propagate(value, required[var])
            for operand, valid in constraints:
                required[operand] = required.get(operand, valid) & valid
        return {n: required[x] for n, x in enumerate(self._graph.inputs) if x in required}

    def _own_constraints(self, call: Value) -> Iterator[tuple[Value, ValueRange]]:
        """Yields the ranges that a call needs of its operands, however its result is used."""
        name = op_name(call)
        if name == "take":
            length = type_shape(call.args[0].ty)[call.attrs.axis or 0]
            if isinstance(length, int) and length:
                yield call.args[1], ValueRange(0, length - 1)
        elif name == "tessera.check" and call.attrs["code"] == "E_ILLEGAL_ADDRESS":
            tests = map(self._definition, operands(self._definition(call.args[1])))
            for test in (test for test in tests if op_name(test) == "less"):
                if (length := self._constant(test.args[1])) is not None and length.min() > 0:
                    last = int(length.min()) - 1  # a repeat count has no real bound
                    yield call.args[0], ValueRange(0, last) if last < 2**31 - 1 else _SIZES
        elif name == "tensor_to_shape":
            yield call.args[0], _SIZES
        elif is_control(call):
            bodies = [self._module[x] for x in call.args if isinstance(x, ir.GlobalVar)]
            passed = list(call.args)[len(bodies) + 1 :]
            for body in bodies:
                inner = _BackwardPass(self._module, self._weights, self._sizes, body).of_inputs()
                yield from ((passed[n], valid) for n, valid in inner.items())

    def _definition(self, value: Value) -> Value:
        return self._graph.values.get(value, value)

    def _propagate(self, value: Value, valid: ValueRange) -> Iterator[tuple[Value, ValueRange]]:
        """Yields the ranges that the operands need for the result to lie in `valid`."""
        name = op_name(value)
        if not name or name in DATA_MOVEMENT:
            yield from ((x, valid) for x in operands(value.args[0] if name else value))
        elif name == "where":
            yield from ((x, valid) for x in value.args[1:])
        elif not is_integer(str(getattr(value.ty, "dtype", ""))):
            return
        elif name in _CLAMPS:
            yield from ((x, valid) for x in list(operands(value))[: 1 + name.endswith("imum")])
        elif name in ("add", "subtract", "multiply", "floor_divide", "divide"):
            for side in (0, 1) if name in ("add", "multiply") else (0,):
                other = self._constant(value.args[1 - side])
                if inverted := valid if other is None else _invert(name, valid, other):
                    yield value.args[side], inverted

    def _constant(self, value: Value) -> np.ndarray | None:
        recipe = None if value in self._input_dependent else self._recipe(value)
        array = None if recipe is None else recipe.array()
        return array if array is not None and array.size else None

    def _recipe(self, value: Value) -> Weight | None:
        if isinstance(value, ir.GenericConst):
            return Weight.of(value.value.numpy())
        if value not in self._constants:
            call = self._graph.values.get(value)
            sources = [self._recipe(x) for x in operands(call)]
            known = [source for source in sources if source]
            can_fold = op_name(call) and len(known) == len(sources)
            self._constants[value] = evaluate.fold(call, known) if can_fold else None
        return self._constants[value]


def _invert(operator: str, valid: ValueRange, other: np.ndarray) -> ValueRange | None:
    """Returns the values of x, from 0 up, for which `operator(x, other)` lies in `valid`."""
    least, most = int(other.min()), int(other.max())
    if operator == "add":
        low, high = valid.low - least, valid.high - most
    elif operator == "subtract":
        low, high = valid.low + most, valid.high + least
    elif least < 0 or most == 0:
        return None
    elif operator == "multiply":
        low, high = -(-valid.low // max(least, 1)), valid.high // most
    else:
        low, high = valid.low * most, (valid.high + 1) * least - 1
    return ValueRange(max(low, 0), high, valid.is_size) if high >= max(low, 0) else None
