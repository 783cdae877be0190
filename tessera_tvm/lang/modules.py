"""`graph.module` and `graph.training_step`.

A module's Python runs at every call, so nothing that it captures can go stale. Only the
expression that it records is looked up among the compiled programs.
"""

from __future__ import annotations

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tessera_tvm.base.isolation import collector_paused
from tessera_tvm.distributed import partitioner
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.lang import evaluation, truncation
from tessera_tvm.lang.nodes import CPU, SERIALS, Cell, Node
from tessera_tvm.lang.operands import as_tensor
from tessera_tvm.lang.reachability import parameters_in
from tessera_tvm.lang.scope import SCOPE, here, inside, wrong_option
from tessera_tvm.lang.tensors import Tensor, stand_in
from tessera_tvm.runtime.comm.desync import Mishaps
from tessera_tvm.runtime.listing import Listing

Made = TypeVar("Made")


class Call:
    """One call of a module. The lists are shared with the calls within it."""

    def __init__(self, module: Module, outer: Call | None) -> None:
        self.module, self.made = module, Counter[Any]()
        self.start: int = outer.start if outer else next(SERIALS)
        self.assigned: dict[int, tuple[Tensor, Node, Cell]] = outer.assigned if outer else {}
        self.checks: list[Tensor] = outer.checks if outer else []
        self.effects: list[Tensor] = outer.effects if outer else []  # the results of collectives
        self.exchanges: Counter[Any] = outer.exchanges if outer else Counter()  # by their ranks

    def note_assignment(self, tensor: Tensor) -> None:
        is_owned = tensor._is_parameter and not tensor._node.inputs  # so it outlives this call
        if tensor._node.serial < self.start or is_owned:
            self.assigned.setdefault(id(tensor), (tensor, tensor._node, tensor._cell))

    def undo_assignments(self) -> None:
        for tensor, node, cell in self.assigned.values():
            tensor._point_at(node, cell)


def owned(key: Any, make: Callable[[], Made]) -> Made:
    """What a module makes at one place in its code is made once, and is among its parameters."""
    call = SCOPE.get().call
    if call is None:
        return make()
    place = here()[:2], key
    call.made[place] += 1
    kept, slot = call.module._owned, (place, call.made[place])
    if slot not in kept:
        kept[slot] = make()
    return kept[slot]


def _wrapped(given: Any) -> Any:
    return as_tensor(given) if hasattr(given, "shape") and hasattr(given, "dtype") else given


def _type_only(given: Any) -> Any:
    if not isinstance(given, Tensor):
        return given
    node, is_inner = given._node, SCOPE.get().is_nested  # where planning at each call is too slow
    sharding = node.mesh and (
        partitioner.known_sharding(node)
        or (partitioner.replicated if is_inner else partitioner.sharding_of)(node)
    )
    made = stand_in(node.spec, sharding)
    made._node.stand_for(node)
    return made


def _are_keywords(function: Any, inputs: Any) -> bool:
    """A dict may also be the one argument, as a batch often is."""
    formals = inspect.signature(function).parameters
    takes_any = any(x.kind == x.VAR_KEYWORD for x in formals.values())
    return isinstance(inputs, Mapping) and (takes_any or not set(formals).isdisjoint(inputs))


class Module:
    """A function of tensors whose operators compile together. `tessera.compile` takes one."""

    def __init__(self, function: Callable[..., Any], name: str, is_step: bool = False) -> None:
        if not callable(function) or isinstance(function, type):
            raise wrong_option(f"{function!r} is not a function", "give one, or a callable object")
        functools.update_wrapper(self, function, updated=())
        self.name: str = name or getattr(function, "__name__", type(function).__name__)
        self._function, self._is_step = function, is_step
        self._owned: dict[Any, Any] = {}
        self._latest: Any = None  # the types of the last call's arguments
        self._device, self._mishaps = CPU, Mishaps()

    def __get__(self, instance: Any, _: Any = None) -> Module:
        """As a method, it is a module of its own for each object."""
        if instance is None or not inspect.isfunction(self._function):
            return self
        if not hasattr(instance, "__dict__"):
            message = f"a {type(instance).__name__} has only slots, and cannot keep its modules"
            raise wrong_option(message, "drop the slots, or use a function")
        owner, bound = vars(instance).get("_tessera_modules", (None, {}))
        if owner is not instance:  # a shallow copy
            owner, bound = vars(instance)["_tessera_modules"] = instance, {}
        if self._function not in bound:
            bound[self._function] = Module(self._function.__get__(owner), self.name, self._is_step)
        return bound[self._function]

    def record(self, call: Call, args: Any, named: Any) -> Any:
        with inside(self.name, call=call):
            return self._function(*args, **named)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        leaves, nesting = pytree.tree_flatten((args, named))
        leaves = list(map(_wrapped, leaves))
        self._latest = nesting, list(map(_type_only, leaves))
        scope = SCOPE.get()
        call = Call(self, scope.call)
        if scope.is_nested:
            return self.record(call, *nesting.unflatten(leaves))
        # A call makes thousands of nodes and no cycle. Searching them took a fifth of a step.
        with collector_paused(), self._mishaps.watching():
            return self._run(call, *nesting.unflatten(leaves))

    def _run(self, call: Call, args: Any, named: Any) -> Any:
        try:
            result = self.record(call, args, named)
            changed = [tensor for tensor, _, _ in call.assigned.values()]
            made = *pytree.tree_leaves(result), *changed, *call.effects
            nodes = [x._node for x in made if isinstance(x, Tensor)]
            self._device = next((x.device for x in nodes if x.device), CPU)
            evaluation.settle(nodes, at_once=True)
        except BaseException:
            call.undo_assignments()
            raise
        if self._is_step:
            own = (x for x in nodes if x.serial > call.start and x.value() is not None)
            truncation.forget(dict.fromkeys(own), truncation.STEP)
        call.assigned.clear()
        return result

    def parameters(self) -> list[Tensor]:
        """Those of the layers, modules and `tensor.parameter`s that it refers to or has made."""
        return parameters_in([self._function, self._owned])

    def inspect(self, level: str = "graph") -> Listing:
        """The IR at one level, for the arguments of the latest call."""
        from tessera_tvm.compiler.program import import_model

        with partitioner.planning():
            return import_model(self).lower(level, target=self._device.target)

    def _import_into_tessera(self, example_inputs: Any) -> Any:
        from tessera_tvm.lang.exporting import export

        if example_inputs is None and self._latest:
            args, named = self._latest[0].unflatten(self._latest[1])
        elif _are_keywords(self._function, example_inputs):
            args, named = (), dict(example_inputs)
        else:
            is_several = isinstance(example_inputs, tuple | list | None)
            args, named = tuple(example_inputs or ()) if is_several else (example_inputs,), {}
        args, named = pytree.tree_map(lambda x: _type_only(_wrapped(x)), (args, named))
        return export(self, Call(self, None), inspect.signature(self._function), args, named)

    def __repr__(self) -> str:
        return f"<Module {self.name}{inspect.signature(self._function)}>"


def _decorator(given: Any, is_step: bool) -> Any:
    if given is None or isinstance(given, str):
        return lambda function: Module(function, given or "", is_step)
    return Module(given, "", is_step)


def module(name: Any = None) -> Any:
    """Make a function a `Module`: `@graph.module`, or `@graph.module("block")`."""
    return _decorator(name, is_step=False)


def training_step(module: Any = None) -> Any:
    """As `module`, for a step with its gradients and any updates. Its results have no history."""
    return _decorator(module, is_step=True)
