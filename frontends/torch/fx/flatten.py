"""Copies a program into one flat graph, in which every view is declared as a view by its schema.

Some operators, such as `einsum` and `meshgrid`, return a view although their schemas do not say so.
PyTorch's functionalization would take the view for a copy, and lose any write to it.
"""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import Argument

from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx.programs import (
    apply_to_inputs,
    attribute_of,
    example_of,
    map_nodes,
    outputs_of,
    with_graph,
)
from tessera_tvm.frontends.torch.internals import OpOverload, example_size, pytree
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.tensors import is_plain, memory_key
from tessera_tvm.frontends.torch.tracing import size_conditions

_NO_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_DROPOUTS = {
    getattr(aten, f"{kind}dropout").default for kind in ("", "feature_", "alpha_", "feature_alpha_")
}
# These composite operators always return new memory.
NEVER_VIEWS = {
    *(aten.batch_norm, aten.conv1d, aten.conv2d, aten.conv3d, aten.group_norm, aten.layer_norm),
    *(aten.linear, aten.matmul, aten.scaled_dot_product_attention),
    *(aten.gru, aten.lstm, aten.rnn_relu, aten.rnn_tanh),
}


def _on_meta(example: object) -> object:
    """Converts a fake tensor to a meta tensor, and a size to an int, at the traced sizes."""
    if not isinstance(example, torch.Tensor):
        return example_size(example) if isinstance(example, torch.SymInt) else example
    shape, strides = ([example_size(n) for n in x] for x in (example.shape, example.stride()))
    return torch.empty_strided(shape, strides, dtype=example.dtype, device="meta")


def run_without_data(node: Node) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """Runs a node on meta tensors, and returns its operands and results, or none if it cannot."""
    operands = {x: _on_meta(example_of(x)) for x in node.all_input_nodes}
    call: Any = torch.fx.node.map_aggregate(
        map_nodes((node.args, node.kwargs), operands),
        lambda x: torch.device("meta") if isinstance(x, torch.device) else x,
    )
    try:
        results = node.target(*call[0], **call[1])  # type: ignore[operator]
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError):
        # The operator needs data, or refuses the made-up value of a size that depends on data.
        return [], []
    given, made = (filter(torch.is_tensor, pytree.tree_leaves(x)) for x in (operands, results))
    return list(given), list(made)


def gives_view(node: Node) -> bool:
    """Whether a result shares memory with an operand, which only running the operator can tell."""
    operands, results = run_without_data(node)
    return any(internals.is_alias_of(a, b) for a in results for b in operands)


def _hides_view(node: Node) -> bool:
    op = node.target
    if (
        not isinstance(op, OpOverload)
        or op.overloadpacket in NEVER_VIEWS
        or not internals.is_composite(op)
    ):
        return False
    return not any(x.alias_info for x in internals.schema_of(op).arguments) and gives_view(node)


def composite_graph(node: Node) -> GraphModule:
    """Traces the parts of a composite operator, as a function of `node.all_input_nodes`."""
    op: Any = node.target
    kernel = (lambda x, *_, **__: x) if op in _DROPOUTS else internals.composite_kernel(op)

    def as_views(*values: object) -> object:
        results = apply_to_inputs(kernel, node, *values)
        return pytree.tree_map_only(torch.Tensor, aten.alias.default, results)

    with torch.no_grad(), size_conditions.watch_sizes():
        return internals.trace_fake(as_views, *map(example_of, node.all_input_nodes))


class _Inliner:
    def __init__(self) -> None:
        self.graph, self.root = Graph(), torch.nn.Module()

    def inline(
        self, module: GraphModule, inputs: Sequence[Argument], origin: Node | None = None
    ) -> Sequence[Argument]:
        """Copies a graph's nodes and returns its results.

        The copies take their line from `origin`.
        """
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in (x for x in module.graph.nodes if x.op in ("get_attr", "call_function")):
            values[node] = self._copy(module, node, values, origin)
        return map_nodes(outputs_of(module), values)

    def _copy(
        self, module: GraphModule, node: Node, values: dict[Node, Argument], origin: Node | None
    ) -> Argument:
        if node.op == "get_attr":
            return self._attribute(node, attribute_of(module, node))
        args = map_nodes(node.args, values)
        if node.target is _NO_GRAD:
            return self.inline(args[1], args[2:])
        if node.target is _AUTOCAST:
            mode = self.graph.call_function(internals.enter_autocast, args[:4])
            results = self.inline(args[4], args[5:])
            self.graph.call_function(internals.exit_autocast, (mode,))
            return results
        if node.target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        if node.target is aten.unbind.int:  # functionalizing a write through it would fix sizes
            return self._selections(node, *args)
        if origin is None and _hides_view(node):
            return self.inline(composite_graph(node), map_nodes(node.all_input_nodes, values), node)
        made = self.graph.node_copy(node, values.__getitem__)
        made.meta = (origin.meta | {"val": example_of(node)}) if origin else made.meta
        return made

    def _selections(self, unbind: Node, source: Node, axis: int = 0) -> list[Node]:
        parts = []
        for number, example in enumerate(example_of(unbind)):
            parts.append(self.graph.call_function(aten.select.int, (source, axis, number)))
            parts[-1].meta = unbind.meta | {"val": example}
        return parts

    def _attribute(self, node: Node, held: GraphModule | torch.Tensor) -> Any:
        if all(user.target in (_NO_GRAD, _AUTOCAST) for user in node.users):
            return held
        name = f"{node.name}_{len(self.graph.nodes)}"
        setattr(self.root, name, held)
        made = self.graph.create_node("get_attr", name)
        made.meta = dict(node.meta)
        return made


def flattened(program: ExportedProgram) -> ExportedProgram:
    """Returns the flat copy of a program, in which a buffer with several names is one input."""
    result = _Inliner()
    inputs = [result.graph.node_copy(x) for x in program.graph.find_nodes(op="placeholder")]
    firsts: dict[object, Node] = {}
    spares = {}  # a buffer's other names, which are left unused, since writes go to the first
    for n, spec in enumerate(program.graph_signature.input_specs):
        tensor = program.state_dict.get(spec.target) if spec.kind == InputKind.BUFFER else None
        if is_plain(tensor) and tensor.numel():
            first = firsts.setdefault(memory_key(tensor), inputs[n])
            if first is not inputs[n]:
                inputs[n], spares[spec.target] = first, torch.empty_like(tensor)
    output = result.graph.output(tuple(result.inline(program.graph_module, inputs)))
    output.meta = dict(program.graph.output_node().meta)
    changed = with_graph(program, GraphModule(result.root, result.graph))
    internals.set_program_fields(changed, state_dict={**program.state_dict, **spares})
    return changed
