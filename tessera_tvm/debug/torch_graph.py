"""Lists the operators of an exported PyTorch program, extracts smaller models, and saves one."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import cast

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from tessera_tvm.debug.operators import Operator, OperatorGraph
from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.exported_model import SYMBOLIC
from tessera_tvm.frontends.torch.internals import OpOverload, pytree, schema_of, set_program_fields
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.verify.model_under_test import Source
from tessera_tvm.verify.torch_arguments import copy_tensors
from tessera_tvm.verify.torch_interpreter import METADATA_CHECK, Interpreter, is_tensor

_DEFINED: list[object] = []  # PyTorch forgets a custom operator once its object is collected


def _is_operator(node: Node) -> bool:
    """Tells whether a node is an operator. Arithmetic on sizes and `getitem` do not count."""
    if node.op != "call_function" or node.target in (operator.getitem, METADATA_CHECK):
        return False
    if any(isinstance(x, torch.Tensor) for x in pytree.tree_leaves(node.meta.get("val"))):
        return True
    return any(map(is_tensor, node.all_input_nodes)) and "sym_" not in str(node.target)


def _describe(node: Node) -> Operator:
    parts = [user for user in node.users if user.target is operator.getitem]
    return Operator(
        str(node.target).removesuffix(".default"),
        locations.of_node(node),
        tuple(x.name for x in node.all_input_nodes),
        tuple(x.name for x in parts or [node] if x.meta.get("val") is not None),
    )


class TorchGraph(OperatorGraph):
    def __init__(self, program: ExportedProgram, arrays: Mapping[int, np.ndarray] | None) -> None:
        self._interpreter = Interpreter(program, arrays)
        self._all = {node.name: node for node in program.graph.nodes}
        self._variable = set(self._interpreter.user_inputs)  # these depend on the inputs
        for node in self._all.values():
            if not self._variable.isdisjoint(node.all_input_nodes):
                self._variable.add(node)
        self._nodes = [node for node in self._all.values() if _is_operator(node)]
        self.operators, self.results = list(map(_describe, self._nodes)), self._interpreter.results

    @property
    def _evaluation(self) -> tuple[dict[str, object], int]:
        values, _ = self._interpreter.evaluation
        return values, sum(node.name in values for node in self._nodes)

    def extract(self, chosen: Sequence[int]) -> Source:
        root, graph = torch.nn.Module(), Graph()
        mapped: dict[Node, Argument] = {}
        inputs: list[Node] = []

        def resolve(node: Node) -> Argument:
            if node not in mapped:
                mapped[node] = bring_in(node)
            return mapped[node]

        def bring_in(node: Node) -> Argument:
            """Turns a node outside the chosen ones into a copy, a constant or an input."""
            is_part = node.target is operator.getitem and node.args[0] in mapped
            is_size = isinstance(node.meta.get("val"), SYMBOLIC) and not _is_operator(node)
            if is_part or (is_size and node.op == "call_function"):
                return graph.node_copy(node, resolve)
            value = self.values[node.name]
            if isinstance(value, torch.nn.Module):
                root.add_module(node.name, value)
            elif not isinstance(value, torch.Tensor):
                return cast(Argument, value)
            elif node not in self._variable:
                root.register_buffer(f"{node.name}_", value.detach().clone())
                return graph.get_attr(f"{node.name}_")
            else:
                inputs.append(node)
                with graph.inserting_before(start):
                    return graph.placeholder(node.name)
            return graph.get_attr(node.name)

        start = graph.call_function(tuple)  # a marker, before which the placeholders go
        for n in chosen:
            mapped[self._nodes[n]] = graph.node_copy(self._nodes[n], resolve)
        graph.output(tuple(resolve(self._all[name]) for name in self.outputs_of(chosen)))
        graph.erase_node(start)
        shapes = (x.meta["val"].shape for x in inputs)
        dims = tuple({a: Dim.AUTO for a, n in enumerate(x) if type(n) is not int} for x in shapes)
        tensors = tuple(copy_tensors(self.values[x.name]) for x in inputs)
        return Source.of(GraphModule(root, graph).eval(), tensors, dims if any(dims) else None)


def save_standalone(program: ExportedProgram, path: Path) -> list[str]:
    """Saves a program so that it loads without the user's classes. This modifies the program.

    Returns the schemas of its custom operators, which `declare_operators` takes.
    """
    call = program.module_call_graph[0].signature
    assert call is not None
    call.out_spec = pytree.tree_structure((0,) * call.out_spec.num_leaves)
    if not pytrees.is_builtin(call.in_spec):
        flat = tuple(pytree.tree_leaves(program.example_inputs))
        call.in_spec, call.forward_arg_names = pytree.tree_structure((flat, {})), None
        set_program_fields(program, example_inputs=(flat, {}), guards_code=[])
    torch.export.save(program, path)
    graphs = (m.graph for m in program.graph_module.modules() if isinstance(m, GraphModule))
    targets = {node.target for graph in graphs for node in graph.nodes}
    custom = (op for op in targets if isinstance(op, OpOverload) and op.namespace != "aten")
    return sorted(str(schema_of(op)) for op in custom)


def define_operator(
    name: str, function: Callable[..., object], schema: str, fake: Callable[..., object] | None
) -> None:
    """Defines a custom operator from its `custom_op_parts`, unless this process has it already."""
    space, _, short = name.partition("::")
    if not hasattr(getattr(torch.ops, space), short):
        defined = torch.library.custom_op(name, function, mutates_args=(), schema=schema)
        _DEFINED.append(defined)
        if fake:
            defined.register_fake(fake)


def declare_operators(schemas: Sequence[str]) -> None:
    """Declares custom operators, so that a graph with them loads. They still cannot run."""
    for schema in schemas:
        name, bracket, rest = schema.partition("(")
        with contextlib.suppress(RuntimeError):  # the operator is defined already
            torch.library.define(name, bracket + rest)
