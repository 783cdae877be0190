"""Finds out whether a graph writes to tensors, and has PyTorch functionalize it only if it does."""

import itertools
import operator
import warnings
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from tessera_tvm.base.errors import ExportError
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx import autocast, flatten
from tessera_tvm.frontends.torch.fx.aliases import AliasAnalysis, written_operands
from tessera_tvm.frontends.torch.fx.programs import (
    all_nodes,
    example_of,
    kind_of,
    user_outputs,
    with_graph,
)
from tessera_tvm.frontends.torch.internals import OpOverload, example_size
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.tracing import locations, shape_rules, size_conditions
from tessera_tvm.frontends.torch.tracing.errors import as_export_error

_IN_PLACE_NAMES = "add sub mul div relu silu gelu sigmoid tanh hardtanh hardswish leaky_relu clamp"
_OUT_OF_PLACE = {getattr(aten, f"{name}_"): getattr(aten, name) for name in _IN_PLACE_NAMES.split()}
_FRESH = {*_OUT_OF_PLACE.values(), *flatten.NEVER_VIEWS}
# Functionalization inverts these views with their gradients, which sum or drop elements.
_LOSSY_VIEWS = {aten.broadcast_to, aten.expand, aten.expand_as, aten.unfold}
_SAME_ELEMENTS = {aten.alias, aten.contiguous, aten.detach, aten.detach_, aten.to}
_IDEMPOTENT = {aten.fill_, aten.zero_}


def out_of_place(node: Node) -> OpOverload | None:
    """Returns the pure form of an in-place operator, if nothing else can see its write.

    That covers `out += identity` and `ReLU(inplace=True)`, for which tracing again is too slow.
    """
    if not isinstance(node.target, OpOverload) or kind_of(node) not in _OUT_OF_PLACE:
        return None
    written: Any = node.args[0]
    dtypes = {getattr(example_of(x), "dtype", None) for x in node.all_input_nodes}
    is_fresh = kind_of(written) in _FRESH or kind_of(written) in _OUT_OF_PLACE
    if len(written.users) > 1 or len(dtypes) > 1 or not is_fresh:
        return None
    return getattr(_OUT_OF_PLACE[kind_of(node)], internals.overload_name(node.target), None)


def _needs_rewrite(node: Node) -> bool:
    if node.target is torch.ops.higher_order.wrap_with_autocast:
        return bool(node.args[2])  # the casts that it implies are not in the graph yet
    if internals.is_vmap_call(node.target):
        return True  # nor are the axes that vmap adds
    return bool(written_operands(node)) and out_of_place(node) is None


def is_pure(module: GraphModule) -> bool:
    return not any(map(_needs_rewrite, all_nodes(module)))


def _wraps_tensors(weight: object) -> bool:
    """Whether a weight is a subclass with plain tensors inside, as torchao's quantized ones are."""
    return hasattr(weight, "__tensor_flatten__")


def to_functional(aliases: AliasAnalysis, dtypes: autocast.Dtypes | None = None) -> ExportedProgram:
    """Returns a program whose writes to buffers and inputs have become extra results.

    This edits `aliases.program`, so the analysis cannot be used afterwards. `dtypes` are those of
    an autocast around a program that was traced without it. Wrapped weights are unwrapped.
    """
    is_wrapped = any(map(_wraps_tensors, aliases.original.state_dict.values()))
    if is_pure(aliases.original.graph_module) and not (dtypes or is_wrapped):
        return aliases.original
    program = aliases.program
    autocast.wrap(program.graph, dtypes or {})
    chains = [(node, aliases.chain(written)) for node, written in aliases.writes]
    autocast.expand_composites(program.graph)
    replaced: set[Node] = set()
    for node, chain in chains:
        if any(kind_of(view) in _LOSSY_VIEWS for view in chain[1:]):
            _write_by_position(program.graph, node, [x for x in chain if x not in replaced])
            replaced.add(node)
    program = with_graph(program, GraphModule(program.graph_module, program.graph))
    with (
        as_export_error("the model's writes and casts could not be rewritten"),
        warnings.catch_warnings(action="ignore", category=FutureWarning),
        shape_rules.symbolic_kernels(),
        size_conditions.keep_sizes_free(),
        torch.no_grad(),
    ):
        pure = program.run_decompositions({})
    if not dtypes and _result_dtypes(pure) != _result_dtypes(aliases.original):
        hint = "cast the operands yourself, in place of autocast"
        raise ExportError("the model's casts could not be reproduced", hints=[hint])
    return pure


def _result_dtypes(program: ExportedProgram) -> list[torch.dtype | None]:
    return [getattr(example_of(x), "dtype", None) for x in user_outputs(program)]


def _write_by_position(graph: Graph, write: Node, chain: list[Node]) -> None:
    """Makes a write go to a copy of the last view, and scatters that copy into the base tensor.

    Applying the same views to a tensor of positions says where each element goes.
    """
    (target, *others), base = written_operands(write), chain[0]
    if others or (_overlaps(example_of(target)) and kind_of(write) not in _IDEMPOTENT):
        raise _refusal(write, "writes to a view in which elements share memory")
    with graph.inserting_before(write):
        positions = graph.call_function(_positions, (base,))
        for source, view in itertools.pairwise(chain):
            if not _is_replayable(source, view):
                raise _refusal(write, f"writes through {view.target} and an unfold or expand")
            if kind_of(view) not in _SAME_ELEMENTS and not written_operands(view):
                rest = view.args[1:]
                positions = graph.call_function(view.target, (positions, *rest), view.kwargs)  # type: ignore[arg-type]
        values = graph.call_function(aten.clone.default, (target,))
    write.replace_all_uses_with(target)
    if write.args[0] is target:
        write.update_arg(0, values)
    else:
        write.replace_input_with(target, values)
    with graph.inserting_after(write):
        graph.call_function(_scatter, (base, positions, write))
    for node in graph.nodes:
        if node.op == "call_function" and not node.meta:
            node.meta = {key: x for key, x in write.meta.items() if key != "val"}


def _is_replayable(source: Node, view: Node) -> bool:
    """Whether a view takes the same elements from a tensor of any dtype and layout."""
    if view.target is operator.getitem or not isinstance(example_of(view), torch.Tensor):
        return True
    is_reshaped = torch.Tag.inplace_view in getattr(view.target, "tags", ())
    is_same_dtype = example_of(source).dtype == example_of(view).dtype
    return is_same_dtype and not is_reshaped and kind_of(view) is not aten.as_strided


def _positions(base: torch.Tensor) -> torch.Tensor:
    positions = torch.arange(base.numel(), device=base.device).view(base.shape)
    return torch.empty_like(base, dtype=torch.int64).copy_(positions)


def _scatter(base: torch.Tensor, positions: torch.Tensor, values: torch.Tensor) -> None:
    flat = base.reshape(-1).index_put((positions.reshape(-1),), values.reshape(-1))
    base.copy_(flat.view(base.shape))


torch.fx.node.has_side_effect(_scatter)


def _overlaps(view: torch.Tensor) -> bool:
    """Whether two elements may share memory. A symbolic size is taken to be more than 1."""
    sizes = (n if isinstance(n, int) else max(example_size(n), 2) for n in view.shape)
    strides = (example_size(n) for n in view.stride())
    reach = 1
    for stride, size in sorted(x for x in zip(strides, sizes, strict=True) if x[1] > 1):
        if stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def _refusal(write: Node, problem: str) -> ExportError:
    hint = "write to a clone of the view, or index the tensor itself"
    return ExportError(f"{write.target} {problem}", where=locations.of_node(write), hints=[hint])
