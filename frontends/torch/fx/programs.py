"""Reads the parts of an `ExportedProgram` and of its FX nodes."""

import copy
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node, map_arg
from torch.fx.node import Argument

from tessera_tvm.frontends.torch.internals import ShapeEnv, set_program_fields, shape_env_of


def example_of(value: object) -> Any:
    """Returns the fake tensor or symbolic number that a node had in tracing, or a constant."""
    return value.meta.get("val") if isinstance(value, Node) else value


def kind_of(node: Node) -> object:
    """Returns a node's operator without its overload: `aten.add` for `aten.add.Tensor`."""
    return getattr(node.target, "overloadpacket", node.target)


def all_nodes(module: GraphModule) -> Iterator[Node]:
    """Yields the nodes of a graph, and those of the branch and loop bodies within it."""
    graphs = (x.graph for x in module.modules() if isinstance(x, GraphModule))
    return (node for graph in graphs for node in graph.nodes)


def map_nodes(nested: Argument, values: Mapping[Node, object]) -> Any:
    """Replaces each node in nested tuples, lists and dicts with its value."""
    return map_arg(nested, values.__getitem__)  # type: ignore[arg-type]


def apply_to_inputs(function: Callable[..., object], node: Node, *values: object) -> object:
    """Calls `function` with a node's arguments, in which `values` replace `all_input_nodes`."""
    given = dict(zip(node.all_input_nodes, values, strict=True))
    return function(*map_nodes(node.args, given), **map_nodes(node.kwargs, given))


def attribute_of(module: GraphModule, node: Node) -> Any:
    """Returns the tensor or the body that a `get_attr` node stands for."""
    return operator.attrgetter(str(node.target))(module)


def outputs_of(module: GraphModule) -> Sequence[Argument]:
    return module.graph.output_node().args[0]  # type: ignore[return-value]


def user_inputs(program: ExportedProgram) -> list[Node]:
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(program.graph_signature.input_specs, nodes, strict=True)
    return [node for spec, node in pairs if spec.kind == InputKind.USER_INPUT]


def user_outputs(program: ExportedProgram) -> list[Argument]:
    pairs = zip(program.graph_signature.output_specs, outputs_of(program.graph_module), strict=True)
    return [node for spec, node in pairs if spec.kind == OutputKind.USER_OUTPUT]


def weights_of(program: ExportedProgram) -> dict[Node, Any]:
    """Returns the parameter, buffer or constant behind each placeholder that is not an argument."""
    tensors = {**program.state_dict, **program.constants}
    nodes = program.graph.find_nodes(op="placeholder")
    pairs = zip(program.graph_signature.input_specs, nodes, strict=True)
    return {x: tensors.get(spec.target) for spec, x in pairs if spec.kind != InputKind.USER_INPUT}


def environment_of(program: ExportedProgram) -> ShapeEnv | None:
    """Returns a program's shape environment, or None if it has no symbolic input."""
    sizes = (n for x in map(example_of, user_inputs(program)) for n in getattr(x, "shape", (x,)))
    return next((shape_env_of(n) for n in sizes if isinstance(n, torch.SymInt)), None)


def with_graph(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """Copies a program with another graph, which has its inputs and a prefix of its outputs."""
    changed, signature = copy.copy(program), copy.deepcopy(program.graph_signature)
    module.meta.update(program.graph_module.meta)
    set_program_fields(changed, graph_module=module, graph_signature=signature)
    del signature.output_specs[len(outputs_of(module)) :]
    update_output_names(changed)
    return changed


def update_output_names(program: ExportedProgram) -> None:
    """Makes a program's signature name the nodes that its edited graph returns."""
    specs = program.graph_signature.output_specs
    for spec, node in zip(specs, outputs_of(program.graph_module), strict=True):
        if isinstance(node, Node):
            spec.arg.name = node.name
