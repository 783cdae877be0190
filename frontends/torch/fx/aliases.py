"""Alias analysis: which tensors share memory, what writes to them, and when layouts decide that."""

import operator
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from tessera_tvm.frontends.torch.fx import flatten
from tessera_tvm.frontends.torch.fx.programs import all_nodes, example_of, kind_of
from tessera_tvm.frontends.torch.internals import OpOverload, pytree, schema_of
from tessera_tvm.frontends.torch.operators import arguments, aten

LAYOUT_READS = "tessera_layout_reads"  # in a node's meta: the methods that read its layout
NO_COPY = "no copy"  # a layout read: `contiguous` returned the tensor itself, leaving no node

# These return a view for some layouts of their operand, and a copy for others.
_VIEW_OR_COPY = {aten.contiguous, aten.flatten, aten.ravel, aten.reshape, aten.reshape_as}
_READS_LAYOUT = {
    **dict.fromkeys((aten.as_strided, aten.as_strided_, aten.as_strided_copy), "stride"),
    **dict.fromkeys((aten.as_strided_scatter, aten.sym_stride, aten.resize_), "stride"),
    aten.sym_storage_offset: "storage_offset",
}
# The layout of these operators' results does not depend on that of their operands.
_OWN_LAYOUT = {aten.addmm, aten.bmm, aten.contiguous, aten.embedding, aten.linear, aten.mm}


@dataclass(frozen=True)
class _Edge:
    """Links a node to the `base` that it is, or might be, a view of."""

    base: Node
    is_view: bool  # for the traced layouts and sizes
    is_certain: bool  # whether it is a view for all layouts and sizes


def written_operands(node: Node) -> list[Node]:
    if not isinstance(node.target, OpOverload) or node.target is aten.detach_.default:
        return []
    given, schema = arguments(node.target, node.args, node.kwargs), schema_of(node.target)
    written = [given[x.name] for x in schema.arguments if x.alias_info and x.alias_info.is_write]
    # Norms update their running statistics although their schemas do not say so.
    is_updating = given.get("training") or given.get("use_input_stats")
    if is_updating and node.target is not aten._native_batch_norm_legit_functional.default:
        written += [given.get("running_mean"), given.get("running_var")]
    return [x for x in pytree.tree_leaves(written) if isinstance(x, Node)]


def _edge(node: Node) -> _Edge | None:
    if node.target is operator.getitem:
        whole, index = node.args
        if not isinstance(whole, Node) or not isinstance(whole.target, OpOverload):
            return None
        if whole.target.is_view:
            return _Edge(whole, True, True)
        returned = [x for x in schema_of(whole.target).returns if x.alias_info]
        is_written = isinstance(index, int) and index < len(returned)
        return _Edge(written_operands(whole)[index], True, True) if is_written else None  # type: ignore[index]
    if not isinstance(node.target, OpOverload) or not schema_of(node.target).returns:
        return None
    if not node.target.is_view:
        alias = schema_of(node.target).returns[0].alias_info
        if alias is None or not isinstance(example_of(node), torch.Tensor):
            return None
        return _Edge((written_operands(node) or node.all_input_nodes)[0], True, True)
    base: Any = node.args[0]
    is_uncertain = kind_of(node) in _VIEW_OR_COPY
    if kind_of(node) is aten.to:
        given = arguments(node.target, node.args, node.kwargs)
        if given["copy"] or example_of(node).dtype != example_of(base).dtype:
            return None
        is_uncertain = given["memory_format"] not in (None, torch.preserve_format)
    return _Edge(base, not is_uncertain or flatten.gives_view(node), not is_uncertain)


class AliasAnalysis:
    """Finds the views and writes of a program. Its nodes belong to `program`, a flattened copy."""

    def __init__(self, original: ExportedProgram) -> None:
        self.original = original

    @cached_property
    def program(self) -> ExportedProgram:
        return flatten.flattened(self.original)

    @cached_property
    def _edges(self) -> dict[Node, _Edge]:
        return {node: edge for node in self.program.graph.nodes if (edge := _edge(node))}

    @cached_property
    def writes(self) -> list[tuple[Node, Node]]:
        """Each operator that writes, with the tensor that it writes to."""
        return [(node, x) for node in self.program.graph.nodes for x in written_operands(node)]

    def chain(self, node: Node) -> list[Node]:
        """Lists the tensor that owns a node's memory, and then each view on the way to the node."""
        chain = [node]
        while (edge := self._edges.get(chain[-1])) and edge.is_view:
            chain.append(edge.base)
        return chain[::-1]

    def root(self, node: Node) -> Node:
        return self.chain(node)[0]

    def layout_reads(self) -> dict[Node, set[str]]:
        """Maps each tensor whose layout the model reads to the methods that read it."""
        nodes = list(all_nodes(self.original.graph_module))
        harmless = set() if any(map(written_operands, nodes)) else {NO_COPY}
        has_reads = any(x.meta.get(LAYOUT_READS, set()) - harmless for x in nodes)
        if not has_reads and not any(kind_of(x) in _READS_LAYOUT for x in nodes):
            return {}
        reads: dict[Any, set[str]] = defaultdict(set)
        for node in self.program.graph.nodes:
            reads[node] |= node.meta.get(LAYOUT_READS, set())
            if NO_COPY in reads[node] and not self._is_written_after(node):
                reads[node].remove(NO_COPY)
            method = _READS_LAYOUT.get(kind_of(node))
            if method and isinstance(node.target, OpOverload):
                offset = arguments(node.target, node.args, node.kwargs).get("storage_offset")
                reads[node.args[0]] |= {method} if offset is None else {method, "storage_offset"}
        return {node: methods for node, methods in reads.items() if methods}

    def _is_written_after(self, node: Node) -> bool:
        return any(x > node and self.root(target) is self.root(node) for x, target in self.writes)

    def layout_dependent_bases(self) -> list[Node]:
        """Lists the tensors whose layouts decide whether a write is visible through another tensor.

        That is so for `x` in `y = x.contiguous()` if one of the two is read after a write to the
        other. An input counts as read at the end.
        """
        times = {node: n for n, node in enumerate(self.program.graph.nodes)}
        children: dict[Node, list[Node]] = defaultdict(list)
        for node, edge in self._edges.items():
            children[edge.base].append(node)

        def aliases_under(top: Node, without: Node | None = None) -> set[Node]:
            found = [top]
            for member in found:
                found += (x for x in children[member] if x is not without)
            return set(found)

        def is_write_visible(written: set[Node], read: set[Node], since: int) -> bool:
            writes = [times[x] for x, to in self.writes if to in written and times[x] > since]
            reads = [len(times) for x in read if x.op == "placeholder"]
            reads += (times[user] for x in read for user in x.users if _reads_values(user))
            return bool(writes) and min(writes) < max(reads, default=0)

        bases = []
        for node, edge in self._edges.items():
            if not edge.is_certain:
                top = node
                while top in self._edges:
                    top = self._edges[top].base
                a, b, made = aliases_under(node), aliases_under(top, without=node), times[node]
                if is_write_visible(a, b, made) or is_write_visible(b, a, made):
                    bases.append(edge.base)
        return bases


def _reads_values(node: Node) -> bool:
    return kind_of(node) not in (aten.sym_size, aten.sym_numel, aten._assert_tensor_metadata)


def layout_sources(nodes: list[Node]) -> set[Node]:
    """Finds the placeholders whose layouts can carry over to any of these tensors."""
    found, pending = set(), list(nodes)
    while pending:
        node = pending.pop()
        has_tensors = any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(example_of(node)))
        if node not in found and has_tensors:
            found.add(node)
            pending += [] if kind_of(node) in _OWN_LAYOUT else node.all_input_nodes
    return {node for node in found if node.op == "placeholder"}
