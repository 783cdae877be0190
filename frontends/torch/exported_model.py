"""What the export phase gives: a model as one or more traced graphs, and when each one applies."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from tessera_tvm.frontends.torch.internals import ShapeEnv, sympy_expr
from tessera_tvm.frontends.torch.tracing.size_conditions import Condition
from tessera_tvm.runtime.signature import Assignment, Layout, Parameter, Tree

Region = tuple[Condition, ...]  # the sizes for which all of the conditions hold
NUMBER_TYPES: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
SYMBOLIC = tuple(NUMBER_TYPES)


@dataclass(frozen=True)
class Variable:
    """A size or an integer that changes between calls, within inclusive bounds."""

    low: int | None = 0
    high: int | None = None
    name: str | None = None  # that of the user's `Dim`


@dataclass(frozen=True)
class Slot:
    """A tensor or a number that the model keeps from one call to the next."""

    name: str = field(compare=False)
    path: tuple[object, ...]  # where the model's objects hold it
    kind: type  # torch.Tensor, int or float
    dtype: torch.dtype
    shape: tuple[int | sympy.Symbol, ...] = ()
    symbol: sympy.Symbol | None = None  # the variable that an int is


@dataclass(frozen=True, eq=False)
class Case:
    """One graph without writes to tensors, and the calls that it serves.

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
    symbols: Mapping[sympy.Symbol, sympy.Expr] = field(default_factory=dict)  # PyTorch's, in ours
    values: Mapping[sympy.Symbol, sympy.Expr] = field(default_factory=dict)  # of fixed variables
    regions: tuple[Region, ...] = ((),)
    known_guards: int = 0  # how many of the shape environment's guards the regions stand for
    stage: int = 0
    next_stage: int = 0
    reads: tuple[Slot, ...] = ()
    writes: tuple[Slot, ...] = ()
    is_needed: bool = True  # whether the example's call, or one after it, comes here

    @cached_property
    def inputs(self) -> list[Node]:
        return user_inputs(self.program)

    @cached_property
    def outputs(self) -> list[Any]:
        return user_outputs(self.program)

    @property
    def arguments(self) -> list[Node]:
        return self.inputs[: len(self.inputs) - len(self.reads)]

    @property
    def results(self) -> list[Any]:
        return self.outputs[: len(self.outputs) - len(self.writes)]

    def size(self, size: object) -> sympy.Expr:
        """One of the graph's sizes, in the model's variables."""
        return sympy_expr(size).xreplace(self.symbols)


@dataclass(frozen=True)
class Exported:
    """A model's cases. The first one gives the signature."""

    name: str
    program: ExportedProgram  # the first call alone, with its writes, for diagnosis
    cases: tuple[Case, ...]
    variables: Mapping[sympy.Symbol, Variable]
    formulas: tuple[tuple[sympy.Expr, ...], ...]  # of each leaf: its shape, or a dynamic int
    layouts: tuple[Layout, ...] = ()  # each with a position among the arguments' leaves
    first: Mapping[Slot, Any] = field(default_factory=dict)  # the slots of stage 0, as they start
    has_state: bool = False  # if not, every call reads the slots' first values


def example_of(value: Any) -> Any:
    """What tracing knew of a node. A constant stands for itself."""
    return value.meta.get("val") if isinstance(value, Node) else value


def user_inputs(program: ExportedProgram) -> list[Node]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(program.graph_signature.input_specs, nodes, strict=True)
    return [node for spec, node in pairs if spec.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Any]:
    pairs = zip(
        program.graph_signature.output_specs, program.graph.output_node().args[0], strict=True
    )
    return [node for spec, node in pairs if spec.kind == OutputKind.USER_OUTPUT]


def weights_of(program: ExportedProgram) -> dict[Node, Any]:
    """The parameter, buffer or constant behind each placeholder that is not an argument."""
    tensors = {**program.state_dict, **program.constants}
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(program.graph_signature.input_specs, nodes, strict=True)
    return {x: tensors.get(spec.target) for spec, x in pairs if spec.kind != InputKind.USER_INPUT}


def environment_of(program: ExportedProgram) -> ShapeEnv | None:
    """The shape environment of a program that has symbolic inputs."""
    for example in map(example_of, user_inputs(program)):
        for size in getattr(example, "shape", (example,)):
            if isinstance(size, torch.SymInt):
                return size.node.shape_env
    return None
