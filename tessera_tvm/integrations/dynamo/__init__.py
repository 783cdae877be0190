"""The backend of `torch.compile(model, backend="tessera")`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from tessera_tvm.integrations.dynamo.captured_graph import Captured
from tessera_tvm.integrations.dynamo.compiled_graph import CompiledGraph
from tessera_tvm.integrations.dynamo.lifting import lift

__all__ = ["backend"]


def backend(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Take a graph from Dynamo. `options` are keywords of `tessera_tvm.compile`, and `freezing`.

    The graph is compiled by its first call. An error raised here instead would be wrapped in one of
    Dynamo's, or swallowed in favour of eager PyTorch.
    """
    module, held = lift(module)
    captured = Captured(module, [*example_inputs, *held])
    return CompiledGraph(captured, held, dict(options or {}), mode).call
