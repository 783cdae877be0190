"""Exports one call of a model, in one stage and at given sizes, and then restores its objects."""

from __future__ import annotations

import enum
import inspect
import warnings
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import internals, pytrees
from tessera_tvm.frontends.torch.capture import dynamic_inputs, global_state, opaque_values
from tessera_tvm.frontends.torch.capture.argument_mutation import ArgumentSnapshot
from tessera_tvm.frontends.torch.capture.dynamic_inputs import Leaf, Point
from tessera_tvm.frontends.torch.capture.snapshots import Path
from tessera_tvm.frontends.torch.capture.state import Stage, State
from tessera_tvm.frontends.torch.capture.symbolic_ints import SymbolicIntShims
from tessera_tvm.frontends.torch.capture.tensor_methods import TensorMethodMode
from tessera_tvm.frontends.torch.exported_model import Slot, Variable
from tessera_tvm.frontends.torch.fx import autocast, dtensors
from tessera_tvm.frontends.torch.internals import assume_true, is_fake, pytree, sympy_expr
from tessera_tvm.frontends.torch.tracing import (
    locations,
    packed_sequences,
    shape_rules,
    size_conditions,
)
from tessera_tvm.runtime.signature import Assignment, Tree

T = TypeVar("T")

_SLOTS = "tessera_state"  # the extra argument in which the exported module takes the slots


class Perturbation(enum.Enum):
    """The thing that a repeated trace changes, to see whether the results depend on it."""

    LAYOUT = enum.auto()  # the answer of `is_contiguous()`
    TEXT = enum.auto()  # the digits of a symbolic number
    OPAQUE_BRANCH = enum.auto()  # the outcome of an `if` on an opaque value
    ORDER = enum.auto()  # the order of the keys in the dicts among the arguments
    IDENTITY = enum.auto()  # the answer of `a is b`, for a tensor that the example passes twice


@dataclass(frozen=True)
class ModelCall:
    """A model and the structure of its arguments."""

    module: torch.nn.Module
    spec: pytree.TreeSpec  # of a dict of the arguments
    positional: tuple[str, ...]
    by_name: bool  # whether the model gets the positional ones as keywords too
    leaves: list[Leaf]
    dtypes: autocast.Dtypes


class CallTracer:
    """Makes one trace. After `export`, its attributes say what the model did."""

    result: Tree
    assignments: tuple[Assignment, ...]
    after: Stage

    def __init__(
        self,
        call: ModelCall,
        state: State,
        stage: Stage,
        point: Point,
        bounds: Mapping[sympy.Symbol, Variable],
        perturbation: Perturbation | None = None,
        true_at: frozenset[Hashable] = frozenset(),
    ) -> None:
        self.call, self.state, self._bounds = call, state, bounds
        self.stage, self.point = stage, point
        self.leaves = [*call.leaves, *stage.leaves()]
        self.fixed = dynamic_inputs.fixed_at(self.leaves, point)
        self.recorder = size_conditions.ConditionRecorder()
        self.generator = global_state.GeneratorProxy()
        self.methods = TensorMethodMode(perturbation is Perturbation.LAYOUT)
        self.numbers = SymbolicIntShims(perturbation is Perturbation.TEXT)
        self.branches, self._perturbation = opaque_values.OpaqueBranches(true_at), perturbation

    def export(self) -> ExportedProgram:
        call = self.call
        inputs = [leaf.at(self.point) for leaf in self.leaves]
        named = call.spec.unflatten(inputs[: len(call.leaves)])
        named |= {_SLOTS: inputs[len(call.leaves) :]} if self.stage.slots else {}
        is_dynamic = any(leaf.sizes for leaf in self.leaves)
        shapes = dynamic_inputs.for_export(named, self.leaves, self.fixed) if is_dynamic else None
        self._root = root = self._root_module(list(named))
        self._weights = _weights(root)
        args = tuple(named.pop(name) for name in call.positional)
        try:
            with (
                locations.record_user_lines(),
                global_state.restore_settings(),
                internals.protect_real_tensors(),
                size_conditions.watch_sizes(),
                shape_rules.symbolic_kernels(),
                dtensors.register_layout_class(call.module),
                internals.relax_export(),
                internals.silence_fake_errors(),
                shape_rules.allow_symbolic_flags(),
                packed_sequences.traceable(),
                warnings.catch_warnings(),
                self.generator.installed(),
            ):
                made = torch.export.export(root, args, named, dynamic_shapes=shapes, strict=False)
        finally:
            self.state.origin.restore()
        locations.name_root(made.graph, type(call.module))
        return made

    def perturbed(
        self, perturbation: Perturbation, true_at: frozenset[Hashable] = frozenset()
    ) -> CallTracer:
        return CallTracer(
            self.call, self.state, self.stage, self.point, self._bounds, perturbation, true_at
        )

    def _root_module(self, names: list[str]) -> torch.nn.Module:
        """Makes the module to export, which has the model's members but runs `_forward`."""
        root, own = torch.nn.Module(), vars(self.call.module)
        vars(root).update({name: x for name, x in own.items() if isinstance(x, torch.Tensor)})
        root.training = own["training"]
        internals.share_members(self.call.module, root)

        def forward(*args: object, **named: object) -> object:
            return self._forward(dict(zip(self.call.positional, args, strict=True)) | named)

        kinds = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        formals = [inspect.Parameter(x, kinds[x in self.call.positional]) for x in names]
        forward.__signature__ = inspect.Signature(formals)  # type: ignore[attr-defined]
        root.forward = forward
        return root

    def _forward(self, named: dict[str, Any]) -> tuple[object, ...]:
        """Puts the fake weights and slots into the model's objects, and calls the model."""
        self._assert_sizes(pytree.tree_leaves(named))
        given = zip(self.stage.slots, named.pop(_SLOTS, ()), strict=True)
        slots = {slot: _slot_value(slot, x, self.stage.slots[slot]) for slot, x in given}
        fakes = _weights(self._root)
        for fake, leaf in zip(pytree.tree_leaves(named), self.call.leaves, strict=True):
            _with_attributes(fake, leaf.example)
        fake_of = {id(self._weights[name]): fake for name, fake in fakes.items()}
        real_of = {id(fake): self._weights[name] for name, fake in fakes.items()}
        tensors = {id(self.stage.slots[x]): slots[x] for x in slots if x.kind is torch.Tensor}
        numbers = {x.path: slots[x] for x in slots if x.kind is not torch.Tensor}

        def to_fake(path: Path, value: object) -> object:
            return numbers.get(path, tensors.get(id(value), fake_of.get(id(value), value)))

        def to_recorded(path: Path, value: object) -> object:
            value = self.methods.current(self.state.hide(path, value))
            return bool(value) if type(value) is torch.SymBool else real_of.get(id(value), value)

        # A slot that cannot be replaced, such as a default argument, is redirected at each use.
        for path, tensor in self.state.origin.fixed.items():
            slot = self.stage.key.get(path)
            if isinstance(slot, Slot) and isinstance(tensor, torch.Tensor):
                self.methods.rebind(tensor, slots[slot])
        if self._perturbation is Perturbation.IDENTITY:
            named = self._with_shared_inputs(named)
        if self._perturbation is Perturbation.ORDER:
            named = {name: _reverse_dicts(value) for name, value in named.items()}
        arguments = ArgumentSnapshot(named)
        self.stage.objects.restore(to_fake)
        try:
            with size_conditions.watch_sizes(self.recorder):
                result = self._run(named)
                is_same = not slots and not self.methods.has_rebound
                is_same = is_same and self.stage.objects.is_current(to_fake)
                self.after = self.stage if is_same else self.state.stage(to_recorded)
        finally:
            self.state.origin.restore()
        return self._outputs(result, arguments)

    def _with_shared_inputs(self, named: dict[str, object]) -> dict[str, object]:
        """Uses one fake tensor for the inputs that were one tensor in the example."""
        firsts: dict[int, object] = {}
        pairs = zip(self.call.leaves, pytree.tree_leaves(named), strict=True)
        return self.call.spec.unflatten(
            [firsts.setdefault(id(x.example), y) if torch.is_tensor(y) else y for x, y in pairs]
        )

    def _assert_sizes(self, inputs: list[Any]) -> None:
        """Maps PyTorch's symbols to variables, and asserts the user's relations and bounds."""
        symbols: dict[sympy.Symbol, sympy.Expr] = {}
        firsts: dict[sympy.Expr, torch.SymInt] = {}
        for leaf, x in zip(self.leaves, inputs, strict=True):
            for axis, formula in leaf.sizes.items():
                if isinstance(size := x if axis is None else x.shape[axis], torch.SymInt):
                    symbols[sympy_expr(size)] = formula
                    if axis is not None:
                        internals.allow_size_one(size)
                    _assert_formula(size, formula, firsts, self._bounds)
        self.recorder.symbols = symbols

    def _run(self, named: dict[str, object]) -> object:
        call, inputs = self.call, pytree.tree_leaves(named)
        args = [] if call.by_name else [named[name] for name in call.positional]
        keywords = dict(list(named.items())[len(args) :])
        with (
            dtensors.replace_embeddings(call.module),
            self.branches.installed(),
            self.numbers.installed(self.stage.objects.namespaces, self.state.keeps_len),
            autocast.mode_for(call.dtypes),
            self.methods,
        ):
            result = _call_model(call.module, args, keywords)
        if any(self.methods.current(x) is not x for x in inputs):
            raise ExportError(
                "the model replaces an input's memory, through `.data =`",
                hints=["write to it with copy_, or assign the new tensor to a variable"],
            )
        return result

    def _outputs(self, result: object, arguments: ArgumentSnapshot) -> tuple[object, ...]:
        """Flattens the result, the arguments' new contents and the slots into the outputs."""
        result = pytrees.exportable(result)
        pytrees.register_classes(result)
        flat, spec = pytree.tree_flatten(result)
        for opaque in filter(opaque_values.is_opaque, flat):
            raise opaque_values.OpaqueValueRead(opaque)
        self.result = pytrees.numbered(spec, "a result")
        positions = {id(x): n for n, x in enumerate(flat) if isinstance(x, torch.Tensor)}

        def output(value: object) -> int:
            flat.extend([] if id(value) in positions else [value])
            return positions.get(id(value), len(flat) - 1)

        self.assignments = tuple(arguments.assignments(output))
        slots = (float(x) if isinstance(x, float) else x for x in self.after.slots.values())
        return tuple(map(self.methods.current, (*flat, *slots)))


def _assert_formula(
    size: torch.SymInt,
    formula: sympy.Expr,
    firsts: dict[sympy.Expr, torch.SymInt],
    bounds: Mapping[sympy.Symbol, Variable],
) -> None:
    """Asserts that a size follows its formula. `firsts` holds the first size seen for each term."""
    offset, term = formula.as_coeff_Add()
    (variable,) = term.free_symbols
    scale, scaled = int(term.as_coeff_Mul()[0]), size - int(offset)
    if term in firsts or variable in firsts:
        assume_true(scaled == (firsts[term] if term in firsts else scale * firsts[variable]))
        return
    firsts[term], allowed = scaled, bounds[variable]
    if scale > 1:
        assume_true(scaled % scale == 0)
    if allowed.low is not None:
        assume_true(scaled >= scale * allowed.low)
    if allowed.high is not None:
        assume_true(scaled <= scale * allowed.high)


def _reverse_dicts(value: object) -> object:
    def reverse(x: object) -> object:
        return {key: _reverse_dicts(x[key]) for key in reversed(x)} if type(x) is dict else x

    return pytree.tree_map(reverse, value, is_leaf=lambda x: type(x) is dict)


def _with_attributes(fake: T, real: object) -> T:
    """Gives a fake tensor the attributes that the user set on the real one."""
    if isinstance(real, torch.Tensor) and not is_fake(real):
        added = {k: x for k, x in vars(real).items() if k[0] != "_" and not hasattr(fake, k)}
        vars(fake).update(added)
    return fake


def _slot_value(slot: Slot, given: torch.Tensor, before: object) -> Any:
    """Returns what the model sees for a slot. A tensor is a copy, which takes any writes."""
    if slot.kind is not torch.Tensor:
        return given.item() if slot.kind is float else given
    own = given.clone()
    internals.set_is_parameter(own, isinstance(before, torch.nn.Parameter))
    return _with_attributes(own, before)


def _weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict((*parameters, *module.named_buffers(remove_duplicate=False)))


def _call_model(module: torch.nn.Module, args: list[object], keywords: dict[str, object]) -> object:
    if isinstance(module, GraphModule) and not keywords and not internals.has_user_hooks(module):
        with preserve_node_meta():  # so that its nodes keep the lines that they came from
            return Interpreter(module).run(*args)
    # The tracer's own `__call__` would first fail to find the module among the root's parts.
    is_usual = type(module).__call__ is torch.nn.Module.__call__
    return (internals.unpatched_call(module) if is_usual else module)(*args, **keywords)
