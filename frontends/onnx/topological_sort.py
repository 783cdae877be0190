"""Sorts a graph's nodes topologically. ONNX requires that order, but some tools ignore it."""

from collections import defaultdict
from collections.abc import Sequence

import onnx

from tessera_tvm.frontends.onnx.loading import reads_of


def in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Delays each node until its inputs are defined. Nodes in a cycle come last."""
    pending = {name for node in nodes for name in node.output if name}
    reads = [set(reads_of(node)) for node in nodes]
    waiting: dict[str, list[int]] = defaultdict(list)
    order = []
    ready = list(reversed(range(len(nodes))))
    while ready:
        i = ready.pop()
        if undefined := reads[i] & pending:
            waiting[min(undefined)].append(i)
            continue
        order.append(i)
        pending.difference_update(nodes[i].output)
        ready += (j for name in nodes[i].output for j in waiting.pop(name, ()))
    order += sorted(i for stuck in waiting.values() for i in stuck)
    return [nodes[i] for i in order]
