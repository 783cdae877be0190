"""Records the conditions on symbolic sizes that a trace evaluates, and classifies each by purpose.

PyTorch evaluates a condition at the example's sizes and records a guard, unless the answer follows
from its assumption that every size is at least 2. That loses the model's own `if n == 1`, and it
keeps guards that only chose strides, which compiled code does not have. So this module looks up the
stack at who is asking. The model's own code makes a branch. An operator's shape rule makes a
requirement, a choice of shape or a choice of strides.

A wrapper between the asker and PyTorch adds a stack frame, and can change the classification.
"""

import enum
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from unittest.mock import patch

import sympy
import torch

from tessera_tvm.base.errors import Location
from tessera_tvm.base.user_code import is_user_code, traced_frames
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.internals import (
    DISPATCH_FUNCTIONS,
    SYMBOLIC_NUMBER_FILES,
    ShapeEnv,
    sympy_expr,
)
from tessera_tvm.frontends.torch.tracing.lock import TRACING_LOCK
from tessera_tvm.frontends.torch.tracing.threads import tracing_alone

Substitution = Mapping[sympy.Symbol, sympy.Expr]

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
    """Says what would happen if a condition were false."""

    BRANCH = enum.auto()  # the model's code would take another path
    SHAPE = enum.auto()  # a result's shape would have another formula
    REQUIREMENT = enum.auto()  # eager PyTorch would raise
    STRIDE = enum.auto()  # only strides would differ, and thus which results are views


@dataclass(frozen=True)
class Condition:
    """A fact about the sizes that was true when a graph was traced."""

    expr: sympy.Basic
    purpose: Purpose
    where: Location = field(default=Location(), compare=False)


class ConditionRecorder:
    """Collects one trace's conditions in order. `symbols` maps PyTorch's symbols to ours."""

    def __init__(self) -> None:
        self.symbols: Substitution = {}
        self._raw: dict[tuple[sympy.Basic, Purpose], Location] = {}

    def add(self, expr: sympy.Basic, purpose: Purpose) -> None:
        if expr.free_symbols <= self.symbols.keys() and (expr, purpose) not in self._raw:
            self._raw[expr, purpose] = _user_line()

    def conditions(self) -> list[Condition]:
        found = (Condition(x.xreplace(self.symbols), why, at) for (x, why), at in self._raw.items())
        return [x for x in dict.fromkeys(found) if x.expr is not sympy.true]


def _callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code.co_filename != __file__:
            yield frame
        frame = frame.f_back


def _user_line() -> Location:
    places = ((x.f_code.co_filename, x.f_lineno) for x in traced_frames(sys._getframe()))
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
    """Tells from the stack why the code that is running evaluates `fact`."""
    frames = _callers()
    asker, is_direct, is_check, source = next(frames), False, False, ""
    while asker.f_code.co_filename in SYMBOLIC_NUMBER_FILES:
        name = asker.f_code.co_name
        is_check |= name == "expect_true"
        source = asker.f_locals.get("file") or source  # the C++ file that asks, if one does
        # C++ calls the methods of a SymNode, and Python goes through another function first.
        is_direct = "sym_node" not in asker.f_code.co_filename and "evaluate" not in name
        asker = next(frames)
    rules = []
    for frame in (asker, *frames):
        if not frame.f_code.co_filename.startswith(internals.TORCH_FOLDER):
            break
        rules.append(frame.f_code.co_name)
        if rules[-1] in DISPATCH_FUNCTIONS:
            break
    if is_check or (rules and rules[0].startswith("_verify")):
        return Purpose.REQUIREMENT
    picks_backend = rules[:1] == ["conv"]
    if picks_backend or any(map(internals.STRIDE_FUNCTIONS.search, (*rules, source))):
        return Purpose.STRIDE
    if not (in_operator or _is_dispatching()) and (is_direct or not rules):
        return Purpose.BRANCH
    if _only_excludes_small(fact) and not any("slice" in name for name in rules[:1]):
        return Purpose.STRIDE  # or a test for broadcasting, which a later requirement decides
    return Purpose.SHAPE


def _is_dispatching() -> bool:
    return any(frame.f_code.co_name in DISPATCH_FUNCTIONS for frame in _callers())


class SizeFixed(Exception):
    """Code that must keep sizes symbolic has read one as a number. The argument is the size."""


class _Local(threading.local):
    is_watching = False
    forbids_fixing = False
    recorder: ConditionRecorder | None = None


_LOCAL = _Local()


def _fixes_size(fact: sympy.Basic, purpose: Purpose, is_test: bool) -> bool:
    """Whether a guard would allow a size only one value, although the operator allows others."""
    if is_test and purpose in (Purpose.STRIDE, Purpose.REQUIREMENT):
        return False
    return isinstance(fact, sympy.Eq) and fact.rhs.is_Integer and fact.lhs.is_polynomial() is True


def _wrap_evaluate(original: Callable[..., sympy.Basic]) -> Callable[..., sympy.Basic]:
    def evaluate_expr(
        environment: ShapeEnv, expr: sympy.Basic, hint: object = None, *args: object, **kw: object
    ) -> sympy.Basic:
        if not _LOCAL.is_watching or hint is None or not expr.free_symbols:
            return original(environment, expr, hint, *args, **kw)
        if isinstance(hint, bool):
            fact = expr if hint else sympy.Not(expr)
        else:
            fact = sympy.Eq(expr, hint, evaluate=False)
        purpose = _purpose(fact, _LOCAL.recorder is None)
        if _LOCAL.forbids_fixing and _fixes_size(fact, purpose, isinstance(hint, bool)):
            raise SizeFixed(fact.args[0])
        if purpose is not Purpose.STRIDE and not isinstance(hint, bool):
            # A polynomial that becomes an int is fixed, since tracing each value would never end.
            purpose = Purpose.REQUIREMENT if expr.is_polynomial() else purpose
        elif purpose is Purpose.SHAPE and isinstance(fact, sympy.Eq) and fact.rhs != 1:
            purpose = Purpose.REQUIREMENT  # two sizes that must agree
        if _LOCAL.recorder and purpose is not Purpose.STRIDE:
            _LOCAL.recorder.add(fact, purpose)
        if purpose is Purpose.STRIDE and isinstance(hint, bool):
            return sympy.sympify(hint)
        return original(environment, expr, hint, *args, **kw)

    return evaluate_expr


def _wrap_comparison(name: str, original: Callable[..., object]) -> Callable[..., object]:
    """Records the comparisons, such as `n == 0`, that SymPy decides because sizes are positive."""

    def compare(size: torch.SymInt, other: object) -> object:
        result, recorder = original(size, other), _LOCAL.recorder
        if not (recorder and isinstance(other, int | torch.SymInt)):
            return result
        left, right, answer = (sympy_expr(x) for x in (size, other, result))
        if name in _EXTREMES and answer in (left, right):
            fact = _EXTREMES[name](answer, left + right - answer, evaluate=False)
        elif name in _RELATIONS and answer in (sympy.true, sympy.false):
            relation = _RELATIONS[name if answer else _OPPOSITES[name]]
            fact = relation(left, right, evaluate=False)
        else:
            return result
        if fact.free_symbols and left != right and _is_asked_by_model():
            recorder.add(fact, Purpose.BRANCH)
        return result

    return compare


def _is_asked_by_model() -> bool:
    helpers = (*SYMBOLIC_NUMBER_FILES, internals.MIN_MAX_FILE)
    frames = (x for x in _callers() if "torch_function" not in x.f_code.co_name)
    asker = next(x for x in frames if x.f_code.co_filename not in helpers)
    return is_user_code(asker.f_code.co_filename) and not _is_dispatching()


@contextmanager
def watch_sizes(recorder: ConditionRecorder | None = None) -> Iterator[None]:
    """Keeps choices of strides from becoming guards, and gives every other condition to `recorder`.

    Without a recorder, all the code that is traced counts as the definition of an operator.
    """
    with TRACING_LOCK, ExitStack() as stack:
        stack.enter_context(patch.object(_LOCAL, "recorder", recorder))
        if not _LOCAL.is_watching:
            stack.enter_context(patch.object(_LOCAL, "is_watching", True))
            stack.enter_context(tracing_alone())
            evaluate = _wrap_evaluate(ShapeEnv.evaluate_expr)
            stack.enter_context(patch.object(ShapeEnv, "evaluate_expr", evaluate))
            stack.enter_context(internals.hide_frames_of(__file__))
            stack.enter_context(internals.symbolic_fft_shapes())
            stack.enter_context(internals.direct_overlap_add_shape())
        for name in (*_RELATIONS, *_EXTREMES) if recorder else ():
            compare = _wrap_comparison(name, getattr(torch.SymInt, name))
            stack.enter_context(patch.object(torch.SymInt, name, compare))
        yield


@contextmanager
def keep_sizes_free() -> Iterator[None]:
    """Watches sizes, and raises `SizeFixed` in place of a guard that would fix one.

    It surrounds what is traced after the export, which must serve all the sizes that it allows.
    """
    with watch_sizes(), patch.object(_LOCAL, "forbids_fixing", True):
        yield
