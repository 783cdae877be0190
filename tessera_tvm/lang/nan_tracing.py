"""Finds the operator that first gave a NaN, an infinity, or nothing but zeros."""

from collections.abc import Sequence

import torch

from tessera_tvm.base.errors import Location, NumericsError
from tessera_tvm.lang import axis_rules, dtypes, evaluation, partitioning
from tessera_tvm.lang.nodes import CPU, Node, steps_behind
from tessera_tvm.lang.operators import define, specialize
from tessera_tvm.lang.scope import deferred
from tessera_tvm.lang.sharded import local_array
from tessera_tvm.lang.tape import flatten, record
from tessera_tvm.lang.tensors import Tensor, apply

ZERO, FINITE, INFINITE, NAN = range(4)  # a tensor's status is the highest of its elements'
_WORDS = ("zeros", "", "an infinity", "NaN")


@define(name="check_numerics", stops_gradient=True, axes=axis_rules.reduction("max"))
def status(x: torch.Tensor) -> torch.Tensor:
    parts = (torch.view_as_real(x) if x.is_complex() else x).flatten()
    each = (parts != 0).int() + (~parts.isfinite()).int() + parts.isnan().int()
    return torch.nn.functional.pad(each, (0, 1)).amax()  # an empty tensor counts as zeros


def statuses(tensors: Sequence[Tensor]) -> list[int]:
    """Computes the tensors, and returns the status of each."""
    with deferred():
        found = [apply(status, x) for x in tensors]
    evaluation.evaluate(x._node for x in found)
    return list(map(int, found))


def _origin(node: Node, fault: int) -> tuple[str, Location]:
    """Reruns a node's history with every value checked, and follows the status `fault` back."""
    tape, inputs = record(steps_behind([node], lambda _: False), [node])
    flat, (value,) = flatten(tape)
    producers = {x: step for step, results in enumerate(flat.results) for x in results}
    checked = [n for n, spec in enumerate(flat.specs) if dtypes.is_inexact(spec.dtype)]
    flags = [
        flat.add(specialize(status, (flat.specs[x],)), [x], node.hint, node.site)[0]
        for x in checked
    ]
    values, numerics = [x.known_value() for x in inputs], evaluation.strictest_numerics([node])
    results = partitioning.run(flat.finish(flags), values, node.device or CPU, numerics)
    found = dict(zip(checked, (int(local_array(x)) for x in results), strict=True))
    while value in producers:
        (op, operands, _), site = flat.steps[producers[value]], flat.sites[producers[value]]
        earlier = [x for x in operands if found.get(x) == fault]
        if not earlier:
            cause = ", from an infinite operand" * any(found.get(x) == INFINITE for x in operands)
            return f"{op.definition.name} gives {_WORDS[fault]}{cause}", site.location()
        value = earlier[-1]
    source = inputs[value]
    what = "an input" if source.name == "input" else f"an earlier result of {source.name}"
    return f"{what}, {source.spec}, holds {_WORDS[fault]}", source.site.location()


def error_for(tensor: Tensor, fault: int, prefix: str, code: str, hint: str) -> NumericsError:
    """Returns an error that names the operator from which a tensor got the status `fault`."""
    message, where = _origin(tensor._node, fault)
    return NumericsError(prefix + message, code=code, where=where, hints=hint, phase="run")
