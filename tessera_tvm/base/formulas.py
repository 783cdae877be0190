"""Evaluates arithmetic formulas over named sizes, without calling `eval`."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

Functions = Mapping[str, Callable[..., object]]

FUNCTIONS: Functions = {"min": min, "max": max}
_OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def evaluate(node: ast.expr, names: Mapping[str, object], functions: Functions = FUNCTIONS) -> Any:
    """Evaluates a formula over numbers or symbolic sizes.

    Raises KeyError for an unknown name, and ValueError for any other syntax than arithmetic.
    """
    of = partial(evaluate, names=names, functions=functions)
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        return node.value
    if isinstance(node, ast.Name):
        return names[node.id]
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -of(node.operand)
    if isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        return _OPERATORS[type(node.op)](of(node.left), of(node.right))
    if isinstance(node, ast.Call):
        return functions[ast.unparse(node.func)](*map(of, node.args))
    raise ValueError(f"{ast.unparse(node)} is not a number or a size")


def value_of(formula: str, names: Mapping[str, int]) -> int | None:
    """Returns a formula's value, or None if it is empty or needs a size that depends on data."""
    try:
        return int(evaluate(ast.parse(formula, mode="eval").body, names))
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        return None
