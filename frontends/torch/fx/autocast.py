"""Makes autocast's casts part of a graph, since export records only where the mode is on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._python_dispatch import TorchDispatchMode

from tessera_tvm.frontends.torch.fx import flatten
from tessera_tvm.frontends.torch.internals import OpOverload

Dtypes = Mapping[str, torch.dtype]  # by kind of device

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA"}


@contextmanager
def under(dtypes: Dtypes, enabled: bool = True) -> Iterator[None]:
    with ExitStack() as stack:
        for device, dtype in dtypes.items():
            stack.enter_context(torch.autocast(device, dtype, enabled, cache_enabled=False))
        yield


@contextmanager
def suspended() -> Iterator[Dtypes]:
    """Turn the caller's autocast off, and give the dtypes that it had."""
    dtypes = {x: torch.get_autocast_dtype(x) for x in _KEYS if torch.is_autocast_enabled(x)}
    with under(dtypes, enabled=False):
        yield dtypes


def wrap(graph: Graph, dtypes: Dtypes) -> None:
    for device, dtype in dtypes.items():
        with graph.inserting_before(next(x for x in graph.nodes if x.op != "placeholder")):
            mode = graph.call_function(torch.amp._enter_autocast, (device, dtype, True, False))
        with graph.inserting_before(graph.output_node()):
            graph.call_function(torch.amp._exit_autocast, (mode,))


class _Operators(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.seen: set[OpOverload] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.seen.add(op)
        return op(*args, **kwargs or {})


def _is_cast(op: OpOverload, devices: set[str]) -> bool:
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEYS[x]) for x in devices)


def _casts_inside(node: Node, devices: set[str]) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or not op._can_decompose() or _is_cast(op, devices):
        return False
    with _Operators() as inner:
        flatten.run_without_data(node)
    return any(_is_cast(x, devices) for x in inner.seen)


def expand_composites(graph: Graph) -> None:
    """Replace the operators, such as `einsum`, that autocast reaches only through their parts."""
    modes: list[Any] = []
    for node in graph.nodes:
        if node.target is torch.amp._enter_autocast:
            modes.append(node.args)
        elif node.target is torch.amp._exit_autocast:
            modes.pop()
        innermost = {device: dtype if is_on else None for device, dtype, is_on, _ in modes}
        dtypes = {device: x for device, x in innermost.items() if x and device in _KEYS}
        if dtypes and _casts_inside(node, set(dtypes)):
            with under(dtypes):
                parts = flatten.definition(node)
            node.target, node.args, node.kwargs = _calling(parts), (*node.all_input_nodes,), {}


def _calling(module: GraphModule) -> Callable[..., Any]:
    def expanded(*operands: Any) -> Any:
        return module.forward(*operands)

    return expanded
