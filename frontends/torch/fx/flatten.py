"""Copies a program into one flat graph in which every view is an operator that is declared as one.

Some operators, such as `einsum` and `meshgrid`, return a view although their schemas do not say so.
PyTorch's functionalization would take it for a copy, and lose any write to it.
"""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import optimization_hint

from tessera_tvm.frontends.torch.exported_model import example_of
from tessera_tvm.frontends.torch.internals import OpOverload, pytree
from tessera_tvm.frontends.torch.table import aten
from tessera_tvm.frontends.torch.tensors import is_plain
from tessera_tvm.frontends.torch.tracing import size_conditions

_NO_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast
_DROPOUTS = {
    getattr(aten, f"{kind}dropout").default for kind in ("", "feature_", "alpha_", "feature_alpha_")
}
_COMPUTING = "batch_norm conv1d conv2d conv3d group_norm layer_norm linear matmul"
_RECURRENT = "gru lstm rnn_relu rnn_tanh scaled_dot_product_attention"
MAKERS = {getattr(aten, name) for name in f"{_COMPUTING} {_RECURRENT}".split()}


def _on_meta(example: Any) -> Any:
    """A tensor without data, or a number, with the sizes that the example was traced at."""
    if isinstance(example, torch.SymInt):
        return optimization_hint(example, fallback=2)
    if not isinstance(example, torch.Tensor):
        return example
    shape, strides = ([_on_meta(n) for n in x] for x in (example.shape, example.stride()))
    return torch.empty_strided(shape, strides, dtype=example.dtype, device="meta")


def run_without_data(node: Node) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    """The operands and results of one operator on meta tensors. Both are empty if it needs data."""
    operands = {x: _on_meta(example_of(x)) for x in node.all_input_nodes}
    call: Any = torch.fx.node.map_aggregate(
        map_arg((node.args, node.kwargs), operands.__getitem__),
        lambda x: torch.device("meta") if isinstance(x, torch.device) else x,
    )
    try:
        results = node.target(*call[0], **call[1])  # type: ignore[operator]
    except Exception:
        return [], []
    given, made = (filter(torch.is_tensor, pytree.tree_leaves(x)) for x in (operands, results))
    return list(given), list(made)


def gives_view(node: Node) -> bool:
    """Whether a result shares memory with an operand, which only running the operator can tell."""
    operands, results = run_without_data(node)
    return any(torch._C._is_alias_of(a, b) for a in results for b in operands)  # type: ignore[attr-defined]


def _hides_view(node: Node) -> bool:
    op = node.target
    if not isinstance(op, OpOverload) or op.overloadpacket in MAKERS or not op._can_decompose():
        return False
    return not any(x.alias_info for x in op._schema.arguments) and gives_view(node)


def definition(node: Node) -> GraphModule:
    """The graph of a composite operator's parts, from `node.all_input_nodes`."""

    def run(*values: Any) -> Any:
        given = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        if node.target in _DROPOUTS:
            return args[0]
        return node.target._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)  # type: ignore[union-attr]

    def as_views(*values: Any) -> Any:
        return pytree.tree_map_only(torch.Tensor, aten.alias.default, run(*values))

    with torch.no_grad(), size_conditions.watching():
        return make_fx(as_views, tracing_mode="fake")(*map(example_of, node.all_input_nodes))


class _Copy:
    def __init__(self) -> None:
        self.graph, self.root = Graph(), torch.nn.Module()

    def inline(self, module: GraphModule, inputs: Sequence[Any], place: Node | None = None) -> Any:
        """Copy a graph's nodes, and return its results. They take their line from `place`."""
        values = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in (x for x in module.graph.nodes if x.op in ("get_attr", "call_function")):
            values[node] = self._copy(module, node, values.__getitem__, place)
        return map_arg(module.graph.output_node().args[0], values.__getitem__)

    def _copy(
        self, module: GraphModule, node: Node, value: Callable[[Node], Any], place: Node | None
    ) -> Any:
        if node.op == "get_attr":
            return self._attribute(node, operator.attrgetter(str(node.target))(module))
        args: Any = map_arg(node.args, value)
        if node.target is _NO_GRAD:
            return self.inline(args[1], args[2:])
        if node.target is _AUTOCAST:
            mode = self.graph.call_function(torch.amp._enter_autocast, args[:4])
            results = self.inline(args[4], args[5:])
            self.graph.call_function(torch.amp._exit_autocast, (mode,))
            return results
        if node.target is operator.getitem and not isinstance(args[0], Node):
            return args[0][args[1]]
        if place is None and _hides_view(node):
            return self.inline(definition(node), [value(x) for x in node.all_input_nodes], node)
        made = self.graph.node_copy(node, value)
        made.meta = (place.meta | {"val": example_of(node)}) if place else made.meta
        return made

    def _attribute(self, node: Node, held: Any) -> Any:
        if all(user.target in (_NO_GRAD, _AUTOCAST) for user in node.users):
            return held
        name = f"{node.name}_{len(self.graph.nodes)}"
        setattr(self.root, name, held)
        made = self.graph.create_node("get_attr", name)
        made.meta = dict(node.meta)
        return made


def explicit(program: ExportedProgram) -> ExportedProgram:
    result = _Copy()
    inputs = [result.graph.node_copy(x) for x in program.graph.find_nodes(op="placeholder")]
    firsts: dict[object, Node] = {}
    spares = {}  # a buffer's other names, which are left unused, since writes go to the first
    for n, spec in enumerate(program.graph_signature.input_specs):
        tensor = program.state_dict.get(spec.target) if spec.kind == InputKind.BUFFER else None
        if is_plain(tensor) and tensor.numel():
            memory = tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
            if firsts.setdefault(memory, inputs[n]) is not inputs[n]:
                inputs[n], spares[spec.target] = firsts[memory], torch.empty_like(tensor)
    output = result.graph.output(tuple(result.inline(program.graph_module, inputs)))
    output.meta = dict(program.graph.output_node().meta)
    changed = with_graph(program, GraphModule(result.root, result.graph))
    changed._state_dict = {**program.state_dict, **spares}
    return changed


def with_graph(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """The program with another graph, which has its inputs and its first outputs."""
    changed = copy.copy(program)
    module.meta.update(program.graph_module.meta)
    changed._graph_module = module
    changed._graph_signature = signature = copy.deepcopy(program.graph_signature)
    outputs: Any = module.graph.output_node().args[0]
    del signature.output_specs[len(outputs) :]
    for spec, node in zip(signature.output_specs, outputs, strict=True):
        if isinstance(node, Node):
            spec.arg.name = node.name
    return changed
