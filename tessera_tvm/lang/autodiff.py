"""Gradients, Jacobian products, Hessian products and checkpoints."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from tessera_tvm.distributed import constraints
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.lang import dtypes, evaluation, primitives, truncation
from tessera_tvm.lang.dependencies import is_differentiable
from tessera_tvm.lang.nodes import SERIALS, Node, history
from tessera_tvm.lang.operands import as_tensor, dtype_of
from tessera_tvm.lang.operators import typed
from tessera_tvm.lang.scope import SCOPE, mistake, scoped, wrong_option
from tessera_tvm.lang.tape import Tape, as_op, is_step, record
from tessera_tvm.lang.tensors import Tensor, apply, cast, results_of
from tessera_tvm.lang.vjp import reverse


def filled(like: Node, number: int) -> Tensor:
    dtype, shape = like.spec.gradient
    return apply(primitives.full, shape=shape, value=number, dtype=dtype)


def _nodes(tensors: Sequence[Tensor]) -> list[Node]:
    return [x._node for x in tensors]


def _between(outputs: Sequence[Node], wrt: set[Node], stops: Callable[[Node], bool]) -> list[Node]:
    """The steps on a way from `wrt` to the outputs."""
    oldest, varied, steps = min(x.serial for x in wrt), set(wrt), []
    for node in history(outputs, lambda x: x.serial <= oldest or x.is_update or stops(x)):
        if not (varied.isdisjoint(node.inputs) or node.is_update or stops(node)):
            varied.add(node)
            steps.append(node)
    return steps


def _placed_like(gradient: Tensor, of: Node) -> Tensor:
    reason = "reason", "a gradient is summed, and lies where its tensor does"
    op = typed(constraints.like, (gradient._node.spec, of.spec), reason)
    return results_of(op, (gradient._node, of))[0]


def pull_back(
    outputs: Sequence[Tensor],
    starts: Sequence[Node],
    seeds: Sequence[Tensor],
    stops: Callable[[Node], bool] = lambda _: False,
) -> list[Tensor] | None:
    """A vector-Jacobian product; None if no output depends on any of `starts`."""
    ends = _nodes(outputs)
    copies = _nodes([apply(primitives.identity, x) for x in outputs])  # so there is a step
    truncation.require_history(copies, set(starts), stops)
    steps = _between(copies, set(starts), stops)
    if not steps:
        return None
    tape, inputs = record(
        steps, [*(x if x in steps else y for x, y in zip(copies, ends, strict=True)), *starts]
    )
    found = results_of(reverse(tape, len(ends)), (*inputs, *(x._node for x in seeds)))
    return list(map(_placed_like, found, starts)) if found[0].mesh else found


def varied_tensors(wrt: Any) -> tuple[list[Tensor], Any]:
    """The tensors, and how they nest."""
    tensors, nesting = pytree.tree_flatten(list(wrt) if isinstance(wrt, Iterator) else wrt)
    if not tensors:
        hint = "a module's parameters are those of its layers, and what tensor.parameter made"
        raise wrong_option("there is nothing to differentiate with respect to", hint)
    for x in tensors:
        if not isinstance(x, Tensor):
            message = f"a gradient is with respect to tensors, not a {type(x).__name__}"
            raise wrong_option(message, "make it with tensor.from_numpy, and compute from that")
        if not dtypes.is_inexact(dtype_of(x)):
            raise dtypes.wrong_dtype(
                f"{x._node.spec} has no gradient", "convert it to a float first"
            )
    return tensors, nesting


def _check_loss(loss: Any) -> None:
    if not isinstance(loss, Tensor):
        raise wrong_option(f"a loss is a tensor, not a {type(loss).__name__}", "keep it as one")
    if loss.size != 1:
        raise mistake(f"a loss is one number, not {loss._node.spec}", "use op.reduce_sum")
    if dtypes.KINDS[dtype_of(loss)] != dtypes.FLOAT:
        raise dtypes.wrong_dtype(f"a loss is a float, not {loss.dtype}", "use op.abs or .astype")


def _check_current(loss: Tensor, wrt: Sequence[Tensor]) -> None:
    """A gradient is with respect to a tensor's present value, so the loss must use no other."""
    if not (overwritten := {x for x in wrt if x._overwritten >= 0}):
        return
    for x in (x for x in overwritten if x._overwritten > loss._node.serial):
        raise mistake(
            f"a {x._node.spec} of wrt was overwritten after the loss was computed",
            "take every gradient before the first update",
            "E_GRAPH_INVALID",
        )
    oldest, present = min(x._first_serial for x in overwritten), set(_nodes(wrt))

    def stops(node: Node) -> bool:
        is_carried = node.is_assigned or node.is_gradient or node in present
        return is_carried or node.serial <= oldest or not is_differentiable(node)

    for node in history([loss._node], stops):
        if node.handle() in overwritten and node not in present:
            raise mistake(
                f"a {node.spec} of wrt was overwritten after a part of the loss was computed",
                "take the gradient before the update, or use op.stop_gradient on the older part",
                "E_GRAPH_INVALID",
            )


def _mark_gradient(node: Node, of: Tensor) -> None:
    """That of a function of coordinates is one too. Any other may update a parameter."""
    if not of._node.from_coordinate:
        of._is_trained = node.from_gradient = node.is_gradient = True
        node.from_coordinate = False


def gradients(
    loss: Any, wrt: list[Tensor], scale: float | None = None, keep_history: bool = False
) -> list[Tensor]:
    _check_loss(loss)
    _check_current(loss, wrt)
    if not keep_history:
        evaluation.start_afresh([x._node for x in wrt if not x.is_symbolic])
    seed = filled(loss._node, 1) if scale is None else filled(loss._node, 1) * scale
    found = pull_back([loss], _nodes(wrt), [seed])
    if found is None:
        raise mistake(
            "the loss does not depend on any tensor of wrt",
            "compute it from those tensors, after their last update",
            "E_GRAPH_INVALID",
        )
    for tensor, gradient in zip(wrt, found, strict=True):
        _mark_gradient(gradient._node, tensor)
        gradient._node.keeps_history = keep_history
    # With the loss, or a running total of losses would have to compute each one again.
    evaluation.settle(_nodes([loss, *found]), at_once=True)
    return found


def backward(loss: Tensor, wrt: Any, *, keep_history: bool = False) -> Any:
    """The gradient of a loss with respect to each tensor of `wrt`, nested as `wrt` is.

    A tensor of `wrt` that came from an earlier gradient keeps its history through a few small inner
    steps. `keep_history` keeps it through any number, of any size.
    """
    tensors, nesting = varied_tensors(wrt)
    return nesting.unflatten(gradients(loss, tensors, keep_history=keep_history))


def _directions(given: Any, tensors: Sequence[Tensor]) -> list[Tensor]:
    directions = [as_tensor(x) for x in pytree.tree_leaves(given)]
    if [x.shape for x in directions] != [x.shape for x in tensors]:
        theirs, ours = (
            ", ".join(str(x._node.spec) for x in side) for side in (directions, tensors)
        )
        raise mistake(f"the directions are {theirs}, for {ours}", "give one of each tensor's shape")
    return [cast(v, x._node.spec.gradient.dtype) for v, x in zip(directions, tensors, strict=True)]


def push_forward(
    outputs: Sequence[Tensor], wrt: Sequence[Node], tangents: Sequence[Tensor], **options: Any
) -> list[Tensor]:
    """A gradient is linear in its seed, so differentiating by the seed transposes it."""
    seeds = [filled(x._node, 0) for x in outputs]
    found = pull_back(outputs, wrt, seeds, **options)
    return (found and pull_back(found, _nodes(seeds), tangents)) or seeds


def forward(function: Callable[..., Any], primals: Any, tangents: Any) -> tuple[Any, Any]:
    """`function(*primals)`, and its derivative in the direction of `tangents`."""
    given = pytree.tree_map(
        as_tensor, tuple(primals) if isinstance(primals, tuple | list) else (primals,)
    )
    tensors, nesting = varied_tensors(given)
    directions = _directions(tangents, tensors)
    own = [apply(primitives.identity, x) for x in tensors]  # apart from any that it has captured
    for x in own:
        x._node.from_gradient = False  # or a gradient within would end its history
    with scoped(is_nested=True):
        result = function(*nesting.unflatten([apply(primitives.identity, x) for x in own]))
    outputs, shape = varied_tensors(result)
    slopes = push_forward(outputs, _nodes(own), directions)
    evaluation.settle(_nodes(outputs + slopes))
    return result, shape.unflatten(slopes)


def _called(function: Callable[..., Any], wrt: Any) -> Any:
    """With no arguments, with `wrt` whole, or with each of its tensors: whichever it takes."""
    formals = inspect.signature(function).parameters.values()
    needed = [x for x in formals if x.default is x.empty and x.kind <= x.VAR_POSITIONAL]
    if not needed:
        return function()
    takes_one = len(needed) == 1 and needed[0].kind != needed[0].VAR_POSITIONAL
    is_several = isinstance(wrt, list | tuple) and not (takes_one and len(wrt) > 1)
    return function(*wrt) if is_several else function(wrt)


def hvp(loss_fn: Any, wrt: Any, dir: Any) -> Any:
    """The Hessian of a loss times the direction `dir`, nested as `wrt` is."""
    tensors, nesting = varied_tensors(wrt)
    directions = _directions(dir, tensors)
    with scoped(is_nested=True):
        loss = _called(loss_fn, nesting.unflatten(tensors)) if callable(loss_fn) else loss_fn
    products = pull_back(gradients(loss, tensors), _nodes(tensors), directions)
    products = products or [filled(x._node, 0) for x in tensors]
    for tensor, product in zip(tensors, products, strict=True):
        _mark_gradient(product._node, tensor)
    evaluation.settle(_nodes(products))
    return nesting.unflatten(products)


@functools.lru_cache(maxsize=256)
def _checkpoint_op(tape: Tape, recomputed: int) -> Any:
    return as_op(tape, "checkpoint", recomputed)


def checkpoint(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, whose intermediate values a gradient computes again instead of keeping."""

    @functools.wraps(function, updated=())
    def checkpointed(*args: Any, **named: Any) -> Any:
        args, named = pytree.tree_map(
            lambda x: as_tensor(x) if hasattr(x, "shape") else x, (args, named)
        )
        leaves = pytree.tree_leaves((args, named))
        given = dict.fromkeys(x._node for x in leaves if isinstance(x, Tensor))
        start = next(SERIALS)
        with scoped(is_nested=True):
            results, nesting = pytree.tree_flatten(function(*args, **named))
        made = [x for x in results if isinstance(x, Tensor) and x._node.serial > start]
        if not made:
            return nesting.unflatten(results)
        ends = [x._node for x in made]
        behind = history(ends, lambda x: x.serial < start)
        steps = [x for x in behind if x.serial > start and is_step(x)]
        if any(x.coordinate or x.is_update for x in steps):  # which derivatives must find
            return nesting.unflatten(results)
        tape, inputs = record(steps, ends, given)
        if call := SCOPE.get().call:  # the checkpoint stands for those that it holds
            call.effects[:] = (x for x in call.effects if x._node not in set(steps))
        outputs = results_of(_checkpoint_op(tape, len(given)), tuple(inputs))
        truncation.enclosed(_nodes(outputs), ends, steps)
        evaluation.settle(_nodes(outputs))
        replaced = dict(zip(map(id, made), outputs, strict=True))
        return nesting.unflatten([replaced.get(id(x), x) for x in results])

    return checkpointed
