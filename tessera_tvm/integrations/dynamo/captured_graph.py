"""Reads what Dynamo knows about a graph and its arguments, which are identified by position."""

import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch.fx import GraphModule, Node

from tessera_tvm.base.errors import Location
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx.programs import outputs_of
from tessera_tvm.frontends.torch.internals import sympy_expr
from tessera_tvm.frontends.torch.tracing import locations

# The arguments of one call: tensors, and ints where `CapturedGraph` lists a size or an integer.
Args = Sequence[Any]

_ROOT = re.compile(r"^[LG]\['[^']*'\]")
_STEP = re.compile(r"\w+")


def example(node: object) -> Any:
    """Returns the fake value that a node had in Dynamo's trace, or a constant itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def module_path(node: Node) -> str:
    """Converts Dynamo's Python expression for a node's module to its `named_modules` path."""
    texts = [text for text, _ in (node.meta.get("nn_module_stack") or {}).values()]
    steps = _STEP.findall(_ROOT.sub("", texts[-1].replace("getattr(", ""))) if texts else []
    return ".".join(step for step in steps if step not in internals.MODULE_TABLES)


def location_of(node: Node) -> Location:
    found = locations.of_node(node)
    return Location(found.file, found.line, module_path(node), node.name)


def _is_float(node: Node) -> bool:
    """Whether an argument is a Python float that may vary, which Dynamo passes as a 0-d tensor."""
    argument = node.meta.get("grapharg")
    return argument is not None and argument.pass_arg_as_tensor and not argument.is_tensor


def _is_weight(node: Node, value: torch.Tensor) -> bool:
    """Whether an argument is a module's tensor that is worth folding into the compiled code."""
    is_held = internals.is_static_input(node) or isinstance(value, torch.nn.Parameter)
    is_fixed = all(isinstance(size, int) for size in example(node).shape)
    # Folding gains nothing for a table of which a call only looks up some rows.
    is_table = all(user.target is torch.nn.functional.embedding for user in node.users)
    return is_held and is_fixed and not is_table


class CapturedGraph:
    def __init__(self, module: GraphModule, values: Args) -> None:
        self.module = module
        self.is_whole = internals.is_fullgraph()  # whether this is the model's only graph
        self.nodes: list[Node] = list(module.graph.find_nodes(op="placeholder"))
        self.results: Sequence[Any] = outputs_of(module)
        # The positions of each kind of argument.
        self.floats = [n for n, node in enumerate(self.nodes) if _is_float(node)]
        self.tensors = [
            n for n, x in enumerate(values) if isinstance(x, torch.Tensor) and n not in self.floats
        ]
        self.weights = [n for n in self.tensors if _is_weight(self.nodes[n], values[n])]
        self.needing_grad = [n for n in self.tensors if values[n].requires_grad]

        # `axes` has each tensor's dynamic axes. `sizes` has the int arguments that equal one of
        # those sizes, each with its tensor and axis. `integers` has the other dynamic ints.
        self.axes: dict[int, list[int]] = {n: [] for n in self.tensors}
        sizes: dict[sympy.Expr, tuple[int, int]] = {}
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

        switches = module.graph.find_nodes(op="call_function", target=internals.set_grad_enabled)
        self.grad_modes = [bool(node.args[0]) for node in switches]  # the last one stays in force
        calls = (x for x in reversed(module.graph.nodes) if x.op.startswith("call"))
        lines = (at for at in map(location_of, calls) if at.line)
        self.location = next(lines, Location(module="the graph"))

    def name(self, index: int) -> str:
        """Names an argument for a message, without the prefixes that Dynamo adds."""
        name = re.sub(r"^[lg]_|_(modules|parameters|buffers)(?=_)", "", self.nodes[index].name)
        return name.rstrip("_")

    def dynamic_values(self, args: Args) -> list[object]:
        """Returns a call's values for the shapes and integers that Dynamo lets vary."""
        shapes = [args[n].shape for n, axes in self.axes.items() if axes]
        return [*shapes, *(args[n] for n in self.integers)]
