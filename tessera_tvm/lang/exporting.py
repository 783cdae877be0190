"""Turns a module into a program for `tessera.compile`. Captured tensors become weights or state."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from tessera_tvm.base.errors import ExportError
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.export import positional_names
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.lang import evaluation, partitioning
from tessera_tvm.lang.calls import ModuleCall
from tessera_tvm.lang.lowering import Interface, import_tape, leaf
from tessera_tvm.lang.nodes import Node, history, steps_behind
from tessera_tvm.lang.sharded import local_array
from tessera_tvm.lang.tape import record
from tessera_tvm.lang.tensors import Tensor
from tessera_tvm.lang.tracing import trace
from tessera_tvm.runtime.signature import Parameter, Tree


def _tree(nested: object, nodes: list[Node], role: str) -> Tree:
    """Describes the nesting of an argument or a result, and appends its tensors to `nodes`."""
    leaves, nesting = pytree.tree_flatten(nested)

    def each() -> Iterator[Tree]:
        for x in leaves:
            if isinstance(x, Tensor):
                nodes.append(x._node)
                yield leaf(len(nodes) - 1, x._node.spec)
            elif x is None or isinstance(x, int | float | str):
                yield Tree("constant", x)
            else:
                hint = "use tensors, numbers and strings, in tuples, lists and dicts"
                raise ExportError(f"a {type(x).__name__} cannot be {role}", hints=hint)

    return pytrees.tree(nesting, each(), role)


def _arguments(
    call: ModuleCall, args: Sequence[object], named: Mapping[str, object]
) -> tuple[tuple[Parameter, ...], list[Node], list[str]]:
    """Returns the program's parameters, and the node and the name of each tensor in them."""
    signature = inspect.signature(call.function)
    try:
        bound = signature.bind(*args, **named)
    except TypeError as error:
        hint = "give example inputs for its arguments, or call it once first"
        raise ExportError(f"the module cannot be traced: {error}", hints=hint) from None
    parameters, inputs, names = [], list[Node](), list[str]()
    given = [*zip(positional_names(bound), bound.args, strict=True), *bound.kwargs.items()]
    for position, (name, argument) in enumerate(given):
        tree = _tree(argument, inputs, "an argument")
        parameters.append(Parameter(name, tree, position < len(bound.args)))
        count = len(inputs) - len(names)
        names += [name] if count == 1 else (f"{name}_{n}" for n in range(count))
    return tuple(parameters), inputs, names


def export(
    call: ModuleCall, args: Sequence[object], named: Mapping[str, object]
) -> Callable[[], ImportedModel]:
    """Traces a call at once, and returns a function that imports the trace."""
    parameters, inputs, names = _arguments(call, args, named)
    returned, changed, _ = trace(call, args, named)
    result = _tree(returned, outputs := list[Node](), "a result")

    state = [old for old in changed if old not in set(inputs)]
    inputs += state
    names += (f"state_{n}" for n in range(len(state)))
    updates = tuple(zip(itertools.count(len(outputs)), map(inputs.index, changed)))
    outputs += [*changed.values(), *call.checks, *call.collectives]

    def is_given(node: Node) -> bool:
        return node.serial < call.start and (node in changed or node.value() is not None)

    # A program for inspection takes state and shards as inputs, since they may not fit in memory.
    if is_plan_only := partitioning.is_plan_only():
        behind = history(outputs, is_given)
        inputs += (x for x in behind if x.mesh and is_given(x) and x not in changed)
        names += (f"shard_{n}" for n in range(len(inputs) - len(names)))
    tape, every = record(steps_behind(outputs, is_given), outputs, inputs)
    stored, weights = [] if is_plan_only else state, every[len(inputs) :]
    evaluation.evaluate([*stored, *weights])
    values = {node: node.known_value() for node in (*stored, *weights)}
    if partitioner := partitioning.partitioner_for(tape, (x.mesh for x in every)):
        assigned = {inputs[n]: output for output, n in updates}
        tape, share = partitioner.export(tape, every, len(inputs), state, values, assigned)
    else:
        tape, share = partitioning.without_repeated_collectives(tape), None
    initial = {inputs.index(x): to_numpy(local_array(values[x])) for x in stored}
    captured = [to_numpy(local_array(values[x])) for x in weights]
    interface = Interface(call.name, names, parameters, result, captured, initial, updates, share)
    return partial(import_tape, tape, interface)
