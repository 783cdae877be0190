"""Arithmetic over named sizes, from its text and without `eval`."""

from __future__ import annotations

import ast
import operator
from collections.abc import Mapping
from typing import Any

FUNCTIONS: dict[str, Any] = {"min": min, "max": max}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def evaluate(node: Any, names: Mapping[str, Any], functions: Mapping[str, Any] = FUNCTIONS) -> Any:
    """Raises KeyError for an unknown name, and ValueError for anything else."""

    def of(part: Any) -> Any:
        return evaluate(part, names, functions)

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
    """None if it is empty, or needs a size that only the data decides."""
    try:
        return int(evaluate(ast.parse(formula, mode="eval").body, names))
    except (SyntaxError, KeyError, ValueError, ZeroDivisionError):
        return None
