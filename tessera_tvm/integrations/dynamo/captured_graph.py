"""What Dynamo says about a graph. Arguments are known by their positions."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch.fx import GraphModule, Node

from tessera_tvm.base.errors import Location
from tessera_tvm.frontends.torch.internals import sympy_expr
from tessera_tvm.frontends.torch.tracing import locations

_ROOT = re.compile(r"^[LG]\['[^']*'\]")
_STEP = re.compile(r"\w+")


def example(node: Any) -> Any:
    """A node's value in Dynamo's trace, which has no data."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def module_path(node: Node) -> str:
    """The path that `named_modules` gives, from Dynamo's Python expression for the module."""
    texts = [text for text, _ in (node.meta.get("nn_module_stack") or {}).values()]
    steps = _STEP.findall(_ROOT.sub("", texts[-1].replace("getattr(", ""))) if texts else []
    return ".".join(step for step in steps if step != "_modules")


def place(node: Node) -> Location:
    found = locations.of_node(node)
    return Location(found.file, found.line, module_path(node), node.name)


def _is_float(node: Node) -> bool:
    """Dynamo passes a Python float that may vary as a 0-d tensor."""
    argument = node.meta.get("grapharg")
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


def _is_weight(node: Node, value: torch.Tensor) -> bool:
    """Dynamo marks the tensors that a module holds."""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    is_fixed = all(isinstance(size, int) for size in example(node).shape)
    return (
        is_fixed and bool(marked or isinstance(value, torch.nn.Parameter)) and not _is_table(node)
    )


def _is_table(node: Node) -> bool:
    """Folding gains nothing for a table of which a call only looks up some rows."""
    return all(user.target is torch.nn.functional.embedding for user in node.users)


def _is_fullgraph() -> bool:
    """Whether Dynamo is tracing under `fullgraph=True`, so that the model has no other graph."""
    return bool(getattr(getattr(symbolic_convert.tls, "current_tx", None), "one_graph", False))


class Captured:
    def __init__(self, module: GraphModule, values: Sequence[Any]) -> None:
        self.module = module
        self.is_whole = _is_fullgraph()
        self.nodes: list[Node] = list(module.graph.find_nodes(op="placeholder"))
        self.results: list[Any] = list(module.graph.output_node().args[0])  # type: ignore[arg-type]
        self.floats = [n for n, node in enumerate(self.nodes) if _is_float(node)]
        self.tensors = [
            n for n, x in enumerate(values) if isinstance(x, torch.Tensor) and n not in self.floats
        ]
        self.weights = [n for n in self.tensors if _is_weight(self.nodes[n], values[n])]
        self.learned = [n for n in self.tensors if values[n].requires_grad]

        # The axes of each tensor that may vary, and an axis that each integer is the size of.
        self.axes: dict[int, list[int]] = {n: [] for n in self.tensors}
        sizes: dict[Any, tuple[int, int]] = {}
        for n in self.tensors:
            for axis, size in enumerate(example(self.nodes[n]).shape):
                if sympy_expr(size).free_symbols:
                    self.axes[n].append(axis)
                    sizes.setdefault(sympy_expr(size), (n, axis))
        numbers = {
            n: sympy_expr(example(node))
            for n, node in enumerate(self.nodes)
            if isinstance(example(node), torch.SymInt) and node.users
        }
        self.sizes = {n: sizes[number] for n, number in numbers.items() if number in sizes}
        self.integers = [n for n in numbers if n not in self.sizes]

        switches = module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)
        self.grad_modes = [bool(node.args[0]) for node in switches]  # the last outlives the graph
        places = (place(node) for node in reversed(module.graph.nodes) if node.op[:4] == "call")
        self.place = next((found for found in places if found.line), Location(module="the graph"))

    def name(self, index: int) -> str:
        """An argument as the user might know it."""
        name = re.sub(r"^[lg]_|_(modules|parameters|buffers)(?=_)", "", self.nodes[index].name)
        return name.rstrip("_")

    def extents(self, args: Sequence[Any]) -> list[Any]:
        """The sizes and integers of a call that Dynamo lets vary."""
        shapes = [args[n].shape for n, axes in self.axes.items() if axes]
        return [*shapes, *(args[n] for n in self.integers)]
