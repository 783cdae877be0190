"""Finds the values that an input may take, from the tables that it indexes.

Each gather, size and divisor demands a range of its operand. The demand is carried backwards
through casts, views, offsets, branches and loops until it reaches an input.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
from tvm import ir

from tessera_tvm.compiler.options import check_options
from tessera_tvm.ir import evaluate
from tessera_tvm.ir.graph import Graph, is_control, op_name, operands
from tessera_tvm.ir.types import Value, is_integer, symbols_in, type_shape
from tessera_tvm.ir.weights import Weight, Weights
from tessera_tvm.passes import pipeline
from tessera_tvm.verify.values import Domain

if TYPE_CHECKING:
    import tvm
    from tvm import relax

    from tessera_tvm.ir.imported import ImportedModel

# These give some of the elements of their first operand.
MOVES = frozenset(
    """astype reshape flatten expand_dims squeeze permute_dims broadcast_to strided_slice
    dynamic_strided_slice split flip repeat tile concat take nn.pad
    tessera.check""".split()  # noqa: SIM905
)
# These leave an index alone if it is in range.
_LIMITS = ("minimum", "maximum", "clip", "abs", "mod", "floor_mod", "bitwise_and")


_SIZES = Domain(1, 4, is_size=True)


class Domains:
    """The domains of a model's inputs. A table's length may depend on the symbolic sizes."""

    def __init__(self, imported: ImportedModel) -> None:
        self._module, self._weights = imported.module, Weights(imported.weights)
        if not imported.sizes_checked:  # a user's Relax module is not flat, and has no guards yet
            with self._weights.active(), check_options().context().active():
                for step in pipeline.SANITIZE:
                    self._module = step.as_pass()(self._module.clone())

    def at(self, sizes: Mapping[str, int]) -> dict[int, Domain]:
        """The domain of each flat input that has one."""
        return _Demands(self._module, self._weights, sizes, self._module["main"]).of_inputs()


class _Demands:
    def __init__(
        self,
        module: tvm.IRModule,
        weights: Weights,
        sizes: Mapping[str, int],
        function: relax.Function,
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
        self._variable = set(self._graph.inputs)
        for var, value in self._graph.values.items():
            if not self._variable.isdisjoint(operands(value)):
                self._variable.add(var)

    def of_inputs(self) -> dict[int, Domain]:
        demands: dict[Value, Domain] = {}
        for var, value in reversed(self._graph.values.items()):
            if var not in self._variable:
                continue
            made = list(self._made_by(value))
            if var in demands and not (made and op_name(value) == "tessera.check"):
                made += self._carried(value, demands[var])
            for operand, domain in made:
                demands[operand] = demands.get(operand, domain) & domain
        return {n: demands[x] for n, x in enumerate(self._graph.inputs) if x in demands}

    def _made_by(self, call: Value) -> Iterator[tuple[Value, Domain]]:
        """What a call demands of its operands, whatever becomes of its result."""
        name = op_name(call)
        if name == "take":
            length = type_shape(call.args[0].ty)[call.attrs.axis or 0]
            if isinstance(length, int) and length:
                yield call.args[1], Domain(0, length - 1)
        elif name == "tessera.check" and call.attrs["code"] == "E_ILLEGAL_ADDRESS":
            tests = map(self._definition, operands(self._definition(call.args[1])))
            for test in (test for test in tests if op_name(test) == "less"):
                if (length := self._constant(test.args[1])) is not None and length.min() > 0:
                    unbounded = length.min() > np.iinfo(np.int32).max  # as a count of repeats is
                    yield call.args[0], _SIZES if unbounded else Domain(0, int(length.min()) - 1)
        elif name == "tensor_to_shape":
            yield call.args[0], _SIZES
        elif is_control(call):
            bodies = [self._module[x] for x in call.args if isinstance(x, ir.GlobalVar)]
            passed = list(call.args)[len(bodies) + 1 :]
            for body in bodies:
                inner = _Demands(self._module, self._weights, self._sizes, body).of_inputs()
                yield from ((passed[n], domain) for n, domain in inner.items())

    def _definition(self, value: Value) -> Value:
        return self._graph.values.get(value, value)

    def _carried(self, value: Value, domain: Domain) -> Iterator[tuple[Value, Domain]]:
        """What the operands must be for the result to lie in `domain`."""
        name = op_name(value)
        if not name or name in MOVES:
            yield from ((x, domain) for x in operands(value.args[0] if name else value))
        elif name == "where":
            yield from ((x, domain) for x in value.args[1:])
        elif not is_integer(str(getattr(value.ty, "dtype", ""))):
            return
        elif name in _LIMITS:
            yield from ((x, domain) for x in list(operands(value))[: 1 + name.endswith("imum")])
        elif name in ("add", "subtract", "multiply", "floor_divide", "divide"):
            for side in (0, 1) if name in ("add", "multiply") else (0,):
                other = self._constant(value.args[1 - side])
                if solved := domain if other is None else _solved(name, domain, other):
                    yield value.args[side], solved

    def _constant(self, value: Value) -> np.ndarray | None:
        recipe = None if value in self._variable else self._recipe(value)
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


def _solved(operator: str, domain: Domain, other: np.ndarray) -> Domain | None:
    """The values of x, from 0 up, for which `operator(x, other)` lies in `domain`."""
    least, most = int(other.min()), int(other.max())
    if operator == "add":
        low, high = domain.low - least, domain.high - most
    elif operator == "subtract":
        low, high = domain.low + most, domain.high + least
    elif least < 0 or most == 0:
        return None
    elif operator == "multiply":
        low, high = -(-domain.low // max(least, 1)), domain.high // most
    else:
        low, high = domain.low * most, (domain.high + 1) * least - 1
    return Domain(max(low, 0), high, domain.is_size) if high >= max(low, 0) else None
