"""Runs an exported PyTorch program one node at a time, and keeps every intermediate value."""

import operator
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.node import Argument, Node, map_aggregate, map_arg

from tessera_tvm.base.tensors import to_numpy, to_torch
from tessera_tvm.frontends.torch.exported_model import SYMBOLIC
from tessera_tvm.frontends.torch.internals import OpOverload, pytree, schema_of
from tessera_tvm.verify.references import OPERAND_ERRORS
from tessera_tvm.verify.torch_arguments import copy_tensors

METADATA_CHECK = torch.ops.aten._assert_tensor_metadata.default


def is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("val"), torch.Tensor)


class Interpreter:
    """Runs a program on `arrays`, its flat inputs by index, or else on its own examples."""

    def __init__(self, program: ExportedProgram, arrays: Mapping[int, np.ndarray] | None) -> None:
        self._module, signature = program.graph_module, program.graph_signature
        graph, weights = self._module.graph, {**program.state_dict, **program.constants}
        if arrays is None:
            given = pytree.tree_leaves(program.example_inputs)
        else:
            given = [to_torch(x.copy()) for _, x in sorted(arrays.items())]
        self._placeholders: dict[Node, object] = {}
        self.user_inputs: list[Node] = []
        placeholders = graph.find_nodes(op="placeholder")
        for node, spec in zip(placeholders, signature.input_specs, strict=True):
            if spec.kind != InputKind.USER_INPUT:
                self._placeholders[node] = weights.get(spec.target or "")
                continue
            value = node.meta.get("val")  # a constant argument is not among the flat inputs
            if arrays is None or is_tensor(node):
                value = given.pop(0)
            elif isinstance(value, torch.SymInt):
                value = int(given.pop(0))
            self._placeholders[node] = value
            self.user_inputs.append(node)
        results = zip(graph.output_node().args[0], signature.output_specs, strict=True)
        self.results = [
            node.name
            for node, spec in results
            if spec.kind == OutputKind.USER_OUTPUT
            and isinstance(node, Node)
            and isinstance(node.meta.get("val"), (torch.Tensor, *SYMBOLIC))
        ]

    def _run(self, adapt: Callable[..., Any], each: Callable[[str, object], None]) -> None:
        """Passes each input, weight and constant through `adapt`, and each result to `each`."""
        values: dict[Node, Argument] = {}
        with torch.no_grad():
            for node in self._module.graph.nodes:
                if node.op == "placeholder":
                    values[node] = adapt(self._placeholders[node])
                elif node.op == "get_attr":
                    values[node] = adapt(operator.attrgetter(node.target)(self._module))
                elif node.op == "call_function" and node.target is not METADATA_CHECK:
                    adapted = map_aggregate((node.args, node.kwargs), adapt)
                    args, kwargs = map_arg(adapted, values.__getitem__)
                    values[node] = node.target(*args, **kwargs)
                if node in values:
                    each(node.name, values[node])

    @cached_property
    def evaluation(self) -> tuple[dict[str, object], bool]:
        """The nodes' values by name, and whether PyTorch stopped at operands that it refuses."""
        targets = (node.target for node in self._module.graph.nodes)
        mutates = any(isinstance(x, OpOverload) and schema_of(x).is_mutable for x in targets)
        snapshot: Callable[[object], object] = copy_tensors if mutates else lambda value: value
        values: dict[str, object] = {}
        try:
            self._run(snapshot, lambda name, value: values.update({name: snapshot(value)}))
        except OPERAND_ERRORS:
            return values, True
        return values, False

    def in_float64(self) -> list[np.ndarray]:
        """Returns the program's results, computed with every float widened."""

        def widen(value: object) -> object:
            if isinstance(value, torch.Tensor):
                dtype = torch.float64 if value.is_floating_point() else value.dtype
                return value.detach().to(dtype, copy=True)
            is_float = isinstance(value, torch.dtype) and value.is_floating_point
            return torch.float64 if is_float else value

        values: dict[str, object] = {}
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            self._run(widen, values.__setitem__)
        finally:
            torch.set_default_dtype(default)
        return [to_numpy(values[name]) for name in self.results]
