"""Finds the operator that first gave a NaN or an infinity."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from tessera_tvm.base.errors import Location
from tessera_tvm.base.modes import NUMERICS
from tessera_tvm.distributed import partitioner
from tessera_tvm.lang import axis_rules, dtypes, evaluation
from tessera_tvm.lang.nodes import CPU, history
from tessera_tvm.lang.operators import defined, typed
from tessera_tvm.lang.scope import scoped
from tessera_tvm.lang.tape import flattened, is_step, record
from tessera_tvm.lang.tensors import Tensor, apply

ZERO, FINITE, INFINITE, NAN = range(4)
_WORDS = ("zeros", "", "an infinity", "NaN")


def _state(x: Any) -> Any:
    parts = (torch.view_as_real(x) if x.is_complex() else x).flatten()
    codes = (parts != 0).int() + (~parts.isfinite()).int() + parts.isnan().int()
    return torch.nn.functional.pad(codes, (0, 1)).amax()


STATE = defined(_state, "check_numerics", is_constant=True, axes=axis_rules.reduction("max"))


def states(tensors: Sequence[Tensor]) -> list[int]:
    """The worst that each holds. The tensors are computed too."""
    with scoped(is_nested=True):
        found = [apply(STATE, x) for x in tensors]
    evaluation.evaluate(x._node for x in found)
    return list(map(int, found))


class Origin(NamedTuple):
    message: str
    where: Location


def origin(tensor: Tensor, state: int) -> Origin:
    """Run its history again, with every value checked, and follow the fault back."""
    node = tensor._node
    tape, inputs = record([x for x in history([node], lambda _: False) if is_step(x)], [node])
    flat, (value,) = flattened(tape)
    made = {x: step for step, results in enumerate(flat.results) for x in results}
    checked = [n for n, spec in enumerate(flat.specs) if dtypes.is_inexact(spec.dtype)]
    flags = [
        flat.add(typed(STATE, (flat.specs[x],)), [x], node.hint, node.place)[0] for x in checked
    ]
    numerics = max(node.numerics, NUMERICS.get(), key=NUMERICS.values.index)
    results = partitioner.run(
        flat.finish(flags), [x.value() for x in inputs], node.device or CPU, numerics
    )
    found = dict(zip(checked, (int(partitioner.plain(x)) for x in results), strict=True))
    while value in made:
        (op, operands, _), place = flat.steps[made[value]], flat.places[made[value]]
        earlier = [x for x in operands if found.get(x) == state]
        if not earlier:
            cause = ", from an infinite operand" * any(found.get(x) == INFINITE for x in operands)
            return Origin(f"{op.definition.name} gives {_WORDS[state]}{cause}", place.location())
        value = earlier[-1]
    source = inputs[value]
    what = "an input" if source.name == "input" else f"an earlier result of {source.name}"
    return Origin(f"{what}, {source.spec}, holds {_WORDS[state]}", source.place.location())
