"""Finds the input layouts and the sizes for which a graph's views are the ones that were traced.

Most models give the same results for every layout, and nothing is required of their inputs.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import sympy
import torch
from torch.fx import Node

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch.fx.aliases import AliasAnalysis, layout_sources
from tessera_tvm.frontends.torch.fx.functionalize import is_pure
from tessera_tvm.frontends.torch.fx.programs import example_of, user_inputs
from tessera_tvm.frontends.torch.internals import example_size, sympy_expr
from tessera_tvm.frontends.torch.tensors import layout_of
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.frontends.torch.tracing.size_conditions import Condition, Purpose
from tessera_tvm.runtime.signature import Layout


@dataclass(frozen=True)
class Requirements:
    layouts: Mapping[int, Layout] = field(default_factory=dict)  # by position among the inputs
    conditions: tuple[Condition, ...] = ()  # in PyTorch's symbols


def requirements(aliases: AliasAnalysis, ignored: frozenset[str] = frozenset()) -> Requirements:
    """Finds what a graph requires.

    `ignored` names layout reads that are known to change nothing.
    """
    reads = {node: x - ignored for node, x in aliases.layout_reads().items() if x - ignored}
    bases = [] if is_pure(aliases.original.graph_module) else aliases.layout_dependent_bases()
    if not reads and not bases:
        return Requirements()
    sources, layouts = layout_sources([*reads, *bases]), {}
    for position, node in enumerate(user_inputs(aliases.program)):
        if node in sources:
            own = {x: methods for x, methods in reads.items() if aliases.root(x) is node}
            layouts[position] = _layout(position, node, own)
    conditions = (x for node in (*reads, *bases) for x in _conditions(node))
    return Requirements(layouts, tuple(dict.fromkeys(conditions)))


def _layout(position: int, node: Node, reads: Mapping[Node, set[str]]) -> Layout:
    order, steps = layout_of(example_of(node))
    read = next((x for x in reads if "stride" in reads[x]), None)
    if read and max(steps, default=1) > 1:
        raise ExportError(
            f"the model uses the strides of {node.name}, whose elements have gaps between them",
            where=locations.of_node(next(iter(read.users), read)),
            hints=[f"pass {node.name}.contiguous()"],
        )
    return Layout(position, order, steps, any("storage_offset" in x for x in reads.values()))


def _conditions(node: Node) -> Iterator[Condition]:
    """Yields the conditions that keep a layout: no size becomes 1, and no gap opens or closes."""
    tensor, where = example_of(node), locations.of_node(node)
    pairs = [(size, 1) for size in tensor.shape]
    for outer, inner in itertools.permutations(range(tensor.ndim), 2):
        if example_size(tensor.stride(outer)) >= example_size(tensor.stride(inner)):
            pairs.append((tensor.stride(outer), tensor.stride(inner) * tensor.shape[inner]))
    pairs += [(stride, 1) for stride in tensor.stride()]
    for a, b in pairs:
        relation = sympy.Eq if example_size(a) == example_size(b) else sympy.Ne
        if isinstance(a, torch.SymInt) or isinstance(b, torch.SymInt):
            yield Condition(relation(sympy_expr(a), sympy_expr(b)), Purpose.BRANCH, where)
