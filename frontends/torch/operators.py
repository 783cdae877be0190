"""Names PyTorch's operators, and reads the arguments of a call to one."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tessera_tvm.frontends.torch.internals import OpOverload, schema_of

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims


def arguments(
    op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, Any]:
    """Returns every argument of the operator's schema by name, with the defaults filled in."""
    return {
        formal.name: args[i] if i < len(args) else kwargs.get(formal.name, formal.default_value)
        for i, formal in enumerate(schema_of(op).arguments)
    }


def draws_randomly(node: torch.fx.Node) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node.target, node.args, node.kwargs)  # type: ignore[arg-type]
    return all(given.get(name, True) for name in ("train", "training", "dropout_p", "dropout"))
