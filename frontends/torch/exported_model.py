"""The result of the export phase: a model's traced graphs, and the calls that each one serves."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import Argument

from tessera_tvm.frontends.torch.fx.programs import user_inputs, user_outputs
from tessera_tvm.frontends.torch.internals import sympy_expr
from tessera_tvm.frontends.torch.tensors import NUMBER_TYPES
from tessera_tvm.frontends.torch.tracing.size_conditions import Condition, Substitution
from tessera_tvm.runtime.signature import Assignment, Layout, Parameter, Tree

Region = tuple[Condition, ...]  # the sizes for which all of the conditions hold
SYMBOLIC = tuple(NUMBER_TYPES)


@dataclass(frozen=True)
class Variable:
    """A size or an integer that changes between calls, within inclusive bounds."""

    low: int | None = 0
    high: int | None = None
    name: str | None = None  # the name of the user's `Dim`, if there is one


@dataclass(frozen=True)
class Slot:
    """A tensor or a number that the model keeps from one call to the next."""

    name: str = field(compare=False)
    path: tuple[object, ...]  # where the model's objects hold it
    kind: type  # torch.Tensor, int or float
    dtype: torch.dtype
    shape: tuple[int | sympy.Symbol, ...] = ()
    symbol: sympy.Symbol | None = None  # for an int, the variable that stands for its value


@dataclass(frozen=True, eq=False)
class Case:
    """One functional graph, and the calls that it serves.

    Its inputs are the leaves of the arguments, and then the slots that it `reads`. Its outputs are
    the leaves of `result` and `assignments`, and then the slots that it `writes`. A leaf of one of
    these trees holds a position among the inputs or the outputs.

    A stage is one arrangement of the model's Python objects, such as before and after an attribute
    stops being None. A model starts in stage 0.
    """

    program: ExportedProgram
    parameters: tuple[Parameter, ...]
    result: Tree
    assignments: tuple[Assignment, ...] = ()
    symbols: Substitution = field(default_factory=dict)  # PyTorch's symbols, in our variables
    values: Substitution = field(default_factory=dict)  # the variables that this trace fixed
    regions: tuple[Region, ...] = ((),)
    known_guards: int = 0  # how many of the shape environment's guards the regions stand for
    stage: int = 0
    next_stage: int = 0
    reads: tuple[Slot, ...] = ()
    writes: tuple[Slot, ...] = ()
    is_needed: bool = True  # whether the example's call, or one after it, uses this case

    @cached_property
    def inputs(self) -> list[Node]:
        return user_inputs(self.program)

    @cached_property
    def outputs(self) -> list[Argument]:
        return user_outputs(self.program)

    @property
    def arguments(self) -> list[Node]:
        return self.inputs[: len(self.inputs) - len(self.reads)]

    @property
    def results(self) -> list[Argument]:
        return self.outputs[: len(self.outputs) - len(self.writes)]

    @property
    def slot_inputs(self) -> dict[Slot, Node]:
        return dict(zip(self.reads, self.inputs[len(self.arguments) :], strict=True))

    @property
    def slot_outputs(self) -> dict[Slot, Argument]:
        return dict(zip(self.writes, self.outputs[len(self.results) :], strict=True))

    def size(self, size: object) -> sympy.Expr:
        """Rewrites one of the graph's sizes in terms of the model's variables."""
        return sympy_expr(size).xreplace(self.symbols)


@dataclass(frozen=True)
class ExportedModel:
    """A traced model. Its first case determines the signature."""

    name: str
    program: ExportedProgram  # the first call alone, not made functional, for debugging
    cases: tuple[Case, ...]
    variables: Mapping[sympy.Symbol, Variable]
    formulas: tuple[tuple[sympy.Expr, ...], ...]  # each flat argument's shape, or its value
    layouts: tuple[Layout, ...] = ()  # each with a position among the arguments' leaves
    first: Mapping[Slot, torch.Tensor | float] = field(default_factory=dict)  # initial values
    has_state: bool = False  # if not, every call reads the slots' first values
