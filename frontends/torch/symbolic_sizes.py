"""Lowers PyTorch's symbolic numbers: sizes to TIR expressions, and the rest to 0-d tensors."""

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

import sympy
import torch
import tvm
from tvm import ir, tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.internals import is_always_one, sympy_expr
from tessera_tvm.frontends.torch.tracing.size_conditions import Substitution
from tessera_tvm.ir.builder import emit, read_sizes
from tessera_tvm.ir.types import Dim, Shape, Value, as_dim, as_expr, same_dim

_EXPORT_HINT = "export with a dynamic range, or an example, that suits these sizes"

_DIVISIONS = {
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
}
# The keys are the names of SymPy's and PyTorch's classes. More than two operands are folded.
_ON_SIZES: dict[str, Callable[..., ir.Expr]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **_DIVISIONS,
    "Max": tirx.max,
    "Min": tirx.min,
    "Abs": lambda a: tirx.max(a, -a),
    "Identity": lambda a: a,
    "Equality": tirx.EQ,
    "Unequality": tirx.NE,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": tirx.And,
    "Or": tirx.Or,
    "Not": tirx.Not,
    "Piecewise": tirx.Select,
}


def _nonzero(divisor: ir.Expr) -> ir.Expr:
    """A constant stays one: TVM takes exponential time over nested divisors of unknown sign."""
    if isinstance(divisor, tirx.IntImm):
        return as_expr(int(divisor) or 1)
    return tirx.Select(tirx.EQ(divisor, as_expr(0)), as_expr(1), divisor)


# These replace a zero divisor with 1, for a condition that is evaluated even where it is moot.
_WITHOUT_TRAPS = _ON_SIZES | {
    name: lambda a, b, op=op: op(a, _nonzero(b)) for name, op in _DIVISIONS.items()
}
_ON_TENSORS: dict[str, Callable[..., Value]] = {
    "Add": P.add,
    "Mul": P.mul,
    **dict.fromkeys(("FloatTrueDiv", "IntTrueDiv"), P.div),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), P.floor_div),
    **dict.fromkeys(("Mod", "PythonMod"), P.floor_mod),
    **dict.fromkeys(("Pow", "FloatPow", "PowByNatural"), P.power),
    **dict.fromkeys(("ToFloat", "Identity"), lambda a: a),
    **dict.fromkeys(("TruncToInt", "TruncToFloat"), R.trunc),
    **dict.fromkeys(("FloorToInt", "floor"), R.floor),
    **dict.fromkeys(("CeilToInt", "ceiling"), R.ceil),
    **{f"OpaqueUnaryFn_{f}": getattr(R, f) for f in ("sqrt", "exp", "log", "sin", "cos", "tanh")},
    "RoundToInt": R.round,
    "Max": P.maximum,
    "Min": P.minimum,
    "Abs": R.abs,
    "Equality": P.eq,
    "Unequality": P.ne,
    "StrictLessThan": P.lt,
    "LessThan": P.le,
    "StrictGreaterThan": P.gt,
    "GreaterThan": P.ge,
    "And": R.logical_and,
    "Or": R.logical_or,
    "Not": R.logical_not,
    "Piecewise": P.where,
}


def _apply(function: Callable[..., ir.Expr], operands: list[ir.Expr]) -> ir.Expr:
    if len(operands) == 1 or function in (tirx.Select, P.where):
        return function(*operands)
    return reduce(function, operands)


def _function_of(expr: sympy.Basic) -> tuple[str, Sequence[sympy.Basic]]:
    """Returns the name of an expression's outermost function, and its operands."""
    if isinstance(expr, sympy.Piecewise):
        (value, condition), *rest = expr.args
        return "Piecewise", [condition, value, sympy.Piecewise(*rest)]
    return type(expr).__name__, expr.args


class Sizes:
    """Maps one program's SymPy symbols to IR, and emits run-time checks of what it cannot prove."""

    def __init__(self) -> None:
        self._sizes: dict[sympy.Basic, Dim] = {}
        self._floats: dict[sympy.Basic, Value] = {}
        self._analyzer = tvm.sym.Analyzer()
        self._checked: set[tuple[str, str]] = set()

    def declare(self, symbol: sympy.Expr, name: str, low: int, high: int | None) -> None:
        """Adds a symbolic size of the function's inputs, with its range."""
        self._sizes[symbol] = var = tirx.Var(name, "int64")
        self._analyzer.update(var, tvm.sym.ConstIntBound(low, high or 1 << 40))

    def bind(self, symbol: sympy.Expr, size: Dim) -> None:
        """Makes a symbol stand for a size that the IR already has."""
        self._sizes[symbol] = size
        if isinstance(size, tvm.ir.Var):
            self._analyzer.update(size, tvm.sym.ConstIntBound(0, 1 << 40), True)

    def translate(self, symbols: Substitution) -> None:
        """Adds one graph's PyTorch symbols, each given as a formula of declared symbols."""
        known = {symbol: x for symbol, x in symbols.items() if not self.unknown(x)}
        self._sizes |= {symbol: self.dim(formula) for symbol, formula in known.items()}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forgets, on leaving, whatever was defined or checked inside."""
        outer = dict(self._sizes), dict(self._floats), set(self._checked)
        try:
            yield
        finally:
            self._sizes, self._floats, self._checked = outer

    def unknown(self, expr: sympy.Basic) -> list[sympy.Symbol]:
        """Lists the symbols in an expression that have no value in the IR yet."""
        return [s for s in expr.free_symbols if s not in self._sizes and s not in self._floats]

    def dim(self, size: int | torch.SymInt | sympy.Expr) -> Dim:
        if isinstance(size, int):
            return size
        if is_always_one(size):  # only a plain 1 is broadcast
            return 1
        return as_dim(self._size(sympy_expr(size)))

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.dim, tensor.shape))

    def _exact(
        self, expr: sympy.Basic, table: Mapping[str, Callable[..., ir.Expr]] = _ON_SIZES
    ) -> ir.Expr | None:
        """Lowers an integer or boolean expression to TIR, or returns None if it needs floats."""
        if expr in self._sizes:
            return as_expr(self._sizes[expr])
        if expr in (sympy.true, sympy.false):
            return tirx.const(bool(expr), "bool")
        if isinstance(expr, sympy.Integer):
            return as_expr(int(expr))
        name, parts = _function_of(expr)
        if name in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            name, parts = "Mul", [parts[0]] * int(parts[1])
        operands = [self._exact(part, table) for part in parts]
        if name not in _ON_SIZES or any(operand is None for operand in operands):
            return None
        return _apply(table[name], operands)

    def _size(self, expr: sympy.Basic) -> Dim:
        if (exact := self._exact(expr)) is not None:
            return exact
        function = _ON_SIZES.get(type(expr).__name__)
        if function and all(getattr(a, "is_integer", False) for a in expr.args):
            return _apply(function, [self._size(a) for a in expr.args])
        self._sizes[expr] = self.read(self.tensor(expr))
        return self._sizes[expr]

    def tensor(self, expr: sympy.Basic) -> Value:
        """Lowers any expression to a 0-d tensor: bool for a condition, and otherwise float64."""
        if expr in self._floats:
            return self._floats[expr]
        if expr.is_Number:
            return P.cast(float(expr), "float64")
        if (exact := self._exact(expr)) is not None:
            return _truth(exact) if str(exact.ty) == "bool" else P.cast(exact, "float64")
        name, parts = _function_of(expr)
        if name not in _ON_TENSORS:
            raise Unsupported(f"with the symbolic number {expr}")
        return emit(_apply(_ON_TENSORS[name], [self.tensor(part) for part in parts]))

    def truth(self, condition: sympy.Basic) -> Value:
        """Lowers a condition to a 0-d tensor. A division by zero in it does not trap."""
        exact = self._exact(condition, _WITHOUT_TRAPS)
        if exact is None:
            return self.tensor(condition)
        is_known = self.proves(exact) or self.proves(tirx.Not(exact))
        return _truth(self.proves(exact) if is_known else exact)

    def is_certain(self, condition: sympy.Basic) -> bool:
        return (exact := self._exact(condition)) is not None and self.proves(exact)

    def describe(self, condition: sympy.Basic) -> str:
        return shapes.spelled(condition if (exact := self._exact(condition)) is None else exact)

    def read(self, value: Value) -> Dim:
        """Returns a new symbolic size, whose value is read from a one-element tensor."""
        var = tirx.Var(f"u{len(self._sizes)}", "int64")
        read_sizes(shapes.reshape(P.cast(value, "int64"), (1,)), [var])
        return var

    def define_float(self, symbol: sympy.Expr, value: Value) -> None:
        self._floats[symbol] = P.cast(value, "float64")

    def unify(self, size: Dim, expected: int | torch.SymInt | sympy.Expr) -> Dim:
        """Returns PyTorch's formula for a size, and checks that it equals the one we computed.

        If the formula has a symbol that is new, our size defines it.
        """
        expr = sympy_expr(expected)
        if self.unknown(expr):
            self._sizes.setdefault(expr, size)
        wanted = self.dim(expected)
        self.require_equal(size, wanted)
        return wanted

    def require_equal(self, a: Dim, b: Dim) -> None:
        if not same_dim(a, b):
            self.require(tirx.EQ(as_expr(a), as_expr(b)), f"the sizes {a} and {b} are equal")

    def simplify(self, size: Dim) -> Dim:
        """Simplifies a size, using the ranges of its symbols."""
        return size if isinstance(size, int) else as_dim(self._analyzer.simplify(size))

    def proves(self, condition: bool | ir.Expr) -> bool:
        return condition if isinstance(condition, bool) else self._analyzer.can_prove(condition)

    def require(self, condition: bool | ir.Expr, text: str) -> None:
        """Emits a run-time check of a condition on sizes that export relied on."""
        if not self.proves(condition) and (key := (text, str(condition))) not in self._checked:
            self._checked.add(key)
            require_assumption(_truth(condition), shapes.spelled(text))

    def assume(self, expr: sympy.Basic) -> None:
        """Does what `require` does, for a condition in SymPy."""
        if (exact := self._exact(expr)) is None:
            require_assumption(self.tensor(expr), shapes.spelled(str(expr)))
        else:
            self.require(exact, str(exact))


def _truth(condition: bool | ir.Expr) -> Value:
    if isinstance(condition, bool | tirx.IntImm):
        return P.cast(bool(condition), "bool")
    return P.cast(P.cast(tirx.Select(condition, as_expr(1), as_expr(0)), "int64"), "bool")


def require_assumption(holds: Value, text: str, hint: str = _EXPORT_HINT) -> None:
    """Emits a check that fails a call, quoting `text`, unless the 0-d tensor `holds` is true."""
    message = f"the model was exported assuming that {text}, which is false for these inputs"
    indexing.require(holds, message, code="E_SHAPE_MISMATCH", hint=hint)
