"""Rewrites a program on DTensors as this rank's program, on shards and collectives.

DTensor's own rules decide each operator. They are applied one node at a time, so that every other
node stays whole and each keeps its line.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.export import ExportedProgram
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch.internals import pytree
from tessera_tvm.frontends.torch.tracing import locations

_MODULE = "torch.distributed.tensor"


def _is_dtensor(value: Any) -> bool:
    return _MODULE in sys.modules and isinstance(value, sys.modules[_MODULE].DTensor)


def _shards(nested: Any) -> Any:
    return pytree.tree_map(lambda x: x._local_tensor if _is_dtensor(x) else x, nested)


def _is_cut_by_rows(layer: Any) -> bool:
    is_usual = getattr(layer.forward, "__func__", None) is torch.nn.Embedding.forward
    is_cut = is_usual and _is_dtensor(layer.weight) and layer.max_norm is None
    return is_cut and any(x.is_shard(0) for x in layer.weight.placements)


def _looked_up(layer: Any, ids: Any) -> Any:
    """Each rank gives the rows that it has, and zeros for the others.

    DTensor's own rule hides a mask in the result's layout, where export loses it.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    table = layer.weight
    mesh, cuts = table.device_mesh, table.placements
    if _is_dtensor(ids):
        ids = ids.redistribute(placements=[Replicate()] * mesh.ndim).to_local()
    with unset_fake_temporarily(), disable_proxy_modes_tracing():
        (count, _), (first, _) = compute_local_shape_and_global_offset(table.shape, mesh, cuts)
    # An index that no rank has is left as it is, so that every rank refuses it.
    is_foreign = ((ids < first) | (ids >= first + count)) & (ids >= 0) & (ids < len(table))
    own = table.to_local() if count else table.to_local().new_zeros(1, table.to_local().shape[1])
    rows = torch.ops.aten.embedding(own, (ids - first).masked_fill(is_foreign, 0))
    layout = [Partial() if x.is_shard(0) else Shard(ids.ndim) if x.is_shard(1) else x for x in cuts]
    return DTensor.from_local(rows.masked_fill(is_foreign[..., None], 0), mesh, layout)


@contextmanager
def exportable(module: torch.nn.Module) -> Iterator[None]:
    """Export can record the making of a DTensor only if its layout counts as a constant."""
    kind = _MODULE in sys.modules and sys.modules[_MODULE]._dtensor_spec.DTensorSpec
    if not kind or kind in pytree.SUPPORTED_NODES:
        yield
        return
    pytree.register_constant(kind)
    try:  # with gradients on, what a parallel layer returns may not be written to
        with torch.no_grad() if any(map(_is_dtensor, module.parameters())) else nullcontext():
            yield
    finally:
        pytree._deregister_pytree_node(kind)


@contextmanager
def replacing_lookups(module: torch.nn.Module) -> Iterator[None]:
    tables = list(filter(_is_cut_by_rows, module.modules())) if _MODULE in sys.modules else []
    for layer in tables:
        layer.forward = partial(_looked_up, layer)
    try:
        yield
    finally:
        for layer in tables:
            del layer.forward


def _expand(
    graph: Graph, node: Node, sources: list[Node], run: Any, wholes: dict[Node, Any]
) -> Any:
    """Insert, before `node`, what `run` does to the sources' shards."""

    def on_shards(*shards: Any) -> Any:
        pairs: Any = zip(shards, map(wholes.get, sources), strict=True)
        given = (
            type(x)(shard, x._spec, requires_grad=False) if _is_dtensor(x) else shard
            for shard, x in pairs
        )
        return _shards(run(*given))

    with torch.no_grad():
        inner = make_fx(on_shards, tracing_mode="fake")(*(x.meta["val"] for x in sources))
    inner.graph.eliminate_dead_code()
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), sources, strict=True))
    with graph.inserting_before(node):
        for step in (x for x in inner.graph.nodes if x.op in ("call_function", "get_attr")):
            copies[step] = made = graph.node_copy(step, copies.__getitem__)
            made.meta = node.meta | {"val": step.meta.get("val")}
            if step.op == "get_attr":
                made.target = made.name
                setattr(graph.owning_module, made.name, getattr(inner, step.target))
    return map_arg(inner.graph.output_node().args[0], copies.__getitem__)


def _lower(graph: Graph, node: Node, wholes: dict[Node, Any]) -> Any:
    if node.target is torch.ops.higher_order.flat_apply:  # the constructor
        return node.args[2]
    if node.target is torch.ops.export.access_subclass_inner_tensor.default:
        return node.args[0]
    sources, operator = node.all_input_nodes, node.target

    def run(*values: Any) -> Any:
        given = dict(zip(sources, values, strict=True))
        args, named = map_arg((node.args, node.kwargs), given.__getitem__)
        return operator(*args, **named)  # type: ignore[operator]

    return _expand(graph, node, sources, run, wholes)


def _localize(graph: Graph) -> None:
    nodes = list(graph.nodes)
    wholes = {x: x.meta.get("val") for x in nodes if x.op != "output"}
    wholes = {x: y for x, y in wholes.items() if any(map(_is_dtensor, pytree.tree_leaves(y)))}
    for node in wholes:
        node.meta["val"] = _shards(node.meta["val"])
    lowered: dict[Node, Any] = {}
    for node in (x for x in nodes if x.op == "call_function"):
        if any(isinstance(lowered.get(x), tuple | list) for x in node.all_input_nodes):
            whole, index = node.args
            lowered[node] = lowered[whole][index]  # type: ignore[index]
        elif node in wholes or not wholes.keys().isdisjoint(node.all_input_nodes):
            try:
                lowered[node] = _lower(graph, node, wholes)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                raise ExportError(
                    f"{node.target} on DTensors could not be traced: {reason}",
                    where=locations.of_node(node),
                    hints="apply it to .to_local(), outside any branch or loop",
                ) from error
    output = graph.output_node()
    for node in (x for x in output.all_input_nodes if x in wholes):
        whole = _expand(graph, output, [node], lambda x: x.full_tensor(), wholes)
        output.replace_input_with(node, whole)
    for node, shard in reversed(lowered.items()):
        if isinstance(shard, Node):
            node.replace_all_uses_with(shard)
        graph.erase_node(node)
    for node in (x for x in graph.find_nodes(op="get_attr") if not x.users):
        graph.erase_node(node)


def localize(program: ExportedProgram) -> None:
    """Weights and inputs become this rank's shards, and a DTensor result becomes whole."""
    graph, examples = program.graph, (x.meta.get("val") for x in program.graph.nodes)
    if not any(map(_is_dtensor, examples)):
        return
    _localize(graph)
    for spec, result in zip(
        program.graph_signature.output_specs, graph.output_node().args[0], strict=True
    ):
        if isinstance(result, Node):
            spec.arg.name = result.name
    for table in (program.state_dict, program.constants):
        for name, tensor in (x for x in list(table.items()) if _is_dtensor(x[1])):
            shard = tensor._local_tensor.detach()
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            table[name] = torch.nn.Parameter(shard, False) if is_parameter else shard
    program._example_inputs = _shards(program._example_inputs)
    program.graph_module.recompile()
