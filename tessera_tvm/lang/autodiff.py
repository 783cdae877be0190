"""Gradients, Jacobian-vector products, Hessian-vector products and checkpoints."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.lang import dtypes, evaluation, primitives, truncation
from tessera_tvm.lang.calls import CURRENT_CALL
from tessera_tvm.lang.dependencies import is_differentiable
from tessera_tvm.lang.errors import dtype_error, graph_error, option_error, shape_error
from tessera_tvm.lang.nodes import SERIALS, Node, history, steps_behind
from tessera_tvm.lang.operands import as_tensor, dtype_of
from tessera_tvm.lang.operators import Op, Tape, specialize
from tessera_tvm.lang.scope import deferred
from tessera_tvm.lang.tape import as_op, record
from tessera_tvm.lang.tensors import Tensor, apply, apply_op, cast
from tessera_tvm.lang.vjp import vjp_of_tape

Stops = Callable[[Node], bool]  # tells which nodes a derivative treats as constants


def filled_gradient(of: Node, number: int) -> Tensor:
    """Returns a tensor that has the type of a node's gradient, and `number` everywhere."""
    dtype, shape = of.spec.gradient
    return apply(primitives.full, shape=shape, value=number, dtype=dtype)


def _nodes(tensors: Sequence[Tensor]) -> list[Node]:
    return [x._node for x in tensors]


def _steps_between(outputs: Sequence[Node], wrt: set[Node], stops: Stops) -> list[Node]:
    """Returns the steps that lie on a path from `wrt` to the outputs."""
    oldest, varied, steps = min(x.serial for x in wrt), set(wrt), []
    for node in history(outputs, lambda x: x.serial <= oldest or x.is_update or stops(x)):
        if not (varied.isdisjoint(node.inputs) or node.is_update or stops(node)):
            varied.add(node)
            steps.append(node)
    return steps


def _sharded_like(gradient: Tensor, of: Node) -> Tensor:
    reason = "a gradient is summed, and has the sharding of its tensor"
    op = specialize(primitives.reshard_like, (gradient._node.spec, of.spec), reason=reason)
    return apply_op(op, (gradient._node, of))[0]


def vjp(
    outputs: Sequence[Tensor],
    wrt: Sequence[Node],
    seeds: Sequence[Tensor],
    stops: Stops = lambda _: False,
) -> list[Tensor] | None:
    """Returns a vector-Jacobian product, or None if no output depends on any of `wrt`."""
    copies = _nodes([apply(primitives.identity, x) for x in outputs])  # an output may be in `wrt`
    truncation.require_history(copies, set(wrt), stops)
    steps = _steps_between(copies, set(wrt), stops)
    if not steps:
        return None
    ends = [copy if copy in steps else x._node for copy, x in zip(copies, outputs, strict=True)]
    tape, inputs = record(steps, [*ends, *wrt])
    found = apply_op(vjp_of_tape(tape, len(ends)), (*inputs, *_nodes(seeds)))
    return list(map(_sharded_like, found, wrt)) if found[0].mesh else found


def jvp(
    outputs: Sequence[Tensor],
    wrt: Sequence[Node],
    tangents: Sequence[Tensor],
    stops: Stops = lambda _: False,
) -> list[Tensor]:
    """Returns a Jacobian-vector product: a VJP is linear in its seed, so its own VJP is the JVP."""
    seeds = [filled_gradient(x._node, 0) for x in outputs]
    found = vjp(outputs, wrt, seeds, stops)
    return (found and vjp(found, _nodes(seeds), tangents)) or seeds


def flatten_wrt(wrt: object) -> tuple[list[Tensor], pytree.TreeSpec]:
    """Checks nested tensors that are to be differentiated, and returns them with their nesting."""
    tensors, nesting = pytree.tree_flatten(list(wrt) if isinstance(wrt, Iterator) else wrt)
    if not tensors:
        hint = "a module's parameters are those of its layers, and what tensor.parameter made"
        raise option_error("there is nothing to differentiate with respect to", hint)
    for x in tensors:
        if not isinstance(x, Tensor):
            message = f"a gradient is with respect to tensors, not a {type(x).__name__}"
            raise option_error(message, "make it with tensor.from_numpy, and compute from that")
        if not dtypes.is_inexact(dtype_of(x)):
            raise dtype_error(f"{x._node.spec} has no gradient", "convert it to a float first")
    return tensors, nesting


def _check_loss(loss: object) -> None:
    if not isinstance(loss, Tensor):
        raise option_error(f"a loss is a tensor, not a {type(loss).__name__}", "keep it as one")
    if loss.size != 1:
        raise shape_error(f"a loss is one number, not {loss._node.spec}", "use op.reduce_sum")
    if dtypes.KINDS[dtype_of(loss)] != dtypes.FLOAT:
        raise dtype_error(f"a loss is a float, not {loss.dtype}", "use op.abs or .astype")


def _check_not_overwritten(loss: Tensor, wrt: Sequence[Tensor]) -> None:
    """Refuses a loss that used an older value of a tensor: gradients are for its present value."""
    if not (overwritten := {x for x in wrt if x._overwritten_at >= 0}):
        return
    for x in (x for x in overwritten if x._overwritten_at > loss._node.serial):
        message = f"a {x._node.spec} of wrt was overwritten after the loss was computed"
        raise graph_error(message, "take every gradient before the first update")
    oldest, present = min(x._first_serial for x in overwritten), set(_nodes(wrt))

    def stops(node: Node) -> bool:
        is_carried = node.is_assigned or node.is_gradient or node in present
        return is_carried or node.serial <= oldest or not is_differentiable(node)

    for node in history([loss._node], stops):
        if node.holder() in overwritten and node not in present:
            raise graph_error(
                f"a {node.spec} of wrt was overwritten after a part of the loss was computed",
                "take the gradient before the update, or use op.stop_gradient on the older part",
            )


def _mark_gradient(node: Node, of: Tensor) -> None:
    """Marks a gradient as one that may update `of`, unless that is a function of coordinates."""
    if not of._node.from_coordinate:
        of._is_trained = node.from_gradient = node.is_gradient = True
        node.from_coordinate = False


def gradients(
    loss: Tensor, wrt: list[Tensor], scale: float | None = None, keep_history: bool = False
) -> list[Tensor]:
    """Returns the gradient of `scale` times the loss for each tensor of `wrt`."""
    _check_loss(loss)
    _check_not_overwritten(loss, wrt)
    if not keep_history:
        evaluation.evaluate_updated([x._node for x in wrt if not x.is_symbolic])
    seed = filled_gradient(loss._node, 1)
    seed = seed if scale is None else seed * scale
    found = vjp([loss], _nodes(wrt), [seed])
    if found is None:
        hint = "compute it from those tensors, after their last update"
        raise graph_error("the loss does not depend on any tensor of wrt", hint)
    for tensor, gradient in zip(wrt, found, strict=True):
        _mark_gradient(gradient._node, tensor)
        gradient._node.keeps_history = keep_history
    # The loss is computed too. Otherwise a running total of losses would compute each one again.
    evaluation.flush(_nodes([loss, *found]), force=True)
    return found


def backward(loss: Tensor, wrt: object, *, keep_history: bool = False) -> Any:
    """Returns the gradient of a loss with respect to each tensor of `wrt`, nested as `wrt` is.

    A tensor of `wrt` that came from an earlier gradient keeps its history through a few small inner
    steps. `keep_history` keeps it through any number of steps, of any size.
    """
    tensors, nesting = flatten_wrt(wrt)
    return nesting.unflatten(gradients(loss, tensors, keep_history=keep_history))


def _directions(given: object, tensors: Sequence[Tensor]) -> list[Tensor]:
    directions = [as_tensor(x) for x in pytree.tree_leaves(given)]
    if [x.shape for x in directions] != [x.shape for x in tensors]:
        found, due = (", ".join(str(x._node.spec) for x in side) for side in (directions, tensors))
        message = f"the directions are {found}, for {due}"
        raise shape_error(message, "give a direction of the same shape for each tensor")
    return [cast(v, x._node.spec.gradient.dtype) for v, x in zip(directions, tensors, strict=True)]


def forward(function: Callable[..., object], primals: object, tangents: object) -> tuple[Any, Any]:
    """Returns `function(*primals)`, and its derivative in the direction of `tangents`."""
    arguments = tuple(primals) if isinstance(primals, tuple | list) else (primals,)
    tensors, nesting = flatten_wrt(pytree.tree_map(as_tensor, arguments))
    directions = _directions(tangents, tensors)
    # Only these copies vary, even if the function has also captured the primals.
    copies = [apply(primitives.identity, x) for x in tensors]
    for x in copies:
        x._node.from_gradient = False  # or a gradient inside the function would end its history
    with deferred():
        result = function(*nesting.unflatten([apply(primitives.identity, x) for x in copies]))
    outputs, output_nesting = flatten_wrt(result)
    derivatives = jvp(outputs, _nodes(copies), directions)
    evaluation.flush(_nodes(outputs + derivatives))
    return result, output_nesting.unflatten(derivatives)


def _call_loss(function: Callable[..., Tensor], wrt: object) -> Tensor:
    """Calls the loss function with nothing, `wrt` or `*wrt`, as its signature asks."""
    formals = inspect.signature(function).parameters.values()
    needed = [x for x in formals if x.default is x.empty and x.kind <= x.VAR_POSITIONAL]
    if not needed:
        return function()
    takes_one = len(needed) == 1 and needed[0].kind != needed[0].VAR_POSITIONAL
    if isinstance(wrt, list | tuple) and not (takes_one and len(wrt) > 1):
        return function(*wrt)
    return function(wrt)


def hvp(loss_fn: Callable[..., Tensor] | Tensor, wrt: object, dir: object) -> Any:
    """Returns the Hessian of a loss times the direction `dir`, nested as `wrt` is."""
    tensors, nesting = flatten_wrt(wrt)
    directions = _directions(dir, tensors)
    with deferred():
        loss = _call_loss(loss_fn, nesting.unflatten(tensors)) if callable(loss_fn) else loss_fn
    products = vjp(gradients(loss, tensors), _nodes(tensors), directions)
    products = products or [filled_gradient(x._node, 0) for x in tensors]
    for tensor, product in zip(tensors, products, strict=True):
        _mark_gradient(product._node, tensor)
    evaluation.flush(_nodes(products))
    return nesting.unflatten(products)


@functools.lru_cache(maxsize=256)
def _checkpoint_op(tape: Tape, recomputed: int) -> Op:
    return as_op(tape, "checkpoint", recomputed)


def checkpoint(function: Callable[..., object]) -> Callable[..., Any]:
    """Wraps a function so that a gradient recomputes its intermediate values, and keeps none."""

    @functools.wraps(function, updated=())
    def checkpointed(*args: object, **named: object) -> object:
        leaves, arguments = pytree.tree_flatten((args, named))
        leaves = [as_tensor(x) if hasattr(x, "shape") else x for x in leaves]
        args, named = arguments.unflatten(leaves)
        given = dict.fromkeys(x._node for x in leaves if isinstance(x, Tensor))
        start = next(SERIALS)
        with deferred():
            results, nesting = pytree.tree_flatten(function(*args, **named))
        made = [x for x in results if isinstance(x, Tensor) and x._node.serial > start]
        steps = steps_behind(ends := _nodes(made), lambda x: x.serial < start)
        if not made or any(x.coordinate or x.is_update for x in steps):  # these must stay visible
            return nesting.unflatten(results)
        tape, inputs = record(steps, ends, given)
        if call := CURRENT_CALL.get():  # the checkpoint replaces the collectives inside it
            for step in steps:
                call.collectives.pop(step, None)
        outputs = apply_op(_checkpoint_op(tape, len(given)), tuple(inputs))
        truncation.note_checkpoint(_nodes(outputs), ends, steps)
        evaluation.flush(_nodes(outputs))
        replaced = dict(zip(map(id, made), outputs, strict=True))
        return nesting.unflatten([replaced.get(id(x), x) for x in results])

    return checkpointed
