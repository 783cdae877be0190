"""Turns one trace into a case, and checks that compiled code can reproduce its effects."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import internals, pytrees
from tessera_tvm.frontends.torch.capture import dynamic_inputs
from tessera_tvm.frontends.torch.capture.call_tracer import CallTracer, Perturbation
from tessera_tvm.frontends.torch.capture.perturbation import Perturber
from tessera_tvm.frontends.torch.capture.state import State
from tessera_tvm.frontends.torch.exported_model import Case, Region, Slot, Variable
from tessera_tvm.frontends.torch.fx import dtensors, layouts
from tessera_tvm.frontends.torch.fx.aliases import NO_COPY, AliasAnalysis
from tessera_tvm.frontends.torch.fx.functionalize import is_pure, to_functional
from tessera_tvm.frontends.torch.fx.programs import (
    all_nodes,
    environment_of,
    example_of,
    user_inputs,
    user_outputs,
    weights_of,
)
from tessera_tvm.frontends.torch.fx.training_mode import check_mode
from tessera_tvm.frontends.torch.internals import sympy_expr
from tessera_tvm.frontends.torch.operators import draws_randomly
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.frontends.torch.tracing.size_conditions import Condition, Purpose
from tessera_tvm.runtime.signature import Layout


@dataclass(frozen=True)
class Trace:
    case: Case
    ranges: Mapping[sympy.Symbol, Variable]  # the variables' ranges, as tracing narrowed them
    layouts: Mapping[int, Layout]  # the required layouts, by position among the inputs
    written: frozenset[Slot]  # the slots that are written in place
    owners: Mapping[Slot, object]  # the slot or the node that owns each new value's memory


def run_export(tracer: CallTracer) -> ExportedProgram:
    program = tracer.export()
    dtensors.localize(program)
    check_mode(program, tracer.call.module.training)
    draw = next(filter(draws_randomly, all_nodes(program.graph_module)), None)
    if draw and tracer.generator.was_seeded:
        raise ExportError(
            "the model seeds PyTorch's generator, whose numbers compiled code cannot repeat",
            where=locations.of_node(draw),
            hints=["draw the numbers once, outside forward, or pass them in"],
        )
    return program


def learn_writes(aliases: AliasAnalysis, state: State) -> None:
    """Makes slots of the model's own tensors that a trace wrote to, which invalidates the trace."""
    if is_pure(aliases.original.graph_module):
        return
    weights, version = weights_of(aliases.program), state.version
    writes = [(node, root) for node, x in aliases.writes if (root := aliases.root(x)) in weights]
    missing = [node for node, root in writes if not state.note_written(weights[root])]
    if writes and state.version == version:
        raise ExportError(
            "the model writes to a tensor that none of its own objects holds",
            where=locations.of_node((missing or [writes[0][0]])[0]),
            hints=["keep that tensor in an attribute of a module, as a plain dense tensor"],
        )


def to_trace(tracer: CallTracer, aliases: AliasAnalysis) -> Trace:
    """Makes a trace's graph functional, and finds what it requires of its inputs."""
    case = _case(tracer, aliases.original)
    has_no_writes = is_pure(aliases.original.graph_module) and not case.writes
    written, owners = (frozenset(), {}) if has_no_writes else _slot_effects(case, aliases)
    required = layouts.requirements(aliases)
    relaxed = layouts.requirements(aliases, frozenset({"is_contiguous", NO_COPY}))
    case = replace(case, program=to_functional(aliases))
    perturber = Perturber(tracer, case, _retrace)
    perturber.check_text()
    perturber.check_opaque_branches()
    parameters = perturber.parameters()
    perturber.check_identity()
    # `if not x.is_contiguous(): x = x.contiguous()` requires nothing of a layout.
    if relaxed != required and perturber.is_same_under(Perturbation.LAYOUT):
        required = relaxed
    known = (x for x in required.conditions if x.expr.free_symbols <= case.symbols.keys())
    more = (replace(x, expr=x.expr.xreplace(case.symbols)) for x in known)
    region = (*case.regions[0], *(x for x in more if x.expr.free_symbols))
    case = replace(case, parameters=parameters, regions=(tuple(dict.fromkeys(region)),))
    return Trace(case, dict(_ranges(case)), required.layouts, written, owners)


def _retrace(tracer: CallTracer) -> Case:
    program = run_export(tracer)
    return replace(_case(tracer, program), program=to_functional(AliasAnalysis(program)))


def region_of(tracer: CallTracer) -> Region:
    """Returns the sizes for which tracing takes the path that it took, even if it then failed."""
    fixed = (Condition(sympy.Eq(*pair), Purpose.REQUIREMENT) for pair in tracer.fixed.items())
    return (*fixed, *tracer.recorder.conditions())


def _case(tracer: CallTracer, program: ExportedProgram) -> Case:
    """Describes a trace as a case, whose region includes the values at which it fixed variables."""
    inputs, symbols = user_inputs(program), tracer.recorder.symbols
    values: dict[sympy.Symbol, sympy.Expr] = {}
    for leaf, node in zip(tracer.leaves, inputs, strict=True):
        for axis, formula in leaf.sizes.items():
            size = example_of(node) if axis is None else example_of(node).shape[axis]
            value = dynamic_inputs.solved(formula, sympy_expr(size).xreplace(symbols))
            values |= {x: value for x in formula.free_symbols if value != x}
    region = region_of(tracer)
    stated = {frozenset(x.expr.args) for x in region if isinstance(x.expr, sympy.Eq)}
    implied = (sympy.Eq(*pair) for pair in values.items() if frozenset(pair) not in stated)
    environment = environment_of(program)
    return Case(
        program,
        pytrees.parameters(tracer.call.spec, tracer.call.positional),
        tracer.result,
        tracer.assignments,
        symbols,
        values,
        ((*region, *(Condition(x, Purpose.REQUIREMENT) for x in implied)),),
        len(environment.guards) if environment else 0,
        reads=tuple(tracer.stage.slots),
        writes=tuple(tracer.after.slots),
    )


def _ranges(case: Case) -> Iterator[tuple[sympy.Symbol, Variable]]:
    """Yields each variable's range. A lower bound of 2 is only PyTorch's assumption, so it goes."""
    environment = environment_of(case.program)
    for symbol, variable in case.symbols.items():
        if variable.is_Symbol and environment and variable not in case.values:
            low, high = internals.integer_bounds(environment.var_to_range[symbol])
            is_assumed = dynamic_inputs.is_size(variable) and low is not None and low <= 2
            yield variable, Variable(None if is_assumed else low, high)
    yield from ((x, Variable(int(n), int(n))) for x, n in case.values.items() if n.is_Integer)


def _slot_effects(case: Case, aliases: AliasAnalysis) -> tuple[frozenset[Slot], dict[Slot, object]]:
    """Finds the slots that a trace writes in place, and the owner of each new value's memory."""
    inputs, outputs = user_inputs(aliases.program), user_outputs(aliases.program)
    read = zip(case.reads, inputs[len(case.arguments) :], strict=True)
    copies = {copy: slot for slot, node in read for copy in node.users}
    written = {copies[root] for _, x in aliases.writes if (root := aliases.root(x)) in copies}
    new = zip(case.writes, outputs[len(case.results) :], strict=True)
    roots = {x: aliases.root(y) for x, y in new if x.kind is torch.Tensor and isinstance(y, Node)}
    return frozenset(written), {slot: copies.get(root, root) for slot, root in roots.items()}
