"""Pipelines. Each stage's work lies at one index of a mesh axis, and the rest follows."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from tessera_tvm.distributed import constraints, creation, partitioner
from tessera_tvm.distributed.mesh import Mesh, required
from tessera_tvm.distributed.sharding import whole
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.lang import axis_tracking, evaluation
from tessera_tvm.lang.micro_batches import MicroBatch, repeated_numbers
from tessera_tvm.lang.nodes import Node, history
from tessera_tvm.lang.operands import as_tensor, operator
from tessera_tvm.lang.ops.shapes import concat, stack
from tessera_tvm.lang.reachability import parameters_in
from tessera_tvm.lang.scope import SCOPE, inside, mistake, scoped, wrong_option
from tessera_tvm.lang.tape import is_step, record
from tessera_tvm.lang.tensors import Tensor, apply


def _each(function: Callable[[Tensor], Any], nested: Any) -> Any:
    """None, which may stand for an absent mask, stays as it is."""
    return pytree.tree_map(lambda x: x if x is None else function(as_tensor(x)), nested)


def _joined(results: Sequence[Any], size: int) -> Tensor | None:
    if results[0] is None:
        return None
    parts = list(map(as_tensor, results))
    if not all(x.ndim for x in parts) or sum(x.shape[0] for x in parts) != size:
        message = f"the last stage gives {parts[0]._node.spec} for a part of {size} examples"
        raise mistake(message, "return a row for each example, and reduce them afterwards")
    if size % len(parts):
        return concat(parts)
    return stack(parts, 1).reshape(size, *parts[0].shape[1:])


def _nodes(nested: object) -> list[Node]:
    return [x._node for x in pytree.tree_leaves(nested) if isinstance(x, Tensor)]


def _require_independence(inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
    """A statistic of a micro-batch would silently stand for that of the batch."""
    newest = max(x.serial for x in inputs)
    behind = history(outputs, lambda x: x.serial <= newest)
    tape, _ = record([x for x in behind if x.serial > newest and is_step(x)], outputs, inputs)
    for state in axis_tracking.follow(tape, len(inputs), 0):
        if isinstance(state, axis_tracking.Mixed) and state.is_drawn:
            raise repeated_numbers(state.place)
        if isinstance(state, axis_tracking.Mixed):
            raise mistake(
                f"{state.name} at {state.place.location()} combines the examples of a batch, and"
                " would see only those of a micro-batch",
                "move it out of the pipeline, or use micro_batches=1",
                "E_GRAPH_INVALID",
            )


class Pipeline:
    """What `dist.pipeline` returns."""

    def __init__(self, stages: list[Any], mesh: Mesh, axis: int, micro_batches: int) -> None:
        self._stages, self._mesh, self._axis, self._count = stages, mesh, axis, micro_batches
        self._owners = [n * mesh._sizes[axis] // len(stages) for n in range(len(stages))]

    def _place_parameters(self) -> None:
        """One that several ranks' stages share stays with all of them."""
        stages = zip(self._stages, self._owners, strict=True)
        pairs = dict.fromkeys((x, owner) for stage, owner in stages for x in parameters_in(stage))
        counts = Counter(x for x, _ in pairs)
        for x, owner in (pair for pair in pairs if counts[pair[0]] == 1):
            node = x._node
            own = partitioner.sharding_of(node) if node.mesh else whole(self._mesh, node.spec)
            want = constraints.along.placement(
                node.spec, own, self._mesh, self._axis, None, owner, ""
            )  # type: ignore[misc]
            moved = creation.placed(x, want, "a stage holds its own parameters")
            x._take(moved)

    def _through(self, values: Any) -> Any:
        for number, (stage, owner) in enumerate(zip(self._stages, self._owners, strict=True)):
            where = {"mesh": self._mesh, "axis": self._axis, "dim": None, "owner": owner}
            with inside(f"stages.{number}"):
                reason = f"stage {number} of the pipeline takes it"
                result = stage(
                    *_each(partial(apply, constraints.along, **where, reason=reason), values)
                )
            values = result if type(result) is tuple else (result,)
        return result

    def __call__(self, *inputs: Any) -> Any:
        inputs = _each(as_tensor, inputs)
        tensors = [x for x in pytree.tree_leaves(inputs) if x is not None]
        sizes = {x.shape[:1] for x in tensors}
        if len(sizes) != 1 or [type(n) for n in itertools.chain(*sizes)] != [int]:
            given = ", ".join(str(x._node.spec) for x in tensors) or "no input"
            raise mistake(f"a pipeline cannot take {given}", "start each with one fixed batch size")
        ((size,),) = sizes
        count = max(min(self._count, size), 1)
        with scoped(is_nested=True):
            parts = []
            for batch in (MicroBatch(n, count, size) for n in range(count)):
                with scoped(micro_batch=batch if count > 1 else None):
                    given = _each(batch.of, inputs)
                    starts = _nodes(given)
                    parts.append(self._through(given))
                if count > 1 and batch.number == count - 1:  # which is the largest
                    _require_independence(starts, _nodes(parts[-1]))
            result = pytree.tree_map(lambda *each: _joined(each, size), *parts)
            del parts, given, starts
        evaluation.settle(_nodes(result))
        return result

    def parameters(self) -> list[Tensor]:
        return parameters_in(self._stages)

    def __repr__(self) -> str:
        return f"<pipeline of {len(self._stages)} stages, in {self._count} micro-batches>"


@operator
def pipeline(
    stages: Iterable[Callable[..., Any]],
    mesh: Mesh | None = None,
    axis: str = "pp",
    micro_batches: int = 1,
) -> Pipeline:
    """A layer that calls the stages in turn, spread along a mesh axis, and moves their parameters.

    Its inputs are cut along their first axis into micro-batches, which follow each other through.
    A stage takes what the last returned; a tuple as several arguments.
    """
    listed, mesh = list(stages), required(mesh)
    if not listed or not all(map(callable, listed)):
        raise wrong_option("a pipeline needs stages", "give a list of layers or functions")
    if type(micro_batches) is not int or micro_batches < 1:
        raise wrong_option(f"there cannot be {micro_batches!r} micro-batches", "use 1 or more")
    made = Pipeline(listed, mesh, mesh._axis(axis), micro_batches)
    if not SCOPE.get().is_nested:
        made._place_parameters()
    return made
