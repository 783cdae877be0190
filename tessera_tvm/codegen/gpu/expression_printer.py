"""TIR expressions as C++. A vector becomes one scalar expression for each lane."""

from __future__ import annotations

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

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
# Kernels use 128 bits only to say that 64 wrap around, which unsigned arithmetic does.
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


def element(node: Any) -> str:
    return str(node.ty).partition("x")[0]


def lane_count(node: Any) -> int:
    return int(str(node.ty).partition("x")[2] or 1)


def unsupported(what: str) -> CompileError:
    return CompileError(
        f"a GPU kernel cannot use {what}",
        code="E_TARGET_CODEGEN",
        hints="if the TIR function is your own, write it with plain loops, loads and arithmetic",
    )


def bare(text: str) -> str:
    """An expression without its outer parentheses, where a comma or a bracket sets it apart."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if not depth:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text


def _float(value: float, dtype: str) -> str:
    if not math.isfinite(value):
        special = "NOT_A_NUMBER" if math.isnan(value) else "INFINITE" if value > 0 else "-INFINITE"
        return f"{TYPES[dtype]}({special})"
    text = repr(value) if dtype == "float64" else f"{np.float32(value)!s}f"
    if dtype in ("float16", "bfloat16"):
        return f"{TYPES[dtype]}({text})"
    return f"({text})" if text.startswith("-") else text


class Expressions(ABC):
    """An int64 that is known to fit 32 bits is computed in them, which a GPU does far faster."""

    def __init__(self) -> None:
        self.facts = Facts()
        self.math: dict[str, int] = {}  # the library functions in use, and their operand counts
        self.values: dict[Any, Lanes] = {}

    @abstractmethod
    def free_variable(self, var: Any) -> Lanes: ...

    @abstractmethod
    def load(self, node: Any) -> Lanes: ...

    @abstractmethod
    def address(self, node: Any) -> str: ...

    def type_of(self, node: Any) -> str:
        dtype = element(node)
        if dtype not in TYPES:
            raise unsupported(f"the type {node.ty}")
        return "int" if dtype == "int64" and self.facts.of(node).fits_int32 else TYPES[dtype]

    def exact(self, node: Any) -> Lanes:
        """As `lanes`, in the expression's declared type."""
        wanted = TYPES.get(element(node))
        lanes = self.lanes(node)
        return lanes if not wanted or wanted == self.type_of(node) else _converted(wanted, lanes)

    def scalar(self, node: Any) -> str:
        (text,) = self.lanes(node)
        return bare(text)

    def lanes(self, node: Any) -> Lanes:
        kind = type(node)
        if isinstance(node, ir.Var):
            return self.values.get(node) or self.free_variable(node)
        if kind in _COMPARISONS:
            pairs = zip(self.lanes(node.a), self.lanes(node.b), strict=True)
            return [f"({a} {_COMPARISONS[kind]} {b})" for a, b in pairs]
        if kind in _OPERATORS or kind in _FUNCTIONS:
            return self._arithmetic(node)
        method: Callable[[Any], Lanes] | None = getattr(self, f"_{kind.__name__.lower()}", None)
        if method is None:
            raise unsupported(f"a {kind.__name__}")
        return method(node)

    def _arithmetic(self, node: Any) -> Lanes:
        kind, result = type(node), self.type_of(node)
        if kind is tirx.Add and result in ("float", "double"):
            # As on a CPU: within one expression, and nowhere else, a product is not rounded.
            for product, addend in ((node.a, node.b), (node.b, node.a)):
                if isinstance(product, tirx.Mul):
                    return _called("fused", *map(self.lanes, (product.a, product.b, addend)))
        types = {result, self.type_of(node.a), self.type_of(node.b)}
        working = "i64" if "i64" in types else result
        a, b = (
            self.lanes(x) if self.type_of(x) == working else _converted(working, self.lanes(x))
            for x in (node.a, node.b)
        )
        is_integer = "int" in element(node)
        if (
            is_integer
            and kind in _DIVISIONS
            and min(self.facts.of(x).low for x in (node.a, node.b)) >= 0
        ):
            unsigned = "u64" if working in ("i64", "u64") else "u32"
            pairs = zip(_converted(unsigned, a), b, strict=True)
            return [f"{result}({x} {_DIVISIONS[kind]} {y})" for x, y in pairs]
        if kind is tirx.LShift and working in ("int", "i64"):  # bits may leave through the sign
            a, working = _converted("u32" if working == "int" else "u64", a), "unsigned"
        if kind in _FUNCTIONS:
            lanes = _called(_FUNCTIONS[kind], a, b)
        else:
            lanes = [f"({x} {_OPERATORS[kind]} {y})" for x, y in zip(a, b, strict=True)]
        promoted = result in ("bool", "i8", "u8", "i16", "u16", "f16", "bf16")
        return _converted(result, lanes) if promoted or working != result else lanes

    def _intimm(self, node: Any) -> Lanes:
        value, ctype = int(node.value), self.type_of(node)
        if ctype == "bool":
            return ["true" if value else "false"]
        if ctype == "int" and self.facts.of(node).fits_int32:
            return [str(value) if value >= 0 else f"({value})"]
        return [f"{ctype}({value}ll)" if abs(value) < 1 << 63 else f"{ctype}({value % 2**64}ull)"]

    def _floatimm(self, node: Any) -> Lanes:
        return [_float(float(node.value), element(node))]

    def _cast(self, node: Any) -> Lanes:
        target, lanes = self.type_of(node), self.lanes(node.value)
        source = self.type_of(node.value)
        if source == target:
            return lanes
        via_float = {source, target} & {"f16", "bf16"} and "float" not in (source, target)
        return _converted(target, _converted("float", lanes) if via_float else lanes)

    def _not(self, node: Any) -> Lanes:
        return [f"(!{x})" for x in self.lanes(node.a)]

    def _bitwisenot(self, node: Any) -> Lanes:
        sign = "!" if element(node) == "bool" else "~"
        return [f"{self.type_of(node)}({sign}{x})" for x in self.exact(node.a)]

    def _select(self, node: Any) -> Lanes:
        return self._choice(node, node.condition, node.true_value, node.false_value)

    def _choice(self, node: Any, condition: Any, a: Any, b: Any) -> Lanes:
        ctype, tests = self.type_of(node), self.lanes(condition)
        sides = (
            self.lanes(x) if self.type_of(x) == ctype else _converted(ctype, self.lanes(x))
            for x in (a, b)
        )
        tests = tests * (lane_count(node) // len(tests))
        return [f"({c} ? {x} : {y})" for c, x, y in zip(tests, *sides, strict=True)]

    def _broadcast(self, node: Any) -> Lanes:
        return self.lanes(node.value) * lane_count(node)

    def _ramp(self, node: Any) -> Lanes:
        ctype, places = self.type_of(node), range(lane_count(node))
        lanes = (node.base + node.stride * n for n in places)
        return [
            self.lanes(x)[0] if self.type_of(x) == ctype else f"{ctype}({self.scalar(x)})"
            for x in lanes
        ]

    def _shuffle(self, node: Any) -> Lanes:
        lanes = [lane for vector in node.vectors for lane in self.exact(vector)]
        return [lanes[int(index)] for index in node.indices]

    def _let(self, node: Any) -> Lanes:
        self.values[node.var] = self.exact(node.value)
        return self.exact(node.body)

    def _tensorload(self, node: Any) -> Lanes:
        return self.load(node)

    def _call(self, node: Any) -> Lanes:
        name, operands = re.sub(r"^\w+\.", "", op_name(node)), list(node.args)
        if function := extern_name(node):
            operands = operands[1:]
            if function == ROUNDED:
                return self.lanes(operands[0])
            name = function.removesuffix("f") if element(node) == "float32" else function
            if name not in MATH:
                is_ours = op_name(node) == "tirx.call_extern" or function == HARDWARE_EXP2
                if not is_ours:
                    raise unsupported(f"the function {function}")
                return _called(function, *map(self.exact, operands)) or [f"{function}()"]
        if name == "address_of":
            return [self.address(operands[0])]
        if name == "likely":
            return self.lanes(operands[0])
        if name == "if_then_else":
            return self._choice(node, *operands)
        if name == "tvm_storage_sync":
            return ["sync_warp()" if operands[0].value == "warp" else "sync_block()"]
        if name == "reinterpret":
            return _called(f"bits_as<{TYPES[element(node)]}>", self.exact(operands[0]))
        if name in MATH or name in _FORMULAS:
            return self._library(name, node, operands)
        raise unsupported(f"the intrinsic {op_name(node) or node.op}")

    def _library(self, name: str, node: Any, operands: list[Any]) -> Lanes:
        halves = TYPES[element(operands[0])] in ("f16", "bf16")
        values = [_converted("float", x) if halves else x for x in map(self.exact, operands)]
        if name in _FORMULAS:
            self.math |= dict.fromkeys(re.findall(r"math_(\w+)", _FORMULAS[name]), 1)
            lanes = [_FORMULAS[name].format(x) for x in values[0]]
        else:
            self.math[name] = len(values)
            lanes = _called(f"math_{name}", *values)
        return _converted(self.type_of(node), lanes) if halves else lanes


def _converted(ctype: Any, lanes: Lanes) -> Lanes:
    return _called(ctype, lanes)


def _called(function: str, *operands: Lanes) -> Lanes:
    return [f"{function}({', '.join(map(bare, row))})" for row in zip(*operands, strict=True)]
