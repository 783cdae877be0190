"""Traces a decomposition once for all the equal calls of a graph, such as an RNN's steps."""

from collections.abc import Callable, Hashable

import torch
from torch.fx import GraphModule, Node

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx.programs import all_nodes, example_of, map_nodes
from tessera_tvm.frontends.torch.internals import OpOverload, pytree, schema_of

Decompose = Callable[[OpOverload, Node], GraphModule | None]


class DecompositionCache:
    """Holds the decompositions for one program, whose symbols each have one meaning."""

    def __init__(self) -> None:
        self._graphs: dict[Hashable, GraphModule | None] = {}

    def get(self, decompose: Decompose, op: OpOverload, node: Node) -> GraphModule | None:
        """Returns `decompose(op, node)`, or the graph that an equal call gave."""
        if op.namespace not in ("aten", "prims") or not all(map(_is_plain, node.all_input_nodes)):
            return decompose(op, node)
        if (key := (decompose, op, _operands(op, node))) in self._graphs:
            return self._graphs[key]
        module = decompose(op, node)
        if module is None or all(map(_is_plain, all_nodes(module))):
            self._graphs[key] = module
        return module


def _is_plain(node: Node) -> bool:
    """Whether tracing knows only the type of a node's value, and nothing that its data decides."""
    return not any(map(internals.depends_on_data, pytree.tree_leaves(example_of(node))))


def _operands(op: OpOverload, node: Node) -> str:
    """Describes a call's constants, its operands' types and layouts, and which operands are one."""
    # Slices of one tensor differ in their offsets, which few operators can see.
    sees_offsets = any(x.name == "storage_offset" for x in schema_of(op).arguments)

    def describe(x: object) -> object:
        if not isinstance(x, torch.Tensor):
            return type(x), x
        memory = x.layout == torch.strided and (x.stride(), sees_offsets and x.storage_offset())
        return x.dtype, x.device, x.shape, memory, x.is_conj(), x.is_neg(), x.requires_grad

    inputs = node.all_input_nodes
    identities = [id(example_of(x)) for x in inputs]
    operands = {
        x: (n, identities.index(identities[n]), pytree.tree_map(describe, example_of(x)))
        for n, x in enumerate(inputs)
    }
    return repr(map_nodes((node.args, node.kwargs), operands))
