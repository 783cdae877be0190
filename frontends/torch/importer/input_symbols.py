"""Declares the symbolic sizes of a model's inputs, with their names and ranges."""

from collections.abc import Mapping, Sequence

import sympy

from tessera_tvm.base.errors import ModelImportError
from tessera_tvm.frontends.torch.exported_model import Variable
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.ir import builder
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Dim, Value
from tessera_tvm.runtime.signature import Symbol, SymbolicDim

Formulas = Sequence[sympy.Expr]


class InputSymbols:
    def __init__(self, variables: Mapping[sympy.Symbol, Variable], sizes: Sizes) -> None:
        self._variables, self._sizes = variables, sizes
        self._symbols: dict[sympy.Expr, Symbol] = {}

    @property
    def declared(self) -> tuple[Symbol, ...]:
        return tuple(self._symbols.values())

    def declare(self, shapes: Sequence[tuple[str, Formulas]]) -> None:
        """Declares the variables in the shapes of these named inputs."""
        axes: dict[sympy.Expr, str] = {}
        for name, shape in shapes:
            for axis, size in enumerate(shape):
                axes.setdefault(size, f"{name}_dim{axis}")
        for symbol in dict.fromkeys(x for size in axes for x in sympy.ordered(size.free_symbols)):
            variable, taken = self._variables[symbol], {x.name for x in self._symbols.values()}
            name = variable.name or axes.get(symbol, symbol.name)
            while name in taken:
                name += "_"
            self._symbols[symbol] = Symbol(name, max(variable.low or 0, 0), variable.high)
            self._sizes.declare(symbol, name, max(variable.low or 0, 0), variable.high)
        compound = [size for size in axes if not (size.is_Integer or self._affine(size))]
        given = {symbol for size in axes.keys() - compound for symbol in size.free_symbols}
        for size in compound:
            self._derive(size, axes[size], given)

    def _derive(self, size: sympy.Expr, name: str, given: set[sympy.Symbol]) -> None:
        """Gives a size such as `past + new` its own symbol, and checks it against its parts."""
        if not size.free_symbols <= given:
            raise ModelImportError(
                f"an input has the size {size}, but not all of its variables are sizes of inputs",
                code="E_SHAPE_MISMATCH",
                hints=["make fewer sizes dynamic, or derive this one from a single Dim"],
            )
        wanted = self._sizes.dim(size)
        self._symbols[size] = Symbol(name)
        self._sizes.declare(size, name, 0, None)
        with builder.current().at(to_span(locations.INPUT_SIZES)):
            self._sizes.require_equal(self._sizes.dim(size), wanted)

    def read(self, name: str, value: Value, formula: sympy.Expr) -> Dim:
        """Returns the value of a dynamic integer input as a size, checked against its range."""
        size = self._sizes.unify(self._sizes.read(value), formula)
        allowed = self._variables.get(formula, Variable(None))
        if allowed.low is not None:
            self._sizes.require(size >= allowed.low, f"{name} is at least {allowed.low}")
        if allowed.high is not None:
            self._sizes.require(size <= allowed.high, f"{name} is at most {allowed.high}")
        return size

    def describe(self, shape: Formulas) -> tuple[int | SymbolicDim, ...]:
        return tuple(map(self._describe, shape))

    def _describe(self, size: sympy.Expr) -> int | SymbolicDim:
        if size.is_Integer:
            return int(size)
        return self._affine(size) or SymbolicDim(self._symbols[size].name)

    def _affine(self, size: sympy.Expr) -> SymbolicDim | None:
        offset, term = size.as_coeff_Add()
        scale, symbol = term.as_coeff_Mul()
        if not (symbol.is_Symbol and scale.is_Integer and scale > 0):
            return None
        return SymbolicDim(self._symbols[symbol].name, int(scale), int(offset))
