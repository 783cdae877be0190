"""Makes arguments of the tensors that Dynamo keeps as attributes of its graph.

It does so for a tensor with a static address, and for all weights under Inductor's `freezing`.
Left there, they would be compiled in as constants, and a write by either side would be lost.
"""

from __future__ import annotations

from operator import attrgetter

import torch
from torch.fx import Graph, GraphModule, Node


def lift(module: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """A graph that takes those tensors after its own arguments, and the tensors."""
    values = {x: attrgetter(x.target)(module) for x in module.graph.find_nodes(op="get_attr")}
    held = {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}
    if not held:
        return module, []
    graph = Graph()  # a copy, since Dynamo goes on reading its own
    copies: dict[Node, Node] = {
        node: graph.node_copy(node) for node in module.graph.find_nodes(op="placeholder")
    }
    for node, value in held.items():
        copies[node] = graph.placeholder(node.name)
        static = {"tensor_dict": {"_dynamo_static_input_type": "guarded"}}
        copies[node].meta = {"example_value": value, **node.meta, **static}
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph), list(held.values())
