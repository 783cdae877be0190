"""Pipeline parallelism.

A pipeline only constrains each stage's inputs to one index of a mesh axis. The planner then keeps
the stage's work there, and inserts the transfers between stages.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from tessera_tvm.base.errors import TesseraError
from tessera_tvm.base.scopes import scoped
from tessera_tvm.distributed.constraints import ALONG_AXIS, along_axis
from tessera_tvm.distributed.creation import distribute
from tessera_tvm.distributed.mesh import Mesh, required_mesh
from tessera_tvm.distributed.partitioner import sharding_of
from tessera_tvm.distributed.sharding import replicated
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.lang import axis_tracking, evaluation
from tessera_tvm.lang.dims import Shape
from tessera_tvm.lang.errors import graph_error, option_error, shape_error
from tessera_tvm.lang.nodes import Node, steps_behind
from tessera_tvm.lang.operands import as_tensor, operator
from tessera_tvm.lang.ops.random import MICRO_BATCH
from tessera_tvm.lang.ops.shapes import concat, stack
from tessera_tvm.lang.reachability import parameters_in
from tessera_tvm.lang.scope import SCOPE, CallSite, call_site, deferred, named_scope
from tessera_tvm.lang.tape import record
from tessera_tvm.lang.tensors import Tensor, apply

Stage = Callable[..., object]


class MicroBatch(NamedTuple):
    """One of `among` parts of a batch. It implements `lang.ops.random.BatchSlice`."""

    number: int
    among: int
    batch: int  # the number of examples in the whole batch

    @property
    def _span(self) -> slice:
        return slice(*(self.batch * n // self.among for n in (self.number, self.number + 1)))

    @property
    def size(self) -> int:
        return self._span.stop - self._span.start

    def select(self, x: Tensor) -> Tensor:
        """Takes examples round-robin if they divide evenly, so a sharded batch stays in place."""
        if self.batch % self.among:
            return x[self._span]
        return x.reshape(self.size, self.among, *x.shape[1:])[:, self.number]

    def check_random_shape(self, shape: Shape) -> None:
        if shape[:1] == (self.size,):
            raise _repeated_numbers(call_site())

    def share_of(self, draw: Callable[[Shape], Tensor], shape: Shape) -> Tensor:
        if shape[:1] == (self.size,):
            return self.select(draw((self.batch, *shape[1:])))
        if type(count := math.prod(shape)) is int and count % self.size == 0:
            return self.select(draw((self.batch, count // self.size))).reshape(*shape)
        return draw(shape)


def _repeated_numbers(site: CallSite) -> TesseraError:
    return graph_error(
        f"every micro-batch of the pipeline would draw the same numbers at {site.location()}",
        "draw them outside the pipeline, and give them to it as an input",
    )


def _map_tensors(
    function: Callable[[Tensor], Tensor], nested: tuple[object, ...]
) -> tuple[object, ...]:
    """Maps nested operands. None, which may stand for an absent mask, is left as it is."""
    return pytree.tree_map(lambda x: x if x is None else function(as_tensor(x)), nested)


def _join(results: Sequence[object], size: int) -> Tensor | None:
    """Joins the micro-batches' results, with the examples back in their original order."""
    if results[0] is None:
        return None
    parts = list(map(as_tensor, results))
    if not all(x.ndim for x in parts) or sum(x.shape[0] for x in parts) != size:
        message = f"the last stage gives {parts[0]._node.spec} for a part of {size} examples"
        raise shape_error(message, "return a row for each example, and reduce them afterwards")
    if size % len(parts):
        return concat(parts)
    return stack(parts, 1).reshape(size, *parts[0].shape[1:])


def _nodes(nested: object) -> list[Node]:
    return [x._node for x in pytree.tree_leaves(nested) if isinstance(x, Tensor)]


def _require_independent_examples(inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
    """Refuses stages in which a statistic of a micro-batch would silently replace the batch's."""
    newest = max(x.serial for x in inputs)
    tape, _ = record(steps_behind(outputs, lambda x: x.serial <= newest), outputs, inputs)
    for state in axis_tracking.track(tape, len(inputs), 0):
        if isinstance(state, axis_tracking.Mixed) and state.is_random:
            raise _repeated_numbers(state.site)
        if isinstance(state, axis_tracking.Mixed):
            raise graph_error(
                f"{state.name} at {state.site.location()} combines the examples of a batch, and"
                " would see only those of a micro-batch",
                "move it out of the pipeline, or use micro_batches=1",
            )


class Pipeline:
    """A layer that runs its stages in order, each at its own index of a mesh axis."""

    def __init__(self, stages: list[Stage], mesh: Mesh, axis: int, micro_batches: int) -> None:
        self._stages, self._mesh, self._axis, self._count = stages, mesh, axis, micro_batches
        self._indices = [n * mesh._sizes[axis] // len(stages) for n in range(len(stages))]

    def _place_parameters(self) -> None:
        """Moves each parameter to its stage, unless stages at different indices share it."""
        stages = zip(self._stages, self._indices, strict=True)
        pairs = dict.fromkeys((x, index) for stage, index in stages for x in parameters_in(stage))
        counts = Counter(x for x, _ in pairs)
        for x, index in (pair for pair in pairs if counts[pair[0]] == 1):
            own = sharding_of(x._node) if x.mesh else replicated(self._mesh, x._node.spec)
            want = along_axis(x._node.spec, own, self._mesh, self._axis, None, index)
            x._take_value_of(distribute(x, want, "a stage holds its own parameters"))

    def _run_stages(self, values: tuple[object, ...]) -> object:
        for number, (stage, index) in enumerate(zip(self._stages, self._indices, strict=True)):
            where = {"mesh": self._mesh, "axis": self._axis, "dim": None, "stage": index}
            reason = f"stage {number} of the pipeline takes it"
            with named_scope(f"stages.{number}"):
                constrain = partial(apply, ALONG_AXIS, **where, reason=reason)
                result = stage(*_map_tensors(constrain, values))
            values = result if type(result) is tuple else (result,)
        return result

    def __call__(self, *inputs: object) -> Any:
        inputs = _map_tensors(as_tensor, inputs)
        specs = [x.spec for x in _nodes(inputs)]
        sizes = {x.shape[:1] for x in specs}
        if len(sizes) != 1 or [type(n) for n in itertools.chain(*sizes)] != [int]:
            message = f"a pipeline cannot take {', '.join(map(str, specs)) or 'no input'}"
            raise shape_error(message, "give every input the same fixed batch size, on axis 0")
        ((size,),) = sizes
        count = max(min(self._count, size), 1)
        with deferred():
            parts = []
            for batch in (MicroBatch(n, count, size) for n in range(count)):
                with scoped(MICRO_BATCH, batch if count > 1 else None):
                    given = _map_tensors(batch.select, inputs)
                    starts = _nodes(given)
                    parts.append(self._run_stages(given))
            if count > 1:  # checking the last micro-batch is enough, since it is the largest
                _require_independent_examples(starts, _nodes(parts[-1]))
            result = pytree.tree_map(lambda *each: _join(each, size), *parts)
            del parts, given, starts  # tensors that are still held would be stored as outputs
        evaluation.flush(_nodes(result))
        return result

    def parameters(self) -> list[Tensor]:
        return parameters_in(self._stages)

    def __repr__(self) -> str:
        return f"<pipeline of {len(self._stages)} stages, in {self._count} micro-batches>"


@operator
def pipeline(
    stages: Iterable[Stage], mesh: Mesh | None = None, axis: str = "pp", micro_batches: int = 1
) -> Pipeline:
    """Spreads stages and their parameters along a mesh axis, and returns a layer that calls them.

    The layer's inputs are split along their first axis into micro-batches. Each stage takes what
    the previous one returned, and a tuple is passed as several arguments.
    """
    listed, mesh = list(stages), required_mesh(mesh)
    if not listed or not all(map(callable, listed)):
        raise option_error("a pipeline needs stages", "give a list of layers or functions")
    if type(micro_batches) is not int or micro_batches < 1:
        raise option_error(f"there cannot be {micro_batches!r} micro-batches", "use 1 or more")
    made = Pipeline(listed, mesh, mesh._axis(axis), micro_batches)
    if not SCOPE.get().is_deferred:
        made._place_parameters()
    return made
