"""Writes autocast's casts into a graph, since export records only where the mode is on."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx import flatten
from tessera_tvm.frontends.torch.internals import OpOverload, TorchDispatchMode

Dtypes = Mapping[str, torch.dtype]  # by kind of device

_DEVICES = ("cpu", "cuda")


@contextmanager
def mode_for(dtypes: Dtypes, enabled: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        for device, dtype in dtypes.items():
            stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield


@contextmanager
def suspended() -> Iterator[Dtypes]:
    """Turns the caller's autocast off, and yields the dtypes that it had."""
    dtypes = {x: torch.get_autocast_dtype(x) for x in _DEVICES if torch.is_autocast_enabled(x)}
    with mode_for(dtypes, enabled=False):
        yield dtypes


def wrap(graph: Graph, dtypes: Dtypes) -> None:
    """Puts a whole graph under autocast."""
    for device, dtype in dtypes.items():
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            mode = graph.call_function(internals.enter_autocast, (device, dtype, True, False))
        with graph.inserting_before(graph.output_node()):
            graph.call_function(internals.exit_autocast, (mode,))


class _OperatorLog(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[OpOverload] = set()

    def __torch_dispatch__(
        self, op: OpOverload, types: object, args: Sequence[object] = (), kwargs: Any = None
    ) -> object:
        self.seen.add(op)
        return op(*args, **kwargs or {})


def _is_cast(op: OpOverload, devices: set[str]) -> bool:
    return any(internals.has_autocast_kernel(op, device) for device in devices)


def _casts_inside(node: Node, devices: set[str]) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or not internals.is_composite(op) or _is_cast(op, devices):
        return False
    with _OperatorLog() as inner:
        flatten.run_without_data(node)
    return any(_is_cast(x, devices) for x in inner.seen)


def expand_composites(graph: Graph) -> None:
    """Decomposes operators, such as `einsum`, that autocast reaches only through their parts."""
    modes: list[tuple[str, torch.dtype, bool, bool]] = []
    for node in graph.nodes:
        if node.target is internals.enter_autocast:
            modes.append(node.args)
        elif node.target is internals.exit_autocast:
            modes.pop()
        innermost = {device: dtype if is_on else None for device, dtype, is_on, _ in modes}
        dtypes = {device: x for device, x in innermost.items() if x and device in _DEVICES}
        if dtypes and _casts_inside(node, set(dtypes)):
            with mode_for(dtypes):
                parts = flatten.composite_graph(node)
            node.target, node.args, node.kwargs = _as_function(parts), (*node.all_input_nodes,), {}


def _as_function(module: GraphModule) -> Callable[..., object]:
    """Wraps a graph in a plain function, which FX can name as a node's target."""

    def expanded(*operands: object) -> object:
        return module.forward(*operands)

    return expanded
