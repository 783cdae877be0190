"""Prints TIR expressions as C++. A vector becomes one scalar expression for each lane."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from tvm import ir, tirx

from tessera_tvm.base.errors import CompileError
from tessera_tvm.ir.graph import op_name
from tessera_tvm.schedules.common.functions import HARDWARE_EXP2, ROUNDED
from tessera_tvm.schedules.gpu.facts import Facts
from tessera_tvm.schedules.gpu.launches import extern_name

Lanes = list[str]

TYPES = {"bool": "bool", "float16": "f16", "bfloat16": "bf16", "float32": "float"}
TYPES |= {f"{s}int{n}": f"{s or 'i'}{n}" for s in ("", "u") for n in (8, 16, 32, 64)}
# Kernels use int128 only to make 64-bit arithmetic wrap around, which unsigned arithmetic does.
TYPES |= {"float64": "double", "int32": "int", "int128": "u64"}

_COMPARISONS = {tirx.EQ: "==", tirx.NE: "!=", tirx.LT: "<", tirx.LE: "<=", tirx.GT: ">"}
_COMPARISONS |= {tirx.GE: ">=", tirx.And: "&&", tirx.Or: "||"}
_OPERATORS = {tirx.Add: "+", tirx.Sub: "-", tirx.Mul: "*", tirx.Div: "/", tirx.Mod: "%"}
_OPERATORS |= {tirx.LShift: "<<", tirx.RShift: ">>", tirx.BitwiseAnd: "&", tirx.BitwiseOr: "|"}
_OPERATORS |= {tirx.BitwiseXor: "^"}
_FUNCTIONS = {tirx.Min: "least", tirx.Max: "most"}
_FUNCTIONS |= {tirx.FloorDiv: "floor_divide", tirx.FloorMod: "floor_modulo"}
_DIVISIONS = {tirx.Div: "/", tirx.FloorDiv: "/", tirx.Mod: "%", tirx.FloorMod: "%"}

_MATH = """acos acosh asin asinh atan atan2 atanh cbrt ceil copysign cos cosh erf erfc exp exp10
    exp2 expm1 fabs floor fmod hypot j0 j1 lgamma log log10 log1p log2 nearbyint nextafter pow rint
    round sin sinh sqrt tan tanh tgamma trunc y0 y1"""
MATH = frozenset(_MATH.split())
_FORMULAS = {
    "isnan": "({0} != {0})",
    "rsqrt": "(1 / math_sqrt({0}))",
    "sigmoid": "(1 / (1 + math_exp(-{0})))",
}


def element_dtype(node: ir.Expr) -> str:
    return str(node.ty).partition("x")[0]


def lane_count(node: ir.Expr) -> int:
    return int(str(node.ty).partition("x")[2] or 1)


def unsupported(what: str) -> CompileError:
    return CompileError(
        f"a GPU kernel cannot use {what}",
        code="E_TARGET_CODEGEN",
        hints="if the TIR function is your own, write it with plain loops, loads and arithmetic",
    )


def strip_parens(text: str) -> str:
    """Drops an expression's outer parentheses, for use where a comma or a bracket delimits it."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if not depth:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text


def _float_literal(value: float, dtype: str) -> str:
    if not math.isfinite(value):
        special = "NOT_A_NUMBER" if math.isnan(value) else "INFINITE" if value > 0 else "-INFINITE"
        return f"{TYPES[dtype]}({special})"
    text = repr(value) if dtype == "float64" else f"{np.float32(value)!s}f"
    if dtype in ("float16", "bfloat16"):
        return f"{TYPES[dtype]}({text})"
    return f"({text})" if text.startswith("-") else text


class ExpressionPrinter(ABC):
    """Prints the expressions of one kernel. A subclass prints its variables and memory accesses.

    An int64 that is known to fit 32 bits is printed as an int, which is far faster on a GPU.
    """

    def __init__(self) -> None:
        self.facts = Facts()
        self.math: dict[str, int] = {}  # the library functions in use, and their operand counts
        self.values: dict[ir.Var, Lanes] = {}

    @abstractmethod
    def free_variable(self, var: ir.Var) -> Lanes: ...

    @abstractmethod
    def load(self, node: ir.TensorLoad) -> Lanes: ...

    @abstractmethod
    def address(self, node: ir.TensorLoad) -> str: ...

    def type_of(self, node: ir.Expr) -> str:
        dtype = element_dtype(node)
        if dtype not in TYPES:
            raise unsupported(f"the type {node.ty}")
        return "int" if dtype == "int64" and self.facts.of(node).fits_int32 else TYPES[dtype]

    def exact_lanes(self, node: ir.Expr) -> Lanes:
        """Like `lanes`, but in the expression's declared type, even if a narrower one would do."""
        wanted = TYPES.get(element_dtype(node))
        return self._lanes_as(wanted, node) if wanted else self.lanes(node)

    def _lanes_as(self, ctype: str, node: ir.Expr) -> Lanes:
        return self.lanes(node) if self.type_of(node) == ctype else _map(ctype, self.lanes(node))

    def scalar(self, node: ir.Expr) -> str:
        (text,) = self.lanes(node)
        return strip_parens(text)

    def lanes(self, node: ir.Expr) -> Lanes:
        """Prints each lane of an expression. Other kinds of node go to the method of their name."""
        kind = type(node)
        if isinstance(node, ir.Var):
            return self.values.get(node) or self.free_variable(node)
        if isinstance(node, ir.TensorLoad):
            return self.load(node)
        if kind in _COMPARISONS:
            pairs = zip(self.lanes(node.a), self.lanes(node.b), strict=True)
            return [f"({a} {_COMPARISONS[kind]} {b})" for a, b in pairs]
        if kind in _OPERATORS or kind in _FUNCTIONS:
            return self._arithmetic(node)
        method: Callable[[ir.Expr], Lanes] | None = getattr(self, f"_{kind.__name__.lower()}", None)
        if method is None:
            raise unsupported(f"a {kind.__name__}")
        return method(node)

    def _arithmetic(self, node: ir.Expr) -> Lanes:
        kind, result = type(node), self.type_of(node)
        if kind is tirx.Add and result in ("float", "double"):
            # As on a CPU, a multiplication is fused with an addition only within one expression.
            for product, addend in ((node.a, node.b), (node.b, node.a)):
                if isinstance(product, tirx.Mul):
                    return _map("fused", *map(self.lanes, (product.a, product.b, addend)))
        types = {result, self.type_of(node.a), self.type_of(node.b)}
        working = "i64" if "i64" in types else result
        a, b = self._lanes_as(working, node.a), self._lanes_as(working, node.b)
        divides_integers = "int" in element_dtype(node) and kind in _DIVISIONS
        if divides_integers and min(self.facts.of(x).low for x in (node.a, node.b)) >= 0:
            unsigned = "u64" if working in ("i64", "u64") else "u32"
            pairs = zip(_map(unsigned, a), b, strict=True)
            return [f"{result}({x} {_DIVISIONS[kind]} {y})" for x, y in pairs]
        if kind is tirx.LShift and working in ("int", "i64"):  # signed overflow is undefined
            a, working = _map("u32" if working == "int" else "u64", a), "unsigned"
        if kind in _FUNCTIONS:
            lanes = _map(_FUNCTIONS[kind], a, b)
        else:
            lanes = [f"({x} {_OPERATORS[kind]} {y})" for x, y in zip(a, b, strict=True)]
        promoted = result in ("bool", "i8", "u8", "i16", "u16", "f16", "bf16")
        return _map(result, lanes) if promoted or working != result else lanes

    def _intimm(self, node: tirx.IntImm) -> Lanes:
        value, ctype = int(node.value), self.type_of(node)
        if ctype == "bool":
            return ["true" if value else "false"]
        if ctype == "int" and self.facts.of(node).fits_int32:
            return [str(value) if value >= 0 else f"({value})"]
        return [f"{ctype}({value}ll)" if abs(value) < 1 << 63 else f"{ctype}({value % 2**64}ull)"]

    def _floatimm(self, node: tirx.FloatImm) -> Lanes:
        return [_float_literal(float(node.value), element_dtype(node))]

    def _cast(self, node: tirx.Cast) -> Lanes:
        target, lanes = self.type_of(node), self.lanes(node.value)
        source = self.type_of(node.value)
        if source == target:
            return lanes
        via_float = {source, target} & {"f16", "bf16"} and "float" not in (source, target)
        return _map(target, _map("float", lanes) if via_float else lanes)

    def _not(self, node: tirx.Not) -> Lanes:
        return [f"(!{x})" for x in self.lanes(node.a)]

    def _bitwisenot(self, node: ir.Expr) -> Lanes:
        sign = "!" if element_dtype(node) == "bool" else "~"
        return [f"{self.type_of(node)}({sign}{x})" for x in self.exact_lanes(node.a)]

    def _select(self, node: tirx.Select) -> Lanes:
        return self._choice(node, node.condition, node.true_value, node.false_value)

    def _choice(self, node: ir.Expr, condition: ir.Expr, a: ir.Expr, b: ir.Expr) -> Lanes:
        ctype, tests = self.type_of(node), self.lanes(condition)
        sides = self._lanes_as(ctype, a), self._lanes_as(ctype, b)
        tests = tests * (lane_count(node) // len(tests))
        return [f"({c} ? {x} : {y})" for c, x, y in zip(tests, *sides, strict=True)]

    def _broadcast(self, node: tirx.Broadcast) -> Lanes:
        return self.lanes(node.value) * lane_count(node)

    def _ramp(self, node: tirx.Ramp) -> Lanes:
        lanes = (node.base + node.stride * n for n in range(lane_count(node)))
        return [self._lanes_as(self.type_of(node), x)[0] for x in lanes]

    def _shuffle(self, node: tirx.Shuffle) -> Lanes:
        lanes = [lane for vector in node.vectors for lane in self.exact_lanes(vector)]
        return [lanes[int(index)] for index in node.indices]

    def _let(self, node: tirx.Let) -> Lanes:
        self.values[node.var] = self.exact_lanes(node.value)
        return self.exact_lanes(node.body)

    def _call(self, node: ir.Call) -> Lanes:
        name, operands = re.sub(r"^\w+\.", "", op_name(node)), list(node.args)
        if function := extern_name(node):
            operands = operands[1:]
            if function == ROUNDED:
                return self.lanes(operands[0])
            name = function.removesuffix("f") if element_dtype(node) == "float32" else function
            if name not in MATH:
                is_ours = op_name(node) == "tirx.call_extern" or function == HARDWARE_EXP2
                if not is_ours:
                    raise unsupported(f"the function {function}")
                return _map(function, *map(self.exact_lanes, operands)) or [f"{function}()"]
        if name == "address_of":
            return [self.address(operands[0])]
        if name == "likely":
            return self.lanes(operands[0])
        if name == "if_then_else":
            return self._choice(node, *operands)
        if name == "tvm_storage_sync":
            return ["sync_warp()" if operands[0].value == "warp" else "sync_block()"]
        if name == "reinterpret":
            return _map(f"bits_as<{TYPES[element_dtype(node)]}>", self.exact_lanes(operands[0]))
        if name in MATH or name in _FORMULAS:
            return self._library(name, node, operands)
        raise unsupported(f"the intrinsic {op_name(node) or node.op}")

    def _library(self, name: str, node: ir.Expr, operands: list[ir.Expr]) -> Lanes:
        halves = TYPES[element_dtype(operands[0])] in ("f16", "bf16")
        values = [_map("float", x) if halves else x for x in map(self.exact_lanes, operands)]
        if name in _FORMULAS:
            self.math |= dict.fromkeys(re.findall(r"math_(\w+)", _FORMULAS[name]), 1)
            lanes = [_FORMULAS[name].format(x) for x in values[0]]
        else:
            self.math[name] = len(values)
            lanes = _map(f"math_{name}", *values)
        return _map(self.type_of(node), lanes) if halves else lanes


def _map(function: str, *operands: Lanes) -> Lanes:
    """Applies a function to each lane. If `function` is a C++ type, that is a conversion."""
    rows = zip(*operands, strict=True)
    return [f"{function}({', '.join(map(strip_parens, row))})" for row in rows]
