"""Detects a model that was left in training mode."""

import warnings

from torch.export import ExportedProgram
from torch.fx import Node

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch.internals import OpOverload
from tessera_tvm.frontends.torch.operators import arguments
from tessera_tvm.frontends.torch.tracing import locations


def _effect(node: Node, buffers: set[str]) -> str | None:
    if not isinstance(node.target, OpOverload):
        return None
    given = arguments(node.target, node.args, node.kwargs)
    rate = given.get("dropout_p", given.get("p", given.get("dropout")))
    if given.get("train", "dropout_p" in given) and isinstance(rate, float) and 0 < rate < 1:
        return "dropout makes its results random"
    if given.get("training") and getattr(given.get("running_mean"), "name", None) in buffers:
        return "batch norm uses the statistics of each batch"
    return None


def training_effect(program: ExportedProgram) -> tuple[Node, str] | None:
    """Finds the first node whose results training mode changes, and says how it does."""
    buffers = set(program.graph_signature.inputs_to_buffers)
    return next(((x, how) for x in program.graph.nodes if (how := _effect(x, buffers))), None)


def check_mode(program: ExportedProgram, training: bool | None) -> None:
    """Refuses training mode where it changes results. If the mode is unknown, this only warns."""
    if training is False or (found := training_effect(program)) is None:
        return
    node, effect = found
    if training is None:
        message = f"the model was exported in training mode, so {effect}"
        warnings.warn(f"{message}; call model.eval() before exporting", stacklevel=2)
        return
    raise ExportError(
        f"the model is in training mode, so {effect}",
        where=locations.of_node(node),
        hints=[
            "call model.eval() before compiling",
            "to keep this on purpose, call model.eval() and then train() on those layers alone",
        ],
    )
