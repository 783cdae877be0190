"""The backend of `torch.compile(model, backend="tessera")`."""

from collections.abc import Callable, Mapping

from torch.fx import GraphModule

from tessera_tvm.integrations.dynamo.captured_graph import Args, CapturedGraph
from tessera_tvm.integrations.dynamo.compiled_graph import CompiledGraph
from tessera_tvm.integrations.dynamo.lifting import lift_attributes

__all__ = ["backend"]


def backend(
    module: GraphModule,
    example_inputs: Args,
    *,
    options: Mapping[str, object] | None = None,
    mode: str | None = None,
) -> Callable[..., tuple[object, ...]]:
    """Takes a graph from Dynamo. `options` are keywords of `tessera_tvm.compile`, and `freezing`.

    The graph is compiled by its first call. An error raised here instead would be wrapped in one of
    Dynamo's, or swallowed in favour of eager PyTorch.
    """
    module, lifted = lift_attributes(module)
    captured = CapturedGraph(module, [*example_inputs, *lifted])
    return CompiledGraph(captured, lifted, dict(options or {}), mode).call
