"""Rewrites a program on DTensors as this rank's program, on shards and collectives.

DTensor's own rules decide each operator. They are applied one node at a time, so that other nodes
are not decomposed, and every node keeps its source line.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, Node
from torch.fx.node import Argument

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx.programs import (
    apply_to_inputs,
    map_nodes,
    outputs_of,
    update_output_names,
)
from tessera_tvm.frontends.torch.internals import pytree, set_program_fields
from tessera_tvm.frontends.torch.tracing import locations

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_MODULE = "torch.distributed.tensor"


def _is_dtensor(value: object) -> TypeGuard[DTensor]:
    return _MODULE in sys.modules and isinstance(value, sys.modules[_MODULE].DTensor)


def _shards(nested: object) -> Any:
    return pytree.tree_map(lambda x: internals.local_shard(x) if _is_dtensor(x) else x, nested)


def _is_row_sharded_embedding(layer: torch.nn.Module) -> bool:
    if getattr(layer.forward, "__func__", None) is not torch.nn.Embedding.forward:
        return False
    table = layer.weight
    is_sharded = _is_dtensor(table) and any(x.is_shard(0) for x in table.placements)
    return is_sharded and layer.max_norm is None


def _sharded_embedding(layer: Any, ids: torch.Tensor) -> torch.Tensor:
    """Looks up embeddings. Each rank contributes the rows that it has, and zeros for the others.

    DTensor's own rule hides a mask in the result's layout, where export loses it.
    """
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    table = layer.weight
    mesh, placements = table.device_mesh, table.placements
    if _is_dtensor(ids):
        ids = ids.redistribute(placements=[Replicate()] * mesh.ndim).to_local()
    with internals.pause_tracing():
        (count, _), (first, _) = internals.shard_extent(table)
    # An index that no rank has is left as it is, so that every rank refuses it.
    is_foreign = ((ids < first) | (ids >= first + count)) & (ids >= 0) & (ids < len(table))
    own = table.to_local() if count else table.to_local().new_zeros(1, table.to_local().shape[1])
    rows = torch.ops.aten.embedding(own, (ids - first).masked_fill(is_foreign, 0))
    columns = Shard(ids.ndim)
    layout = [Partial() if x.is_shard(0) else columns if x.is_shard(1) else x for x in placements]
    return DTensor.from_local(rows.masked_fill(is_foreign[..., None], 0), mesh, layout)


@contextmanager
def register_layout_class(module: torch.nn.Module) -> Iterator[None]:
    """Registers DTensor's layout as a constant, so that export can record the making of one."""
    kind = internals.dtensor_spec_class()
    if not kind or kind in pytree.SUPPORTED_NODES:
        yield
        return
    pytree.register_constant(kind)
    try:  # with gradients on, what a parallel layer returns may not be written to
        with torch.no_grad() if any(map(_is_dtensor, module.parameters())) else nullcontext():
            yield
    finally:
        internals.unregister_pytree_class(kind)


@contextmanager
def replace_embeddings(module: torch.nn.Module) -> Iterator[None]:
    """Makes each embedding that is sharded by rows run `_sharded_embedding`."""
    layers = module.modules() if _MODULE in sys.modules else ()
    tables = list(filter(_is_row_sharded_embedding, layers))
    for layer in tables:
        layer.forward = partial(_sharded_embedding, layer)
    try:
        yield
    finally:
        for layer in tables:
            del layer.forward


def _expand(
    node: Node, sources: list[Node], run: Callable[..., object], wholes: dict[Node, object]
) -> Any:
    """Inserts, before `node`, the operators that `run` applies to the sources' shards."""
    graph = node.graph

    def on_shards(*shards: torch.Tensor) -> object:
        pairs = zip(shards, map(wholes.get, sources), strict=True)
        given = (
            internals.dtensor_like(x, shard) if _is_dtensor(x) else shard for shard, x in pairs
        )
        return _shards(run(*given))

    with torch.no_grad():
        inner = internals.trace_fake(on_shards, *(x.meta["val"] for x in sources))
    inner.graph.eliminate_dead_code()
    copies = dict(zip(inner.graph.find_nodes(op="placeholder"), sources, strict=True))
    with graph.inserting_before(node):
        for step in (x for x in inner.graph.nodes if x.op in ("call_function", "get_attr")):
            copies[step] = made = graph.node_copy(step, copies.__getitem__)
            made.meta = node.meta | {"val": step.meta.get("val")}
            if step.op == "get_attr":
                made.target = made.name
                setattr(graph.owning_module, made.name, getattr(inner, step.target))
    return map_nodes(outputs_of(inner), copies)


def _lower(node: Node, wholes: dict[Node, object]) -> Argument:
    """Rewrites one node to work on shards. `wholes` maps nodes to their traced DTensor values."""
    if node.target is torch.ops.higher_order.flat_apply:  # DTensor's constructor
        return node.args[2]
    if node.target is torch.ops.export.access_subclass_inner_tensor.default:
        return node.args[0]
    run = partial(apply_to_inputs, node.target, node)  # type: ignore[arg-type]
    return _expand(node, node.all_input_nodes, run, wholes)


def _localize(graph: Graph) -> None:
    nodes = list(graph.nodes)
    wholes = {x: x.meta.get("val") for x in nodes if x.op != "output"}
    wholes = {x: y for x, y in wholes.items() if any(map(_is_dtensor, pytree.tree_leaves(y)))}
    for node in wholes:
        node.meta["val"] = _shards(node.meta["val"])
    lowered: dict[Node, Argument] = {}
    for node in (x for x in nodes if x.op == "call_function"):
        if any(isinstance(lowered.get(x), tuple | list) for x in node.all_input_nodes):
            whole, index = node.args
            lowered[node] = lowered[whole][index]  # type: ignore[index]
        elif node in wholes or not wholes.keys().isdisjoint(node.all_input_nodes):
            try:
                lowered[node] = _lower(node, wholes)
            except Exception as error:
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                raise ExportError(
                    f"{node.target} on DTensors could not be traced: {reason}",
                    where=locations.of_node(node),
                    hints="apply it to .to_local(), outside any branch or loop",
                ) from error
    output = graph.output_node()
    for node in (x for x in output.all_input_nodes if x in wholes):
        whole = _expand(output, [node], lambda x: x.full_tensor(), wholes)
        output.replace_input_with(node, whole)
    for node, shard in reversed(lowered.items()):
        if isinstance(shard, Node):
            node.replace_all_uses_with(shard)
        graph.erase_node(node)
    for node in (x for x in graph.find_nodes(op="get_attr") if not x.users):
        graph.erase_node(node)


def localize(program: ExportedProgram) -> None:
    """Edits a program so that it takes this rank's shards, and returns whole tensors."""
    graph, examples = program.graph, (x.meta.get("val") for x in program.graph.nodes)
    if not any(map(_is_dtensor, examples)):
        return
    _localize(graph)
    update_output_names(program)
    for table in (program.state_dict, program.constants):
        for name, tensor in (x for x in list(table.items()) if _is_dtensor(x[1])):
            shard = _shards(tensor).detach()
            is_parameter = isinstance(tensor, torch.nn.Parameter)
            table[name] = torch.nn.Parameter(shard, False) if is_parameter else shard
    set_program_fields(program, example_inputs=_shards(program.example_inputs))
    program.graph_module.recompile()
