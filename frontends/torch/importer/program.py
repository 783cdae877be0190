"""Converts a traced model's cases to one Relax function, and builds its signature."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import sympy
import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.node import Argument
from tvm import relax

from tessera_tvm.base.errors import Location, TesseraError
from tessera_tvm.base.logging import LOG
from tessera_tvm.base.tensors import numpy_dtype
from tessera_tvm.frontends.ops import indexing, shapes
from tessera_tvm.frontends.ops import promotion as P
from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.complex import Complex, from_pairs, is_complex, part_like, to_pairs
from tessera_tvm.frontends.torch.exported_model import Case, ExportedModel, Slot
from tessera_tvm.frontends.torch.fx import autocast
from tessera_tvm.frontends.torch.fx.programs import environment_of, example_of, weights_of
from tessera_tvm.frontends.torch.importer.case_dispatch import CaseDispatch
from tessera_tvm.frontends.torch.importer.guards import Guards
from tessera_tvm.frontends.torch.importer.input_symbols import Formulas, InputSymbols
from tessera_tvm.frontends.torch.importer.inputs_outputs import (
    RANDOM_STATE,
    InputsOutputs,
    checked_dtype,
    identifier,
    refusal,
    with_data,
)
from tessera_tvm.frontends.torch.importer.result_check import Converted
from tessera_tvm.frontends.torch.importer.walker import Walker
from tessera_tvm.frontends.torch.internals import sympy_expr
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.symbolic_sizes import Sizes
from tessera_tvm.frontends.torch.tensors import dtype_name, overlap, to_numpy
from tessera_tvm.frontends.torch.tracing import locations, size_conditions
from tessera_tvm.ir import builder
from tessera_tvm.ir.block_builder import current_block_builder
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.ir.location import to_span
from tessera_tvm.ir.types import Value, is_one, same_dim
from tessera_tvm.ir.weights import Weights
from tessera_tvm.runtime.signature import Layout, Signature, Tree
from tessera_tvm.runtime.structure import with_output_names

_STAGE = "model.stage"  # the name of the state input that holds the stage's number
_LARGEST_INT = 2.0**62
_NUMBER_DTYPES: dict[type, str] = {
    **dict.fromkeys((bool, torch.SymBool), "bool"),
    **dict.fromkeys((int, torch.SymInt), "int64"),
    **dict.fromkeys((float, torch.SymFloat), "float64"),
}


def import_program(exported: ExportedModel) -> ImportedModel:
    """Imports a model. A case that fails is left out, unless the example's calls need it."""
    while True:
        with autocast.suspended(), Weights().active() as weights, builder.Builder() as open_builder:
            importer = _Importer(exported, weights)
            try:
                with current_block_builder():
                    signature = with_output_names(importer.run())
            except TesseraError as error:
                if (failed := importer.converting) is None or failed.is_needed:
                    raise
                LOG.debug("some sizes will be refused: %s", error.message)
                cases = tuple(case for case in exported.cases if case is not failed)
                if {case.next_stage for case in cases} - {case.stage for case in cases}:
                    raise
                exported = dataclasses.replace(exported, cases=cases)
                continue
            module = open_builder.finish(importer.io.inputs, importer.io.outputs)
        location = importer.io.random_op_location
        return ImportedModel(module, weights, signature, exported.name, random_op_location=location)


class _Importer:
    def __init__(self, exported: ExportedModel, weights: Weights) -> None:
        self.exported, self.cases = exported, exported.cases
        self.sizes = Sizes()
        self.symbols = InputSymbols(exported.variables, self.sizes)
        self.io = InputsOutputs(self.symbols, self.sizes, weights)
        self.arguments: list[Converted] = []
        self.slots: dict[Slot, Value] = {}
        self.converting: Case | None = None  # to blame if conversion fails

    def run(self) -> Signature:
        first, formulas = self.cases[0], self.exported.formulas
        kept = [x for case in self.cases for x in (*case.reads, *case.writes)]
        kept = list(dict.fromkeys(kept)) if self.exported.has_state else []
        given = [(x.name, formula) for x, formula in zip(first.arguments, formulas, strict=True)]
        tensors = [x for x, node in zip(given, first.arguments, strict=True) if _is_tensor(node)]
        tensors += [(identifier(x.name), sympy.sympify(x.shape)) for x in kept]
        self.symbols.declare(tensors)
        leaves = [self._argument(*pair) for pair in zip(first.arguments, formulas, strict=True)]
        self.slots = {slot: self._slot(slot) for slot in kept}
        has_stages = any(case.stage for case in self.cases)
        stage = self.io.add_state(_STAGE, np.zeros((), np.int64)) if has_stages else None

        results, updates = self._effects(stage)
        leaf = functools.cache(lambda n: self._result(results[n], n))
        result = pytrees.with_leaves(first.result, leaf)
        assignments = [
            dataclasses.replace(x, contents=pytrees.with_leaves(x.contents, leaf))
            for x in first.assignments
        ]
        for target, value in updates.items():
            self.io.add_update(target, value)
        if self.io.key is not None:
            self.io.add_update(RANDOM_STATE, P.add(self.io.key, 1))
        return Signature(
            tuple(self.io.input_specs),
            tuple(self.io.output_specs),
            tuple(
                dataclasses.replace(x, tree=pytrees.with_leaves(x.tree, leaves.__getitem__))
                for x in first.parameters
            ),
            result,
            self.symbols.declared,
            tuple(self.io.state),
            tuple(self.io.updates),
            "torch",
            assignments=tuple(assignments),
            layouts=tuple(_flat_layout(x, leaves[x.input]) for x in self.exported.layouts),
        )

    def _argument(self, node: Node, formulas: Formulas) -> Tree:
        """Adds one flat argument as an input, or as a constant, and returns its `Tree` leaf."""
        example, position = example_of(node), len(self.io.inputs)
        if is_complex(example):
            dtype = checked_dtype(node.name, part_like(example))
            pairs = self.io.add_input(node.name, dtype, (*formulas, sympy.Integer(2)))
            self.arguments.append(from_pairs(pairs))
            return Tree("complex", position)
        if isinstance(example, torch.Tensor):
            dtype = checked_dtype(node.name, example)
            self.arguments.append(self.io.add_input(node.name, dtype, formulas))
            return Tree("tensor", position)
        if formulas and not formulas[0].is_Integer:
            number = self.io.add_input(node.name, "int64", ())
            self.arguments.append(self.symbols.read(node.name, number, formulas[0]))
            return Tree("number", position)
        if not (formulas or example is None or isinstance(example, int | float | str)):
            hint = "pass a number that changes between calls as a 0-d tensor"
            raise refusal(f"input {node.name} is a {type(example).__name__}", hint)
        self.arguments.append(int(formulas[0]) if formulas else example)
        return Tree("constant", self.arguments[-1])

    def _slot(self, slot: Slot) -> Value:
        """Adds a slot's state input.

        A slot that stage 0 lacks starts as zeros, which nothing reads.
        """
        empty = torch.empty(0, dtype=slot.dtype, device="meta")
        dtype = numpy_dtype(checked_dtype(slot.name, empty))
        first: torch.Tensor | float | np.ndarray | None = self.exported.first.get(slot)
        if first is None:
            first = np.zeros([size if isinstance(size, int) else 0 for size in slot.shape], dtype)
        first = to_numpy(first) if isinstance(first, torch.Tensor) else first
        value = self.io.add_state(slot.name, np.array(first, dtype, order="C"), slot)
        if slot.symbol is not None:
            self.symbols.read(slot.name, value, slot.symbol)
        return value

    def _effects(self, stage: Value | None) -> tuple[list[Converted], dict[str | Slot, Value]]:
        """Returns the flat results, and the new value of each input or slot that a case changes."""
        targets: list[str | Slot] = [x for case in self.cases for x in _changed(case)]
        targets = [x for x in dict.fromkeys(targets) if isinstance(x, str) or x in self.slots]
        first, is_single = self.cases[0], len(self.cases) == 1
        sides = zip(*(case.results for case in self.cases), strict=True)
        varying = [n for n, side in enumerate(sides) if is_single or not _is_constant(side)]

        def convert(case: Case) -> list[Converted]:
            results, changes = self._convert(case)
            if not is_single:
                for n in varying:
                    results[n] = _branch_result(results[n], case.results[n])
            own = [results[n] for n in varying]
            new = [changes.get(x, self.io.input_for(x)) for x in targets]
            return [*own, *new, *([] if stage is None else [P.cast(case.next_stage, "int64")])]

        values = CaseDispatch(self.cases, self.sizes, stage).run(convert)
        results: list[Converted] = list(first.results)  # type: ignore[arg-type]
        for n, value in zip(varying, values, strict=False):
            is_pairs = not is_single and is_complex(example_of(results[n]))
            results[n] = from_pairs(value) if is_pairs else value
        staged = [] if stage is None else [_STAGE]
        return results, dict(zip((*targets, *staged), values[len(varying) :], strict=True))

    def _convert(self, case: Case) -> tuple[list[Converted], dict[str | Slot, Value]]:
        """Converts one case, and returns its results and the new values of what it changes."""
        self.converting, program = case, case.program
        # A converter may ask about an example's layout, which must not become a guard.
        with self.sizes.scope(), size_conditions.watch_sizes():
            self.sizes.translate(case.symbols)
            values = self._weights(case)
            given = (*self.arguments, *map(self._read, case.reads))
            for node, value in zip(case.inputs, given, strict=True):
                values[node] = self._with_case_sizes(value, node)
            guards = Guards(environment_of(program), self.sizes, case.known_guards)
            guards.check_new()
            walker = Walker(self.sizes, guards, self.io.random_key)
            placeholders = program.graph.find_nodes(op="placeholder")
            flat = walker.run(program.graph_module, [values[node] for node in placeholders])
            if walker.missing:
                raise walker.missing.error()
            for slot, new in case.slot_outputs.items():
                if slot in self.slots and slot.kind is int:
                    self._require_small(slot, sympy_expr(example_of(new)))
        pairs = list(zip(program.graph_signature.output_specs, flat, strict=True))
        outputs = [value for spec, value in pairs if spec.kind == OutputKind.USER_OUTPUT]
        changes: dict[str | Slot, Value] = {
            spec.target: self._updated_value(spec.target, value, values)
            for spec, value in pairs
            if spec.kind != OutputKind.USER_OUTPUT and spec.target
        }
        written = zip(case.writes, outputs[len(case.results) :], strict=True)
        changes |= {x: P.cast(new, dtype_name(x.dtype)) for x, new in written if x in self.slots}
        self.converting = None
        return outputs[: len(case.results)], changes

    def _require_small(self, slot: Slot, formula: sympy.Expr) -> None:
        """Fails a call before an int overflows, since the ints of Python never do."""
        with builder.current().at(to_span(Location(module=slot.name))):
            for term in sympy.ordered({formula, *formula.atoms(sympy.Mul)}):
                factors = map(self.sizes.tensor, sympy.Mul.make_args(term))
                is_small = P.le(relax.op.abs(functools.reduce(P.mul, factors)), _LARGEST_INT)
                message, hint = f"computing {slot.name} passes 2**62", "keep it smaller"
                indexing.require(is_small, message, code="E_SHAPE_MISMATCH", hint=hint)

    def _read(self, slot: Slot) -> Converted:
        """Returns a slot's value, which is a constant if the model turned out to have no state."""
        if slot in self.slots or slot.kind is int:
            return self.slots.get(slot)
        first = self.exported.first[slot]
        is_float = slot.kind is float
        return P.cast(first, "float64") if is_float else self.io.weight(slot.name, first)

    def _with_case_sizes(self, value: Converted, node: Node) -> Converted:
        """Reshapes an input so that its sizes have the formulas that one case has for them."""
        example = example_of(node)
        if not isinstance(example, torch.Tensor):
            return self.sizes.dim(example) if isinstance(example, torch.SymInt) else example
        fit = functools.partial(shapes.reshape, sizes=self.sizes.shape(example))
        return value.map(fit) if isinstance(value, Complex) else fit(value)

    def _weights(self, case: Case) -> dict[Node, Converted]:
        """Converts a case's weights.

        Those that a user's `ExportedProgram` writes to become state.
        """
        signature = case.program.graph_signature
        names = {spec.arg.name: str(spec.target) for spec in signature.input_specs}
        written = {spec.target for spec in signature.output_specs}
        tensors = weights_of(case.program)
        used = {x: tensor for x, tensor in tensors.items() if x.users or names[x.name] in written}
        values: dict[Node, Converted] = dict.fromkeys(tensors)
        for node, tensor in used.items():
            if (name := names[node.name]) not in written:
                values[node] = self.io.weight(name, tensor)
                continue
            checked_dtype(name, with_data(name, tensor))
            if sum(overlap(tensor, other) for other in used.values()) > 1:
                problem = f"the model writes to {name}, which shares memory with another weight"
                raise refusal(problem, "compile the module itself, or clone one of them")
            values[node] = self.io.add_state(name, to_numpy(tensor).copy())
        return values

    def _updated_value(self, name: str, value: Value, values: dict[Node, Converted]) -> Value:
        """Casts and broadcasts the new value of an input or a buffer to that tensor's type."""
        if isinstance(value, Complex):
            problem = f"the model writes to the complex {name}"
            raise refusal(problem, "return the new value instead")
        whole = self.io.input_for(name)
        target = next((values[node] for node in values if node.name == name), whole)
        sizes = zip(builder.shape(value)[::-1], builder.shape(target)[::-1], strict=False)
        resized = any(not (is_one(new) or same_dim(new, old)) for new, old in sizes)
        if resized or builder.rank(value) > builder.rank(target):
            problem = f"the model changes the shape of {name}"
            raise refusal(problem, "pass it in and return it instead")
        value = shapes.broadcast_to(P.cast(value, builder.dtype(target)), builder.shape(target))
        return shapes.reshape(value, builder.shape(whole))

    def _result(self, value: Converted, position: int) -> Tree:
        node, name = self.cases[0].results[position], f"output_{len(self.io.outputs)}"
        if value is None or isinstance(value, int | float | str):
            return Tree("constant", value)
        if isinstance(value, Complex):
            with builder.current().at(to_span(locations.of_node(node))):  # type: ignore[arg-type]
                pairs = builder.emit(to_pairs(value))
            return Tree("complex", self.io.add_output(name, pairs))
        value = value if P.is_tensor(value) else P.cast(value, "int64")
        return Tree("tensor" if _is_tensor(node) else "number", self.io.add_output(name, value))


def _is_tensor(node: Argument) -> bool:
    return isinstance(example_of(node), torch.Tensor)


def _is_constant(outputs: Sequence[Argument]) -> bool:
    """Whether every case gives the same Python value."""
    return not any(isinstance(x, Node) for x in outputs) and len(set(map(repr, outputs))) == 1


def _changed(case: Case) -> Iterator[str | Slot]:
    """Yields the names of the inputs and buffers that a case changes, and then the slots."""
    specs = case.program.graph_signature.output_specs
    yield from (x.target for x in specs if x.kind != OutputKind.USER_OUTPUT and x.target)
    old = case.slot_inputs
    for slot, new in case.slot_outputs.items():
        source = new.args[0] if isinstance(new, Node) and new.target is aten.clone.default else new
        if slot not in old or source is not old[slot]:
            yield slot


def _branch_result(value: Converted, node: Argument) -> Value:
    """Converts a result to a real tensor, since nothing else can leave a branch."""
    if isinstance(value, Complex):
        return to_pairs(value)
    return value if _is_tensor(node) else P.cast(value, _NUMBER_DTYPES[type(example_of(node))])


def _flat_layout(layout: Layout, leaf: Tree) -> Layout:
    """Moves a layout to a flat input, where a complex tensor has one more axis."""
    parts = leaf.kind == "complex"
    order, steps = layout.order + (len(layout.order),) * parts, layout.steps + (1,) * parts
    return Layout(leaf.value, order, steps, layout.from_start)
