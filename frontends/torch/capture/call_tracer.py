"""Exports one call of a model, in one stage and at one point, and puts its objects back."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.capture import dynamic_inputs, global_state, opaque_values, patches
from tessera_tvm.frontends.torch.capture.argument_mutation import Arguments
from tessera_tvm.frontends.torch.capture.dynamic_inputs import Leaf, Point
from tessera_tvm.frontends.torch.capture.snapshots import Path
from tessera_tvm.frontends.torch.capture.state import Stage, State
from tessera_tvm.frontends.torch.capture.symbolic_ints import Numbers
from tessera_tvm.frontends.torch.capture.tensor_methods import Methods
from tessera_tvm.frontends.torch.exported_model import Slot, Variable
from tessera_tvm.frontends.torch.fx import autocast, dtensors
from tessera_tvm.frontends.torch.internals import is_fake, pytree, sympy_expr
from tessera_tvm.frontends.torch.tracing import size_conditions
from tessera_tvm.runtime.signature import Assignment, Tree

_SLOTS = "tessera_state"
_TABLES = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set")


class Probe(enum.Enum):
    """What a trace gets another answer to."""

    LAYOUT = enum.auto()  # `is_contiguous()`
    TEXT = enum.auto()  # a symbolic number as text
    STAND_IN = enum.auto()  # an `if` on a stand-in
    ORDER = enum.auto()  # the order of the keys in the dicts among the arguments
    IDENTITY = enum.auto()  # `a is b`, for a tensor that the example has twice


@dataclass(frozen=True)
class Call:
    """A model and the structure of its arguments."""

    module: torch.nn.Module
    spec: pytree.TreeSpec  # of a dict of the arguments
    positional: tuple[str, ...]
    by_name: bool  # whether the model gets the positional ones as keywords too
    leaves: list[Leaf]
    dtypes: autocast.Dtypes


class Shell:
    """One trace. After `export`, its attributes say what the model did."""

    result: Tree
    assignments: tuple[Assignment, ...]
    after: Stage

    def __init__(
        self,
        call: Call,
        state: State,
        stage: Stage,
        point: Point,
        bounds: Mapping[sympy.Symbol, Variable],
        probe: Probe | None = None,
        true_at: frozenset[Hashable] = frozenset(),
    ) -> None:
        self.call, self.state, self._bounds = call, state, bounds
        self.stage, self.point = stage, point
        self.leaves = [*call.leaves, *stage.leaves()]
        self.fixed = dynamic_inputs.fixed_at(self.leaves, point)
        self.decisions, self.seeding = size_conditions.Decisions(), global_state.Seeding()
        self.methods, self.numbers = Methods(probe is Probe.LAYOUT), Numbers(probe is Probe.TEXT)
        self.questions, self._probe = opaque_values.Questions(true_at), probe

    def export(self) -> ExportedProgram:
        call = self.call
        inputs = [leaf.at(self.point) for leaf in self.leaves]
        named = call.spec.unflatten(inputs[: len(call.leaves)])
        named |= {_SLOTS: inputs[len(call.leaves) :]} if self.stage.slots else {}
        is_dynamic = any(leaf.sizes for leaf in self.leaves)
        shapes = dynamic_inputs.for_export(named, self.leaves, self.fixed) if is_dynamic else None
        self._root = self._stand_in(list(named))
        self._weights = _weights(self._root)
        args = tuple(named.pop(name) for name in call.positional)
        try:
            with patches.exporting(call.module), self.seeding.installed():
                return torch.export.export(
                    self._root, args, named, dynamic_shapes=shapes, strict=False
                )
        finally:
            self.state.origin.restore()

    def probing(self, probe: Probe, true_at: frozenset[Hashable] = frozenset()) -> Shell:
        return Shell(self.call, self.state, self.stage, self.point, self._bounds, probe, true_at)

    def _stand_in(self, names: list[str]) -> torch.nn.Module:
        """A module with the model's parts under the same names, whose `forward` is ours."""
        root, own = torch.nn.Module(), vars(self.call.module)
        vars(root).update({name: x for name, x in own.items() if isinstance(x, torch.Tensor)})
        vars(root).update({name: own[name].copy() for name in _TABLES}, training=own["training"])

        def forward(*args: Any, **named: Any) -> Any:
            return self._forward(dict(zip(self.call.positional, args, strict=True)) | named)

        kinds = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        formals = [inspect.Parameter(x, kinds[x in self.call.positional]) for x in names]
        forward.__signature__ = inspect.Signature(formals)  # type: ignore[attr-defined]
        root.forward = forward
        return root

    def _forward(self, named: dict[str, Any]) -> Any:
        self._state_sizes(pytree.tree_leaves(named))
        given = zip(self.stage.slots, named.pop(_SLOTS, ()), strict=True)
        slots = {slot: _opened(slot, x, self.stage.slots[slot]) for slot, x in given}
        fakes = _weights(self._root)
        for fake, leaf in zip(pytree.tree_leaves(named), self.call.leaves, strict=True):
            _with_attributes(fake, leaf.example)
        fake_of = {id(self._weights[name]): fake for name, fake in fakes.items()}
        real_of = {id(fake): self._weights[name] for name, fake in fakes.items()}
        tensors = {id(self.stage.slots[x]): slots[x] for x in slots if x.kind is torch.Tensor}
        numbers = {x.path: slots[x] for x in slots if x.kind is not torch.Tensor}

        def installed(path: Path, value: object) -> object:
            return numbers.get(path, tensors.get(id(value), fake_of.get(id(value), value)))

        def kept(path: Path, value: object) -> object:
            value = self.methods.current(self.state.hide(path, value))
            return bool(value) if type(value) is torch.SymBool else real_of.get(id(value), value)

        for path, tensor in self.state.origin.fixed.items():
            slot = self.stage.key.get(path)
            if isinstance(slot, Slot) and isinstance(tensor, torch.Tensor):
                self.methods.move(tensor, slots[slot])
        named = self._joined(named) if self._probe is Probe.IDENTITY else named
        if self._probe is Probe.ORDER:
            named = {name: _reversed(value) for name, value in named.items()}
        arguments = Arguments(named)
        self.stage.objects.restore(installed)
        try:
            with size_conditions.watching(self.decisions):
                result = self._run(named)
                is_same = not slots and not self.methods.has_moved
                is_same = is_same and self.stage.objects.is_current(installed)
                self.after = self.stage if is_same else self.state.stage(self.state.snapshot(kept))
        finally:
            self.state.origin.restore()
        return self._outputs(result, arguments)

    def _joined(self, named: dict[str, Any]) -> dict[str, Any]:
        firsts: dict[int, Any] = {}
        pairs = zip(self.call.leaves, pytree.tree_leaves(named), strict=True)
        return self.call.spec.unflatten(
            [firsts.setdefault(id(x.example), y) if torch.is_tensor(y) else y for x, y in pairs]
        )

    def _state_sizes(self, inputs: list[Any]) -> None:
        """Name the symbols, and tell PyTorch the relations and bounds that the user stated."""
        symbols: dict[sympy.Symbol, sympy.Expr] = {}
        firsts: dict[sympy.Expr, torch.SymInt] = {}
        for leaf, x in zip(self.leaves, inputs, strict=True):
            for axis, formula in leaf.sizes.items():
                if isinstance(size := x if axis is None else x.shape[axis], torch.SymInt):
                    symbols[sympy_expr(size)] = formula
                    if axis is not None:  # or PyTorch would simplify as if it were at least 2
                        size.node.shape_env.var_to_range[sympy_expr(size)] = ValueRanges(1, int_oo)
                    _relate(size, formula, firsts, self._bounds)
        self.decisions.symbols = symbols

    def _run(self, named: dict[str, Any]) -> Any:
        call, inputs = self.call, pytree.tree_leaves(named)
        args = [] if call.by_name else [named[name] for name in call.positional]
        keywords = dict(list(named.items())[len(args) :])
        with (
            dtensors.replacing_lookups(call.module),
            self.questions.installed(),
            self.numbers.installed(self.stage.objects.namespaces, self.state.keeps_len),
            autocast.under(call.dtypes),
            self.methods,
        ):
            result = _called(call.module, args, keywords)
        if any(self.methods.current(x) is not x for x in inputs):
            raise ExportError(
                "the model gives an input other memory, through `.data =`",
                hints=["write to it with copy_, or assign the new tensor to a variable"],
            )
        return result

    def _outputs(self, result: Any, arguments: Arguments) -> Any:
        result = pytrees.exportable(result)
        pytrees.register_classes(result)
        flat, spec = pytree.tree_flatten(result)
        for stand_in in filter(opaque_values.is_stand_in, flat):
            raise opaque_values.WasRead(stand_in)
        self.result = pytrees.numbered(spec, "a result")
        positions = {id(x): n for n, x in enumerate(flat) if isinstance(x, torch.Tensor)}

        def output(value: Any) -> int:
            flat.extend([] if id(value) in positions else [value])
            return positions.get(id(value), len(flat) - 1)

        self.assignments = tuple(arguments.assignments(output))
        slots = (float(x) if isinstance(x, float) else x for x in self.after.slots.values())
        return tuple(map(self.methods.current, (*flat, *slots)))


def _relate(
    size: torch.SymInt,
    formula: sympy.Expr,
    firsts: dict[sympy.Expr, torch.SymInt],
    bounds: Mapping[sympy.Symbol, Variable],
) -> None:
    offset, term = formula.as_coeff_Add()
    (variable,) = term.free_symbols
    scale, scaled = int(term.as_coeff_Mul()[0]), size - int(offset)
    if term in firsts or variable in firsts:
        torch._check(scaled == (firsts[term] if term in firsts else scale * firsts[variable]))
        return
    firsts[term], allowed = scaled, bounds[variable]
    if scale > 1:
        torch._check(scaled % scale == 0)
    if allowed.low is not None:
        torch._check(scaled >= scale * allowed.low)
    if allowed.high is not None:
        torch._check(scaled <= scale * allowed.high)


def _reversed(value: Any) -> Any:
    def turned(x: Any) -> Any:
        return {key: _reversed(x[key]) for key in reversed(x)} if type(x) is dict else x

    return pytree.tree_map(turned, value, is_leaf=lambda x: type(x) is dict)


def _with_attributes(fake: Any, real: Any) -> Any:
    """Give a fake tensor the attributes that the user set on the real one."""
    if isinstance(real, torch.Tensor) and not is_fake(real):
        vars(fake).update(
            {k: x for k, x in vars(real).items() if k[0] != "_" and not hasattr(fake, k)}
        )
    return fake


def _opened(slot: Slot, given: Any, before: Any) -> Any:
    """What the model's objects hold for a slot. A write to a tensor goes to a copy of the input."""
    if slot.kind is not torch.Tensor:
        return given.item() if slot.kind is float else given
    own = given.clone()
    own._is_param = isinstance(before, torch.nn.Parameter)
    return _with_attributes(own, before)


def _weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = module.named_parameters(remove_duplicate=False)
    return dict((*parameters, *module.named_buffers(remove_duplicate=False)))


def _called(module: torch.nn.Module, args: list[Any], keywords: dict[str, Any]) -> Any:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    has_hooks = any(getattr(x, "__module__", "") != "torch.export._unlift" for x in hooks)
    if isinstance(module, GraphModule) and not keywords and not has_hooks:
        with preserve_node_meta():  # so that its nodes keep the lines that they came from
            return Interpreter(module).run(*args)
    # The tracer's own `__call__` would first fail to find the module among the root's parts.
    is_usual = type(module).__call__ is torch.nn.Module.__call__
    return (module._wrapped_call_impl if is_usual else module)(*args, **keywords)
