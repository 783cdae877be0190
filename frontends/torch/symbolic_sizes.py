"""PyTorch's symbolic numbers, as TIR expressions (sizes) or 0-d tensors (the rest)."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import reduce
from typing import Any

import sympy
import tvm
from tvm import tirx
from tvm.relax import op as R

from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch.internals import sympy_expr
from tessera_tvm.ir.builder import emit, read_sizes
from tessera_tvm.ir.types import Dim, Shape, Value, as_dim, as_expr, same_dim

_EXPORT_HINT = "export with a dynamic range, or an example, that suits these sizes"

# By the name of SymPy's or PyTorch's class. Those with more than two operands are folded.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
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
# For conditions that are evaluated whether or not those before them hold.
_WITHOUT_TRAPS = _ON_SIZES | {
    name: lambda a, b, divide=_ON_SIZES[name]: divide(
        a, tirx.Select(tirx.EQ(b, as_expr(0)), as_expr(1), b)
    )  # type: ignore[misc]
    for name in ("FloorDiv", "CleanDiv", "Mod", "PythonMod")
}
_ON_TENSORS: dict[str, Callable[..., Any]] = {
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


def _apply(function: Callable[..., Any], operands: list[Any]) -> Any:
    if len(operands) == 1 or function in (tirx.Select, P.where):
        return function(*operands)
    return reduce(function, operands)


def _function_of(expr: Any) -> tuple[str, Any]:
    """The name of an expression's function, and its operands."""
    if isinstance(expr, sympy.Piecewise):
        (value, condition), *rest = expr.args
        return "Piecewise", [condition, value, sympy.Piecewise(*rest)]
    return type(expr).__name__, expr.args


class Sizes:
    """The symbols of one program, and what is known and checked about them."""

    def __init__(self) -> None:
        self._sizes: dict[Any, Dim] = {}
        self._floats: dict[Any, Value] = {}
        self._analyzer = tvm.sym.Analyzer()
        self._checked: set[Any] = set()

    def declare(self, symbol: Any, name: str, low: int, high: int | None) -> None:
        """Add a size that the caller chooses."""
        self._sizes[symbol] = var = tirx.Var(name, "int64")
        self._analyzer.update(var, tvm.sym.ConstIntBound(low, high or 1 << 40))

    def bind(self, symbol: Any, size: Dim) -> None:
        """Add a size that is defined elsewhere."""
        self._sizes[symbol] = size
        if isinstance(size, tvm.ir.Var):
            self._analyzer.update(size, tvm.sym.ConstIntBound(0, 1 << 40), True)

    def translate(self, symbols: Mapping[Any, Any]) -> None:
        """Add PyTorch's symbols for one graph, each as a formula of those that are declared."""
        known = {symbol: x for symbol, x in symbols.items() if not self.unknown(x)}
        self._sizes |= {symbol: self.dim(formula) for symbol, formula in known.items()}

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Forget on leaving whatever was defined or checked inside."""
        outer = dict(self._sizes), dict(self._floats), set(self._checked)
        try:
            yield
        finally:
            self._sizes, self._floats, self._checked = outer

    def unknown(self, expr: Any) -> list[Any]:
        return [s for s in expr.free_symbols if s not in self._sizes and s not in self._floats]

    def dim(self, size: Any) -> Dim:
        if isinstance(size, int):
            return size
        return as_dim(self._size(sympy_expr(size)))

    def shape(self, tensor: Any) -> Shape:
        return tuple(map(self.dim, tensor.shape))

    def _exact(self, expr: Any, table: Mapping[str, Any] = _ON_SIZES) -> Any:
        """An integer or boolean expression in TIR, or None if it needs floats."""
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

    def _size(self, expr: Any) -> Any:
        if (exact := self._exact(expr)) is not None:
            return exact
        if type(expr).__name__ in _ON_SIZES and all(
            getattr(a, "is_integer", False) for a in expr.args
        ):
            return _apply(_ON_SIZES[type(expr).__name__], [self._size(a) for a in expr.args])
        self._sizes[expr] = self.read(self.tensor(expr))
        return self._sizes[expr]

    def tensor(self, expr: Any) -> Value:
        """Any expression as a 0-d tensor: bool for a condition, and otherwise float64."""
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

    def truth(self, condition: Any) -> Value:
        """A condition as a 0-d tensor, in which a division by zero gives some number."""
        exact = self._exact(condition, _WITHOUT_TRAPS)
        if exact is None:
            return self.tensor(condition)
        is_known = self.proves(exact) or self.proves(tirx.Not(exact))
        return _truth(self.proves(exact) if is_known else exact)

    def is_certain(self, condition: Any) -> bool:
        return (exact := self._exact(condition)) is not None and self.proves(exact)

    def spelled(self, condition: Any) -> str:
        return shapes.spelled(condition if (exact := self._exact(condition)) is None else exact)

    def read(self, value: Value) -> Dim:
        """A new symbolic size, from a one-element tensor."""
        var = tirx.Var(f"u{len(self._sizes)}", "int64")
        read_sizes(shapes.reshape(P.cast(value, "int64"), (1,)), [var])
        return var

    def define_float(self, symbol: Any, value: Value) -> None:
        self._floats[symbol] = P.cast(value, "float64")

    def unify(self, size: Dim, expected: Any) -> Dim:
        """PyTorch's spelling of a size that we worked out too. It may define a new symbol."""
        expr = sympy_expr(expected)
        if self.unknown(expr):
            self._sizes.setdefault(expr, size)
        wanted = self.dim(expr)
        self.require_equal(size, wanted)
        return wanted

    def require_equal(self, a: Dim, b: Dim) -> None:
        if not same_dim(a, b):
            self.require(tirx.EQ(as_expr(a), as_expr(b)), f"the sizes {a} and {b} are equal")

    def simplify(self, size: Dim) -> Dim:
        """A size, simplified with the symbols' ranges in mind."""
        return size if isinstance(size, int) else as_dim(self._analyzer.simplify(size))

    def proves(self, condition: Any) -> bool:
        return condition if isinstance(condition, bool) else self._analyzer.can_prove(condition)

    def require(self, condition: Any, claim: str) -> None:
        """Fail a call for which a condition on sizes, which export relied on, does not hold."""
        if not self.proves(condition) and (key := (claim, str(condition))) not in self._checked:
            self._checked.add(key)
            _require(_truth(condition), claim)

    def assume(self, expr: Any) -> None:
        """`require`, for a condition in SymPy."""
        if (exact := self._exact(expr)) is None:
            _require(self.tensor(expr), str(expr))
        else:
            self.require(exact, str(exact))


def _truth(condition: Any) -> Value:
    if isinstance(condition, bool | tirx.IntImm):
        return P.cast(bool(condition), "bool")
    return P.cast(P.cast(tirx.Select(condition, as_expr(1), as_expr(0)), "int64"), "bool")


def _require(ok: Value, claim: str) -> None:
    claim = shapes.spelled(claim)
    message = f"the model was exported assuming that {claim}, which is false for these inputs"
    indexing.require(ok, message, code="E_SHAPE_MISMATCH", hint=_EXPORT_HINT)
