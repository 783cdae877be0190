"""Implements `graph.module` and `graph.training_step`.

A module's Python runs at every call, so nothing that it captures can go stale. Only the
expression that it records is looked up among the compiled programs.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from tessera_tvm.base.garbage import collector_paused
from tessera_tvm.compiler import recent
from tessera_tvm.compiler.program import import_model
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.lang import evaluation, partitioning, truncation
from tessera_tvm.lang.annotations import DeclaredTypes
from tessera_tvm.lang.calls import CURRENT_CALL, ModuleCall
from tessera_tvm.lang.errors import option_error
from tessera_tvm.lang.exporting import export
from tessera_tvm.lang.nodes import CPU
from tessera_tvm.lang.operands import as_tensor
from tessera_tvm.lang.reachability import parameters_in
from tessera_tvm.lang.scope import SCOPE
from tessera_tvm.lang.tensors import Tensor, placeholder
from tessera_tvm.runtime.comm.desync import FailureLog
from tessera_tvm.runtime.listing import Listing

Function = Callable[..., object]


def _array_as_tensor(given: object) -> object:
    return as_tensor(given) if hasattr(given, "shape") and hasattr(given, "dtype") else given


def _as_placeholder(given: object) -> object:
    """Replaces a tensor by a placeholder of its type and sharding. Other values are unchanged."""
    if not isinstance(given, Tensor):
        return given
    node, sharding = given._node, None
    if node.mesh and not (sharding := node.known_sharding()):
        partitioner = partitioning.partitioner_of(node.mesh)
        is_inner = SCOPE.get().is_deferred  # planning at each inner call would be too slow
        sharding = partitioner.replicated_like(node) if is_inner else partitioner.sharding_of(node)
    made = placeholder(node.spec, sharding)
    made._node.inherit_coordinate(node)
    return made


def _are_keywords(function: Function, inputs: Mapping[str, object]) -> bool:
    """Tells keyword arguments from a dict that is the only argument, as a batch often is."""
    formals = inspect.signature(function).parameters
    takes_any = any(x.kind == x.VAR_KEYWORD for x in formals.values())
    return takes_any or not set(formals).isdisjoint(inputs)


class Module:
    """A function of tensors whose operators compile together. `tessera.compile` accepts one."""

    def __init__(self, function: Function, name: str, is_step: bool = False) -> None:
        if not callable(function) or isinstance(function, type):
            raise option_error(f"{function!r} is not a function", "give one, or a callable object")
        functools.update_wrapper(self, function, updated=())
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self._function, self._is_step = function, is_step
        self._declared = DeclaredTypes(function)
        self._owned: dict[Hashable, object] = {}  # the layers and parameters that it has made
        # The latest call's arguments are kept as placeholders, with their nesting.
        self._latest: tuple[pytree.TreeSpec, list[object]] | None = None
        self._device, self._failures = CPU, FailureLog()

    def __get__(self, instance: object, _: type | None = None) -> Module:
        """Binds a method, which becomes a separate module for each object."""
        if instance is None or not inspect.isfunction(self._function):
            return self
        if not hasattr(instance, "__dict__"):
            message = f"a {type(instance).__name__} has only slots, and cannot keep its modules"
            raise option_error(message, "drop the slots, or use a function")
        owner, bound = vars(instance).get("_tessera_modules", (None, {}))
        if owner is not instance:  # the object is new, or a shallow copy of another
            owner, bound = vars(instance)["_tessera_modules"] = instance, {}
        if self._function not in bound:
            bound[self._function] = Module(self._function.__get__(owner), self.name, self._is_step)
        return bound[self._function]

    def __call__(self, /, *args: object, **named: object) -> Any:
        leaves, nesting = pytree.tree_flatten((args, named))
        leaves = list(map(_array_as_tensor, leaves))
        args, named = nesting.unflatten(leaves)
        self._declared.check(args, named)
        self._latest = nesting, list(map(_as_placeholder, leaves))
        call = ModuleCall(self.name, self._function, self._owned, CURRENT_CALL.get())
        if SCOPE.get().is_deferred:
            return call.record(args, named)
        # A call makes thousands of nodes and no cycles, and collection would cost a fifth of it.
        with collector_paused(), self._failures.recording():
            result = self._run(call, args, named)
        recent.remember(self)
        return result

    def _run(self, call: ModuleCall, args: Sequence[object], named: Mapping[str, object]) -> object:
        """Records and computes an outermost call. If that fails, no assignment takes effect."""
        try:
            result = call.record(args, named)
            nodes = [x._node for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
            nodes += [*(tensor._node for tensor, _, _ in call.assigned.values()), *call.collectives]
            self._device = next((x.device for x in nodes if x.device), CPU)
            evaluation.flush(nodes, force=True)
        except BaseException:
            call.undo_assignments()
            raise
        if self._is_step:
            own = (x for x in nodes if x.serial > call.start and x.value() is not None)
            truncation.truncate(dict.fromkeys(own), truncation.STEP)
        call.assigned.clear()
        return result

    def parameters(self) -> list[Tensor]:
        """Returns the parameters that the module can reach or has made, in layers or alone."""
        return parameters_in([self._function, self._owned])

    def inspect(self, level: str = "graph") -> Listing:
        """Returns the IR at one level, for the argument types of the latest call."""
        with partitioning.plan_only():
            return import_model(self).lower(level, target=self._device.target)

    def _import_into_tessera(self, example_inputs: object) -> Callable[[], ImportedModel]:
        """Traces the module. The front ends recognize a model of the language by this method."""
        if example_inputs is None and self._latest:
            args, named = self._latest[0].unflatten(self._latest[1])
        elif example_inputs is None:
            args, named = self._declared.as_arguments()
        elif isinstance(example_inputs, Mapping) and _are_keywords(self._function, example_inputs):
            args, named = (), dict(example_inputs)
        elif isinstance(example_inputs, tuple | list):
            args, named = tuple(example_inputs), {}
        else:
            args, named = (example_inputs,), {}
        args, named = pytree.tree_map(lambda x: _as_placeholder(_array_as_tensor(x)), (args, named))
        self._declared.check(args, named)
        return export(ModuleCall(self.name, self._function, self._owned), args, named)

    def __repr__(self) -> str:
        return f"<Module {self.name}{inspect.signature(self._function)}>"


def _decorate(given: Function | str | None, is_step: bool) -> Module | Callable[[Function], Module]:
    if given is None or isinstance(given, str):
        return lambda function: Module(function, given or "", is_step)
    return Module(given, "", is_step)


def module(name: Function | str | None = None) -> Any:
    """Makes a function a `Module`. Write `@graph.module`, or `@graph.module("block")`."""
    return _decorate(name, is_step=False)


def training_step(module: Function | str | None = None) -> Any:
    """Makes a `Module` of a step with its gradients and updates. Its results have no history."""
    return _decorate(module, is_step=True)
