"""The operators of an exported PyTorch program."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Graph, GraphModule, Node, map_arg

from tessera_tvm.base.tensors import to_numpy, to_torch
from tessera_tvm.debug.operators import Operator, OperatorGraph, Piece
from tessera_tvm.frontends.torch import pytrees
from tessera_tvm.frontends.torch.exported_model import SYMBOLIC
from tessera_tvm.frontends.torch.internals import OpOverload, pytree, schema_of, set_program_fields
from tessera_tvm.frontends.torch.tracing import locations
from tessera_tvm.verify.torch_arguments import copy_tensors

_METADATA_CHECK = torch.ops.aten._assert_tensor_metadata.default


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


def _is_operator(node: Node) -> bool:
    """Arithmetic on sizes, and picking one of several results, belong to the operators around."""
    if node.op != "call_function" or node.target in (operator.getitem, _METADATA_CHECK):
        return False
    gives_tensors = any(
        isinstance(x, torch.Tensor) for x in pytree.tree_leaves(node.meta.get("val"))
    )
    return gives_tensors or (
        any(map(_is_tensor, node.all_input_nodes)) and "sym_" not in str(node.target)
    )


def _placeholder_values(program: Any, inputs: Sequence[Any] | None) -> Iterator[Any]:
    weights = {**program.state_dict, **program.constants}
    given = iter(pytree.tree_leaves(program.example_inputs) if inputs is None else inputs)
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        example = node.meta.get("val")
        if spec.kind != InputKind.USER_INPUT:
            yield weights.get(spec.target)
        elif inputs is None or _is_tensor(node):
            yield next(given)
        else:
            yield int(next(given)) if isinstance(example, torch.SymInt) else example


class TorchGraph(OperatorGraph):
    """`inputs` are the caller's flat ones, constants aside. By default, the program's examples."""

    def __init__(self, program: Any, inputs: Sequence[Any] | None = None) -> None:
        self._module, signature = program.graph_module, program.graph_signature
        self._all = {node.name: node for node in self._module.graph.nodes}
        placeholders = self._module.graph.find_nodes(op="placeholder")
        self._given = dict(zip(placeholders, _placeholder_values(program, inputs), strict=True))
        kinds = zip(placeholders, signature.input_specs, strict=True)
        self._variable = {node for node, spec in kinds if spec.kind == InputKind.USER_INPUT}
        for node in self._all.values():
            if not self._variable.isdisjoint(node.all_input_nodes):
                self._variable.add(node)
        self._nodes = [node for node in self._all.values() if _is_operator(node)]
        self.operators = [self._describe(node) for node in self._nodes]
        results = zip(self._module.graph.output_node().args[0], signature.output_specs, strict=True)
        self.results = [
            node.name
            for node, spec in results
            if spec.kind == OutputKind.USER_OUTPUT
            and isinstance(node, Node)
            and isinstance(node.meta.get("val"), (torch.Tensor, *SYMBOLIC))
        ]

    @staticmethod
    def of_arrays(
        program: torch.export.ExportedProgram, arrays: Mapping[int, np.ndarray]
    ) -> TorchGraph:
        return TorchGraph(program, [to_torch(x.copy()) for _, x in sorted(arrays.items())])

    def _describe(self, node: Node) -> Operator:
        parts = [user for user in node.users if user.target is operator.getitem]
        return Operator(
            str(node.target).removesuffix(".default"),
            locations.of_node(node),
            tuple(x.name for x in node.all_input_nodes),
            tuple(x.name for x in parts or [node] if x.meta.get("val") is not None),
        )

    def _run(self, adapt: Callable[[Any], Any], each: Callable[[Node, Any], None]) -> None:
        values: dict[Node, Any] = {}
        with torch.no_grad():
            for node in self._all.values():
                if node.op == "placeholder":
                    values[node] = adapt(self._given[node])
                elif node.op == "get_attr":
                    values[node] = adapt(operator.attrgetter(node.target)(self._module))
                elif node.op == "call_function" and node.target is not _METADATA_CHECK:
                    fixed = torch.fx.node.map_aggregate((node.args, node.kwargs), adapt)
                    args, kwargs = map_arg(fixed, values.__getitem__)
                    values[node] = node.target(*args, **kwargs)
                if node in values:
                    each(node, values[node])

    def _evaluate(self) -> tuple[dict[str, Any], int]:
        schemas = (schema_of(x.target) for x in self._nodes if isinstance(x.target, OpOverload))
        keep = copy_tensors if any(s.is_mutable for s in schemas) else lambda value: value
        values: dict[str, Any] = {}
        try:
            self._run(keep, lambda node, value: values.update({node.name: keep(value)}))
        except Exception:  # PyTorch refuses these inputs too
            return values, sum(node.name in values for node in self._nodes)
        return values, len(self._nodes)

    def in_float64(self) -> list[np.ndarray]:
        def widen(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                return value.detach().to(widen(value.dtype), copy=True)
            is_float = isinstance(value, torch.dtype) and value.is_floating_point
            return torch.float64 if is_float else value

        values, default = {}, torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            self._run(widen, lambda node, value: values.update({node.name: value}))
        finally:
            torch.set_default_dtype(default)
        return [to_numpy(values[name]) for name in self.results]

    def as_array(self, value: Any) -> np.ndarray | None:
        return to_numpy(value) if isinstance(value, torch.Tensor) else None

    def extract(self, chosen: Sequence[int]) -> Piece:
        root, graph = torch.nn.Module(), Graph()
        mapped: dict[Node, Any] = {}
        inputs: list[Node] = []

        def resolve(node: Node) -> Any:
            if node not in mapped:
                mapped[node] = bring_in(node)
            return mapped[node]

        def bring_in(node: Node) -> Any:
            is_part = node.target is operator.getitem and node.args[0] in mapped
            is_size = isinstance(node.meta.get("val"), SYMBOLIC) and not _is_operator(node)
            if is_part or (is_size and node.op == "call_function"):
                return graph.node_copy(node, resolve)
            value = self.values[node.name]
            if isinstance(value, torch.nn.Module):
                root.add_module(node.name, value)
            elif not isinstance(value, torch.Tensor):
                return value
            elif node not in self._variable:
                root.register_buffer(f"{node.name}_", value.detach().clone())
                return graph.get_attr(f"{node.name}_")
            else:
                inputs.append(node)
                with graph.inserting_before(start):
                    return graph.placeholder(node.name)
            return graph.get_attr(node.name)

        start = graph.call_function(tuple)
        for n in chosen:
            mapped[self._nodes[n]] = graph.node_copy(self._nodes[n], resolve)
        graph.output(tuple(resolve(self._all[name]) for name in self.outputs_of(chosen)))
        graph.erase_node(start)
        dims = tuple(
            {
                a: torch.export.Dim.AUTO
                for a, n in enumerate(x.meta["val"].shape)
                if type(n) is not int
            }
            for x in inputs
        )
        tensors = tuple(copy_tensors(self.values[x.name]) for x in inputs)
        return Piece(GraphModule(root, graph).eval(), tensors, dims if any(dims) else None)


def save_alone(program: Any, path: Path) -> list[str]:
    """Save a program so that it loads without the user's classes; this changes it.

    Returns the schemas of its custom operators, which `define_operators` takes.
    """
    call = program.module_call_graph[0].signature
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


def define_operators(schemas: Sequence[str]) -> None:
    """Declare those that nothing defines, so that a graph with them loads. They cannot run."""
    for schema in schemas:
        name, bracket, rest = schema.partition("(")
        with contextlib.suppress(RuntimeError):  # it exists
            torch.library.define(name, bracket + rest)
