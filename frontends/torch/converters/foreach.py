"""The `_foreach_` operators, which apply an operator to each tensor of some lists."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tessera_tvm.frontends.torch.decompose import DECOMPOSITIONS
from tessera_tvm.frontends.torch.internals import OpOverload, operator_names
from tessera_tvm.frontends.torch.operators import arguments
from tessera_tvm.frontends.torch.table import overloads

_PREFIX = "aten::_foreach_"


def _norm(x: Tensor, order: float, dtype: torch.dtype | None) -> Tensor:
    return torch.linalg.vector_norm(x, order, dtype=dtype)


# Those that differ from the function of their name in `torch`. They take all arguments by position.
_SPECIAL: dict[str, Callable[..., Tensor]] = {
    "add": lambda a, b, alpha=1: torch.add(a, b, alpha=alpha),
    "sub": lambda a, b, alpha=1: torch.sub(a, b, alpha=alpha),
    "addcmul": lambda x, a, b, factor: x + factor * a * b,
    "addcdiv": lambda x, a, b, factor: x + factor * a / b,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "clone": lambda x, _layout: x.clone(),
    "copy": lambda x, source, _non_blocking: source.to(x.dtype).expand_as(x),
    "zero": torch.zeros_like,
    "norm": _norm,
    "powsum": lambda x, order, dtype: (x.to(dtype or x.dtype).abs() ** order).sum(),
}


def _for_each(
    op: OpOverload, function: Callable[..., Tensor], *args: object, **named: object
) -> object:
    given = arguments(op, args, named)
    count = next(len(x) for x in given.values() if isinstance(x, list | tuple))
    columns = (
        x if name == "scalars" or isinstance(x, list | tuple) else [x] * count
        for name, x in given.items()
    )
    return list(map(function, *columns))


for _name in {x.partition(".")[0] for x in operator_names() if x.startswith(_PREFIX)}:
    _short = _name.removeprefix(_PREFIX)
    if _function := _SPECIAL.get(_short) or getattr(torch, _short, None):
        DECOMPOSITIONS.update({op: partial(_for_each, op, _function) for op in overloads(_name)})
