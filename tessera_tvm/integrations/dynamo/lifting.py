"""Turns the tensors that Dynamo keeps as attributes of its graph into arguments.

Dynamo does so for a tensor with a static address, and for all weights under Inductor's `freezing`.
Left there, they would be compiled in as constants, and a write by either side would be lost.
"""

from operator import attrgetter

import torch
from torch.fx import Graph, GraphModule

from tessera_tvm.frontends.torch import internals


def lift_attributes(module: GraphModule) -> tuple[GraphModule, list[torch.Tensor]]:
    """Returns a graph that takes those tensors after its own arguments, and the tensors."""
    values = {x: attrgetter(x.target)(module) for x in module.graph.find_nodes(op="get_attr")}
    lifted = {node: value for node, value in values.items() if isinstance(value, torch.Tensor)}
    if not lifted:
        return module, []
    graph = Graph()  # a copy, since Dynamo goes on reading its own
    copies = {x: graph.node_copy(x) for x in module.graph.find_nodes(op="placeholder")}
    for node, value in lifted.items():
        copies[node] = graph.placeholder(node.name)
        copies[node].meta = {"example_value": value, **node.meta}
        internals.mark_static_input(copies[node])
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph), list(lifted.values())
