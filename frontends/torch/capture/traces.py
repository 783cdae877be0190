"""Makes a case of one trace, and checks that its effects are ones that compiled code can have."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.capture import dynamic_inputs, perturbation
from tessera_tvm.frontends.torch.capture.call_tracer import Probe, Shell
from tessera_tvm.frontends.torch.capture.state import State
from tessera_tvm.frontends.torch.exported_model import (
    Case,
    Region,
    Slot,
    Variable,
    environment_of,
    example_of,
    user_inputs,
    user_outputs,
    weights_of,
)
from tessera_tvm.frontends.torch.fx import dtensors, layouts
from tessera_tvm.frontends.torch.fx.aliases import NO_COPY, Memory, all_nodes
from tessera_tvm.frontends.torch.fx.functionalize import is_pure, purified
from tessera_tvm.frontends.torch.fx.training_mode import check_mode
from tessera_tvm.frontends.torch.internals import sympy_expr
from tessera_tvm.frontends.torch.table import draws_randomly
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.frontends.torch.tracing.size_conditions import Condition, Purpose
from tessera_tvm.runtime.signature import Layout


@dataclass(frozen=True)
class Trace:
    case: Case
    ranges: Mapping[sympy.Symbol, Variable]  # as tracing narrowed them
    layouts: Mapping[int, Layout]  # those that it requires, by position among the inputs
    written: frozenset[Slot]  # in place
    owners: Mapping[Slot, object]  # of each new value's memory: a slot that was read, or a node


def exported(shell: Shell) -> ExportedProgram:
    program = shell.export()
    dtensors.localize(program)
    check_mode(program, shell.call.module.training)
    draw = next(filter(draws_randomly, all_nodes(program.graph_module)), None)
    if draw and shell.seeding.was_seeded:
        raise ExportError(
            "the model seeds PyTorch's generator, whose numbers compiled code cannot repeat",
            where=locations.of_node(draw),
            hints=["draw the numbers once, outside forward, or pass them in"],
        )
    return program


def learn_writes(memory: Memory, state: State) -> None:
    """Make slots of the model's own tensors that a trace wrote to, which voids that trace."""
    if is_pure(memory.original.graph_module):
        return
    weights, version = weights_of(memory.program), state.version
    writes = [(node, root) for node, x in memory.writes if (root := memory.root(x)) in weights]
    missing = [node for node, root in writes if not state.note_written(weights[root])]
    if writes and state.version == version:
        raise ExportError(
            "the model writes to a tensor that none of its own objects holds",
            where=locations.of_node((missing or [writes[0][0]])[0]),
            hints=["keep that tensor in an attribute of a module, as a plain dense tensor"],
        )


def finished(shell: Shell, memory: Memory) -> Trace:
    case = _case(shell, memory.original)
    is_quiet = is_pure(memory.original.graph_module) and not case.writes
    written, owners = (frozenset(), {}) if is_quiet else _slot_effects(case, memory)
    required = [
        layouts.requirements(memory, x)
        for x in (frozenset(), frozenset({"is_contiguous", NO_COPY}))
    ]
    may_ignore = required[0] != required[1]
    case = dataclasses.replace(case, program=purified(memory))
    perturbation.check_text(shell, case, _retrace)
    perturbation.check_stand_ins(shell, case, _retrace)
    case = perturbation.with_key_order(shell, case, _retrace)
    perturbation.check_identity(shell, case, _retrace)
    # `if not x.is_contiguous(): x = x.contiguous()` requires nothing of a layout.
    needs = required[may_ignore and perturbation.is_same_under(Probe.LAYOUT, shell, case, _retrace)]
    known = (x for x in needs.conditions if x.expr.free_symbols <= case.symbols.keys())
    more = (dataclasses.replace(x, expr=x.expr.xreplace(case.symbols)) for x in known)
    region = (*case.regions[0], *(x for x in more if x.expr.free_symbols))
    case = dataclasses.replace(case, regions=(tuple(dict.fromkeys(region)),))
    return Trace(case, dict(_ranges(case)), needs.layouts, written, owners)


def _retrace(shell: Shell) -> Case:
    program = exported(shell)
    return dataclasses.replace(_case(shell, program), program=purified(Memory(program)))


def region_of(shell: Shell) -> Region:
    """The sizes for which tracing goes as it did, whether or not it came to an end."""
    fixed = (Condition(sympy.Eq(*pair), Purpose.REQUIREMENT) for pair in shell.fixed.items())
    return (*fixed, *shell.decisions.conditions())


def _case(shell: Shell, program: ExportedProgram) -> Case:
    inputs, symbols = user_inputs(program), shell.decisions.symbols
    values: dict[sympy.Symbol, sympy.Expr] = {}
    for leaf, node in zip(shell.leaves, inputs, strict=True):
        for axis, formula in leaf.sizes.items():
            size = example_of(node) if axis is None else example_of(node).shape[axis]
            value = dynamic_inputs.solved(formula, sympy_expr(size).xreplace(symbols))
            values |= {x: value for x in formula.free_symbols if value != x}
    region = region_of(shell)
    stated = {
        side for x in region if isinstance(x.expr, sympy.Eq) for side in [frozenset(x.expr.args)]
    }
    implied = (sympy.Eq(*pair) for pair in values.items() if frozenset(pair) not in stated)
    environment = environment_of(program)
    return Case(
        program,
        pytrees.parameters(shell.call.spec, shell.call.positional),
        shell.result,
        shell.assignments,
        symbols,
        values,
        ((*region, *(Condition(x, Purpose.REQUIREMENT) for x in implied)),),
        len(environment.guards) if environment else 0,
        reads=tuple(shell.stage.slots),
        writes=tuple(shell.after.slots),
    )


def _ranges(case: Case) -> Iterator[tuple[sympy.Symbol, Variable]]:
    environment = environment_of(case.program)
    for symbol, variable in case.symbols.items():
        if variable.is_Symbol and environment and variable not in case.values:
            bounds = environment.var_to_range[symbol]
            low, high = (int(x) if x.is_Integer else None for x in (bounds.lower, bounds.upper))
            is_assumed = dynamic_inputs.is_size(variable) and low is not None and low <= 2
            yield variable, Variable(None if is_assumed else low, high)
    yield from ((x, Variable(int(n), int(n))) for x, n in case.values.items() if n.is_Integer)


def _slot_effects(case: Case, memory: Memory) -> tuple[frozenset[Slot], dict[Slot, object]]:
    inputs, outputs = user_inputs(memory.program), user_outputs(memory.program)
    read = zip(case.reads, inputs[len(case.arguments) :], strict=True)
    copies = {copy: slot for slot, node in read for copy in node.users}
    written = {copies[root] for _, x in memory.writes if (root := memory.root(x)) in copies}
    new = zip(case.writes, outputs[len(case.results) :], strict=True)
    roots = {
        x: memory.root(node) for x, node in new if x.kind is torch.Tensor and isinstance(node, Node)
    }
    return frozenset(written), {slot: copies.get(root, root) for slot, root in roots.items()}
