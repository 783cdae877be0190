"""Watches the questions that tracing asks about symbolic sizes, and tells their purposes apart.

PyTorch answers each from the example and records a guard, unless the answer follows from its
assumption that every size is at least 2. That loses the model's own `if n == 1`, and keeps guards
that only chose strides, which compiled code does not have. So the asker decides here: the model's
code makes a branch, and an operator's shape rule a requirement, a shape or a stride.
"""

from __future__ import annotations

import enum
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import sympy
import torch

from tessera_tvm.base.errors import Location
from tessera_tvm.base.user_code import is_user_code
from tessera_tvm.frontends.torch.internals import ShapeEnv, sympy_expr
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK

_TORCH = f"{Path(torch.__file__).parent}/"
_SYMBOLIC_NUMBERS = tuple(
    f"{_TORCH}{name}.py"
    for name in (
        "__init__",
        "fx/experimental/recording",
        "fx/experimental/sym_node",
        "fx/experimental/symbolic_shapes",
    )
)
_DISPATCHERS = ("__torch_dispatch__", "proxy_call")
_STRIDE_RULES = re.compile(
    "contiguous|strides|non_overlapping|channels_last|memory_format|physical_perm|should_fold"
    "|_from_cache_entry|tensor_metadata|_reshape_view_helper|collapse_view"
    "|TensorUtils|Contiguity|LinearAlgebra"
)
_RELATIONS = {
    "__eq__": sympy.Eq,
    "__lt__": sympy.Lt,
    "__le__": sympy.Le,
    "__gt__": sympy.Gt,
    "__ge__": sympy.Ge,
    "__ne__": sympy.Ne,
}
_OPPOSITES = dict(zip(_RELATIONS, reversed(_RELATIONS), strict=True))
_EXTREMES = {"__sym_max__": sympy.Ge, "__sym_min__": sympy.Le}


class Purpose(enum.Enum):
    BRANCH = enum.auto()  # the model's code goes another way if it is false
    SHAPE = enum.auto()  # a result's shape has another formula if it is false
    REQUIREMENT = enum.auto()  # eager PyTorch raises if it is false
    STRIDE = enum.auto()  # only strides differ if it is false, and so what is a view


@dataclass(frozen=True)
class Condition:
    """Something about the sizes that was true when a graph was traced."""

    expr: sympy.Basic
    purpose: Purpose
    where: Location = field(default=Location(), compare=False)


class Decisions:
    """The conditions of one trace, in order, in the symbols that `symbols` maps PyTorch's to."""

    def __init__(self) -> None:
        self.symbols: Mapping[sympy.Symbol, sympy.Expr] = {}
        self._raw: dict[tuple[sympy.Basic, Purpose], Location] = {}

    def add(self, expr: sympy.Basic, purpose: Purpose) -> None:
        if expr.free_symbols <= self.symbols.keys() and (expr, purpose) not in self._raw:
            self._raw[expr, purpose] = _users_line()

    def conditions(self) -> list[Condition]:
        found = (Condition(x.xreplace(self.symbols), why, at) for (x, why), at in self._raw.items())
        return [x for x in dict.fromkeys(found) if x.expr is not sympy.true]


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_filename != __file__:
            yield frame
        frame = frame.f_back


def _users_line() -> Location:
    places = ((x.f_code.co_filename, x.f_lineno) for x in _stack())
    return next((Location(*at) for at in places if is_user_code(*at)), Location())


def _only_excludes_small(fact: sympy.Basic) -> bool:
    """Whether a fact only says that some size is not 0, or not 1, or is more than 1."""
    if isinstance(fact, sympy.And | sympy.Or):
        return (all if isinstance(fact, sympy.And) else any)(map(_only_excludes_small, fact.args))
    if isinstance(fact, sympy.Lt | sympy.Le | sympy.Gt | sympy.Ge):
        if fact.rel_op in ("<", ">"):
            return bool(fact.lts == 1 or (fact.gts / fact.lts).is_Symbol)
        return bool(fact.lts == 2)
    if not isinstance(fact, sympy.Ne) or any("Mod" in type(x).__name__ for x in fact.args):
        return False
    left, right = fact.args
    return left in (0, 1) or right in (0, 1) or (left / right).is_Symbol or (right / left).is_Symbol


def _purpose(fact: sympy.Basic, in_operator: bool) -> Purpose:
    """Why the code that is running wants to know `fact`."""
    frames = _stack()
    asker, is_direct, is_check, source = next(frames), False, False, ""
    while asker.f_code.co_filename in _SYMBOLIC_NUMBERS:
        name = asker.f_code.co_name
        is_check |= name == "expect_true"
        source = asker.f_locals.get("file") or source  # the C++ file that asks, if one does
        # C++ calls the methods of a SymNode, and Python goes through another function first.
        is_direct = "sym_node" not in asker.f_code.co_filename and "evaluate" not in name
        asker = next(frames)
    rules = []
    for frame in (asker, *frames):
        if not frame.f_code.co_filename.startswith(_TORCH):
            break
        rules.append(frame.f_code.co_name)
        if rules[-1] in _DISPATCHERS:
            break
    if is_check or (rules and rules[0].startswith("_verify")):
        return Purpose.REQUIREMENT
    picks_backend = rules[:1] == ["conv"]
    if picks_backend or any(map(_STRIDE_RULES.search, (*rules, source))):
        return Purpose.STRIDE
    if not (in_operator or _is_dispatching()) and (is_direct or not rules):
        return Purpose.BRANCH
    if _only_excludes_small(fact) and not any("slice" in name for name in rules[:1]):
        return Purpose.STRIDE  # or whether to broadcast, which a later requirement settles
    return Purpose.SHAPE


def _is_dispatching() -> bool:
    return any(frame.f_code.co_name in _DISPATCHERS for frame in _stack())


@dataclass
class _Watch:
    decisions: Decisions | None


class _Local(threading.local):
    watch: _Watch | None = None


_LOCAL = _Local()


def _evaluating(original: Callable[..., Any]) -> Callable[..., Any]:
    def evaluate_expr(
        environment: ShapeEnv, expr: sympy.Basic, hint: Any = None, *args: Any, **kwargs: Any
    ) -> sympy.Basic:
        watch = _LOCAL.watch
        if not watch or hint is None or not expr.free_symbols:
            return original(environment, expr, hint, *args, **kwargs)
        if isinstance(hint, bool):
            fact = expr if hint else sympy.Not(expr)
        else:
            fact = sympy.Eq(expr, hint, evaluate=False)
        purpose = _purpose(fact, watch.decisions is None)
        if purpose is not Purpose.STRIDE and not isinstance(hint, bool):
            # A plain size that becomes a number is fixed. Tracing each value would never end.
            is_plain = expr.is_polynomial()
            purpose = Purpose.REQUIREMENT if is_plain else purpose
        elif purpose is Purpose.SHAPE and isinstance(fact, sympy.Eq) and fact.rhs != 1:
            purpose = Purpose.REQUIREMENT  # two sizes that must agree
        if watch.decisions and purpose is not Purpose.STRIDE:
            watch.decisions.add(fact, purpose)
        if purpose is Purpose.STRIDE and isinstance(hint, bool):
            return sympy.sympify(hint)
        return original(environment, expr, hint, *args, **kwargs)

    return evaluate_expr


def _comparing(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """SymPy takes every size to be positive, so it settles `n == 0` before anyone is asked."""

    def compare(size: torch.SymInt, other: object) -> object:
        result, watch = original(size, other), _LOCAL.watch
        if not (watch and watch.decisions and isinstance(other, int | torch.SymInt)):
            return result
        left, right, answer = (sympy_expr(x) for x in (size, other, result))
        if name in _EXTREMES and answer in (left, right):
            fact = _EXTREMES[name](answer, left + right - answer, evaluate=False)
        elif name in _RELATIONS and answer in (sympy.true, sympy.false):
            relation = _RELATIONS[name if answer else _OPPOSITES[name]]
            fact = relation(left, right, evaluate=False)
        else:
            return result
        if fact.free_symbols and left != right and _is_models_own():
            watch.decisions.add(fact, Purpose.BRANCH)
        return result

    return compare


def _is_models_own() -> bool:
    helpers = (*_SYMBOLIC_NUMBERS, f"{_TORCH}_export/non_strict_utils.py")  # its max and min
    frames = (x for x in _stack() if "torch_function" not in x.f_code.co_name)
    asker = next(x for x in frames if x.f_code.co_filename not in helpers)
    return is_user_code(asker.f_code.co_filename) and not _is_dispatching()


@contextmanager
def watching(decisions: Decisions | None = None) -> Iterator[None]:
    """Keep choices of strides from becoming guards, and record every condition in `decisions`.

    Without `decisions`, all the code that is traced counts as the definition of an operator.
    """
    with TRACING_LOCK, ExitStack() as stack:
        outer, _LOCAL.watch = _LOCAL.watch, _Watch(decisions)
        stack.callback(setattr, _LOCAL, "watch", outer)
        if outer is None:
            evaluate = _evaluating(ShapeEnv.evaluate_expr)
            stack.enter_context(patch.object(ShapeEnv, "evaluate_expr", evaluate))
        for name in (*_RELATIONS, *_EXTREMES) if decisions else ():
            compare = _comparing(name, getattr(torch.SymInt, name))
            stack.enter_context(patch.object(torch.SymInt, name, compare))
        yield
