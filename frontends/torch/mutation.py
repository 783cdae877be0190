"""Finds out whether a graph writes to tensors, and has PyTorch rewrite it only if it must."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from tessera_tvm.frontends.torch import symbolic
from tessera_tvm.frontends.torch.export import failure
from tessera_tvm.frontends.torch.table import arguments, aten

_UPDATES = "add sub mul div relu silu gelu sigmoid tanh hardtanh hardswish leaky_relu clamp"
_PURE_TWINS = {getattr(aten, f"{name}_"): getattr(aten, name) for name in _UPDATES.split()}
_DROPOUTS = {
    getattr(aten, f"{kind}dropout").default for kind in ("", "feature_", "alpha_", "feature_alpha_")
}
_MAKERS = "batch_norm conv1d conv2d conv3d group_norm layer_norm linear matmul"
_FRESH = {*_PURE_TWINS.values(), *(getattr(aten, name) for name in _MAKERS.split())}


def pure_twin(node: Node) -> OpOverload | None:
    """The pure form of an in-place operator whose write nothing else can see.

    That covers `out += identity` and `ReLU(inplace=True)`, for which tracing again is too slow.
    """
    target: Any = node.target
    if getattr(target, "overloadpacket", None) not in _PURE_TWINS:
        return None
    written: Any = node.args[0]
    maker = getattr(written.target, "overloadpacket", None)
    dtypes = {getattr(x.meta.get("val"), "dtype", None) for x in node.all_input_nodes}
    if len(written.users) > 1 or len(dtypes) > 1 or not (maker in _FRESH or maker in _PURE_TWINS):
        return None
    return getattr(_PURE_TWINS[target.overloadpacket], target._overloadname, None)


def _needs_rewrite(node: Node) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])  # the casts that it implies are not in the graph yet
    if getattr(node.target, "__module__", None) == "torch._functorch.predispatch":
        return True  # nor are the axes that vmap adds
    if not isinstance(node.target, OpOverload) or node.target is aten.detach_.default:
        return False
    if node.target._schema.is_mutable:
        return pure_twin(node) is None
    # Norms update their running statistics although their schemas do not say so.
    given = arguments(node.target, node.args, node.kwargs)
    updating = given.get("training") or given.get("use_input_stats")
    declared = node.target is aten._native_batch_norm_legit_functional.default
    return bool(updating) and given.get("running_mean") is not None and not declared


def is_pure(module: GraphModule) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, GraphModule)]
    return not any(_needs_rewrite(node) for graph in graphs for node in graph.nodes)


@contextmanager
def _idle_dropout_as_view(program: ExportedProgram) -> Iterator[None]:
    """Idle dropout returns its operand itself, but PyTorch's rewriting takes it for a copy."""
    graphs = [part for part in program.graph_module.modules() if isinstance(part, GraphModule)]
    idle = {
        node: (node.target, node.args)
        for part in graphs
        for node in part.graph.nodes
        if node.target in _DROPOUTS and not all(node.args[1:])
    }
    for node in idle:
        node.target, node.args = aten.alias.default, node.args[:1]
    try:
        yield
    finally:
        for node, (target, args) in idle.items():
            node.target, node.args = target, args


def purified(program: ExportedProgram) -> ExportedProgram:
    """The program with its writes to buffers and inputs as extra results."""
    if is_pure(program.graph_module):
        return program
    try:
        with warnings.catch_warnings(), symbolic.any_length(), _idle_dropout_as_view(program):
            warnings.simplefilter("ignore", FutureWarning)
            return program.run_decompositions({})
    except Exception as error:
        raise failure("the model's in-place operators could not be rewritten", error) from error
