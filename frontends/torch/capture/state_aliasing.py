"""Refuses state whose tensors share memory or change layout, if the model could tell.

Each slot is compiled as a dense tensor of its own, so a write to one never shows in another.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch.fx import Node

from tessera_tvm.base.tensors import address_view
from tessera_tvm.frontends.torch.capture.snapshots import Container
from tessera_tvm.frontends.torch.capture.state import Stage, refusal
from tessera_tvm.frontends.torch.capture.traces import Trace
from tessera_tvm.frontends.torch.exported_model import Slot
from tessera_tvm.frontends.torch.fx.programs import example_of, weights_of
from tessera_tvm.frontends.torch.tensors import is_plain, layout_of, overlap


def check(traces: Sequence[Trace], first: Stage) -> None:
    written = {slot for trace in traces for slot in trace.written}
    if unsafe := written and written & _shared(traces, first):
        raise refusal(
            "the model writes to {name}, which shares memory with an input or another tensor",
            min((slot.path for slot in unsafe), key=str),
            "give it memory of its own with clone(), and take any views of it inside forward",
        )
    for trace in traces:
        for position, layout in trace.layouts.items():
            if (number := position - len(trace.case.arguments)) >= 0:
                slot = trace.case.reads[number]
                wanted = layout.order, (1,) * len(layout.order)
                if any(layout_of(x) != wanted for x in _values(slot, traces, first)):
                    problem = "the model's results depend on the layout of {name}, which changes"
                    raise refusal(problem, slot.path, "store it with contiguous()")


def _values(slot: Slot, traces: Sequence[Trace], first: Stage) -> list[torch.Tensor]:
    """Lists a slot's initial tensor, and the fake tensor that each trace leaves in it."""
    later = (x.case.slot_outputs[slot] for x in traces if slot in x.case.writes)
    return [*([first.slots[slot]] if slot in first.slots else []), *map(example_of, later)]


def _shared(traces: Sequence[Trace], first: Stage) -> set[Slot]:
    """Finds the slots whose memory something else may use."""
    tensors = {slot: x for slot, x in first.slots.items() if slot.kind is torch.Tensor}
    weights = (weights_of(trace.case.program).items() for trace in traces)
    used = {id(x): x for table in weights for node, x in table if node.users and is_plain(x)}
    others = [*tensors.values(), *used.values()]
    shared = {slot for slot, x in tensors.items() if sum(overlap(x, y) for y in others) > 1}
    entries = first.objects.entries.values()
    arrays = [x.target for x in entries if type(x) is Container and x.kind is np.ndarray]
    shared |= {
        s for s, x in tensors.items() for y in arrays if np.shares_memory(address_view(x), y)
    }
    for trace in traces:
        counts = Counter(trace.owners.values())
        for slot, owner in trace.owners.items():
            if counts[owner] > 1 or (isinstance(owner, Node) and owner.op == "placeholder"):
                shared.add(slot)
    moves = [pair for trace in traces for pair in trace.owners.items()]
    while more := {slot for slot, owner in moves if owner in shared} - shared:
        shared |= more
    return shared
