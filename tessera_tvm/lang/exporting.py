"""A module as a program for `tessera.compile`: what it captures becomes weights, or state."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from tessera_tvm.base.errors import ExportError
from tessera_tvm.base.tensors import to_numpy
from tessera_tvm.distributed import constraints, partitioner
from tessera_tvm.distributed.creation import kept_part
from tessera_tvm.distributed.planner import Plan
from tessera_tvm.distributed.sharding import whole
from tessera_tvm.distributed.values import Sharded, digest_of
from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.export import positional_names
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.ir.imported import ImportedModel
from tessera_tvm.lang import evaluation
from tessera_tvm.lang.lowering import Interface, import_tape, leaf
from tessera_tvm.lang.nodes import Node, history
from tessera_tvm.lang.operators import typed
from tessera_tvm.lang.tape import Tape, as_op, flattened, is_step, record
from tessera_tvm.lang.tensors import Tensor
from tessera_tvm.lang.tracing import trace
from tessera_tvm.runtime.comm.desync import combined
from tessera_tvm.runtime.comm.launch import launch
from tessera_tvm.runtime.signature import Parameter, Share, Tree


def _tree(nested: Any, nodes: list[Node], role: str) -> Tree:
    """Adds the tensors' nodes to `nodes`."""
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


def _bound(signature: inspect.Signature, args: Any, named: Any) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **named)
    except TypeError as error:
        hint = "give example inputs for its arguments, or call it once first"
        raise ExportError(f"the module cannot be traced: {error}", hints=hint) from None


def export(
    module: Any, call: Any, signature: inspect.Signature, args: Any, named: Any
) -> Callable[[], ImportedModel]:
    """Trace now, and return what imports the trace."""
    bound, inputs, outputs = _bound(signature, args, named), list[Node](), list[Node]()
    parameters, names = [], list[str]()
    given = [*zip(positional_names(bound), bound.args, strict=True), *bound.kwargs.items()]
    for position, (name, argument) in enumerate(given):
        tree = _tree(argument, inputs, "an argument")
        parameters.append(Parameter(name, tree, position < len(bound.args)))
        count = len(inputs) - len(names)
        names += [name] if count == 1 else (f"{name}_{n}" for n in range(count))
    returned, changed, _ = trace(call, args, named)
    result = _tree(returned, outputs, "a result")

    state = [old for old in changed if old not in set(inputs)]
    inputs += state
    names += (f"state_{n}" for n in range(len(state)))
    updates = tuple(zip(itertools.count(len(outputs)), map(inputs.index, changed)))
    outputs += [*changed.values(), *(x._node for x in (*call.checks, *call.effects))]

    def is_given(node: Node) -> bool:
        return node.serial < call.start and (node in changed or node.value() is not None)

    behind = history(outputs, is_given)
    steps = [x for x in behind if is_step(x) and not is_given(x)]
    if partitioner.is_planning():  # shards that only other ranks have, or that none has made yet
        inputs += (x for x in behind if x.mesh and is_given(x) and x not in changed)
        names += (f"shard_{n}" for n in range(len(inputs) - len(names)))
    tape, every = record(steps, outputs, inputs)
    # A plan is only looked at, so it needs no state, which may be too large to exist.
    stored, weights = [] if partitioner.is_planning() else state, every[len(inputs) :]
    evaluation.evaluate([*stored, *weights])
    values = {node: node.value() for node in (*state, *weights)}
    for value in () if partitioner.is_planning() else values.values():
        if isinstance(value, Sharded):
            value.compare_copies()
    tape, plan = _localized(tape, every, values, {inputs[n]: output for output, n in updates})
    first = {inputs.index(x): to_numpy(partitioner.plain(values[x])) for x in stored}
    captured = [to_numpy(partitioner.plain(values[x])) for x in weights]
    share = None if partitioner.is_planning() else _share(plan, every, len(inputs), values)
    parts = names, tuple(parameters), result, captured, first, updates, share
    return partial(import_tape, tape, Interface(module.name, *parts))


def _share(
    plan: Plan | None, nodes: list[Node], inputs: int, values: dict[Node, Any]
) -> Share | None:
    """The first `inputs` of the nodes are given at each call."""
    if plan is None or (me := launch()).size == 1:
        return None
    known = (x for n, x in enumerate(nodes) if x in values and (x.mesh or n in plan.common))
    digest = combined(digest_of(values[x]) for x in known)
    copies = (n for n, x in enumerate(nodes) if x.sharding and not x.sharding.used)
    return Share(me.rank, me.size, digest, tuple(n for n in (*plan.common, *copies) if n < inputs))


def _localized(
    tape: Tape, inputs: list[Node], values: dict[Node, Any], updates: dict[Node, int]
) -> tuple[Tape, Plan | None]:
    """Plain state that is given a sharded value, as an optimizer's is, starts out sharded so."""
    given = {x: partitioner.sharding_of(x) if x.mesh else None for x in inputs}
    if mesh := next((x.mesh for x in given.values() if x), as_op(tape, "").mesh):
        made = partitioner.planned(tape, tuple(given.values()), mesh).outputs
        for node in (x for x in updates if x in values and not x.mesh):
            given[node] = made[updates[node]].sharding
            if not partitioner.is_planning():
                values[node] = kept_part(values[node], node.spec, made[updates[node]].sharding)
        writer, results = flattened(tape)
        for node, output in updates.items():
            where = {"mesh": mesh, "sharding": given[node] or whole(mesh, node.spec)}
            reason = "reason", "a tensor keeps its layout when overwritten"
            op = typed(constraints.exactly, (node.spec,), *where.items(), reason)
            (results[output],) = writer.add(op, [results[output]], node.hint, node.place)
        tape = writer.finish(results)
    return partitioner.localized(tape, list(given.values()))
