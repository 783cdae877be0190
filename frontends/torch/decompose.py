"""Decomposes a call that has no converter into a graph of simpler operators."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch.fx import GraphModule, Node

from tessera_tvm.base.logging import LOG
from tessera_tvm.frontends.table import Unsupported
from tessera_tvm.frontends.torch import internals
from tessera_tvm.frontends.torch.fx.functionalize import is_pure
from tessera_tvm.frontends.torch.fx.programs import apply_to_inputs
from tessera_tvm.frontends.torch.internals import OpOverload
from tessera_tvm.frontends.torch.operators import aten
from tessera_tvm.frontends.torch.table import Function, registers
from tessera_tvm.frontends.torch.tracing import size_conditions

DECOMPOSITIONS: dict[OpOverload, Callable[..., object]] = {}
ON_COMPLEX: dict[OpOverload, Callable[..., object]] = {}  # only for calls with complex tensors
# For the operators of other libraries, which exist only once the user has imported those.
BY_NAME: dict[str, Callable[..., object]] = {}


def decomposes(*operators: object) -> Callable[[Function], Function]:
    """Registers PyTorch code that computes operators, where PyTorch has none that suits us."""
    return registers(DECOMPOSITIONS, lambda function: function, operators)


def involves_complex(node: Node) -> bool:
    examples = [x.meta.get("val") for x in (node, *node.all_input_nodes)]
    return any(
        torch.is_tensor(x) and x.is_complex() for x in internals.pytree.tree_leaves(examples)
    )


def _candidates(op: OpOverload, is_complex: bool) -> Iterator[Callable[..., object]]:
    """Yields an operator's decompositions, the preferred one first."""
    if is_complex and op in ON_COMPLEX:
        yield ON_COMPLEX[op]
    if op.name() in BY_NAME:
        yield BY_NAME[op.name()]
    if op in DECOMPOSITIONS:
        yield DECOMPOSITIONS[op]
    if internals.is_composite(op):  # this is what eager PyTorch itself runs
        yield op.decompose
    if op in internals.decomposition_table:
        yield internals.decomposition_table[op]


def pure_graph(run: Callable[..., object], examples: Sequence[object]) -> GraphModule:
    """Traces a function to a graph that has no in-place operators."""
    with torch.no_grad(), size_conditions.keep_sizes_free():
        module = internals.trace_fake(run, *examples)
        if not is_pure(module):
            module = internals.trace_fake(internals.functionalized(module), *examples)
    module.graph.eliminate_dead_code(
        lambda node: node.is_impure() or node.target is aten._linalg_check_errors.default
    )
    return module


def try_pure_graph(run: Callable[..., object], examples: Sequence[object]) -> GraphModule | None:
    """Returns the `pure_graph` of a decomposition, or None if PyTorch cannot trace one.

    One that would fix a symbolic size is refused, or the model would serve only that size.
    """
    try:
        module = pure_graph(run, examples)
    except size_conditions.SizeFixed:
        raise Unsupported("with a symbolic size that its decomposition would fix") from None
    except Exception:
        # A decomposition can fail in any way on arguments or symbolic sizes that it does not
        # handle. The next is tried, and after the last the operator is reported as unsupported.
        LOG.debug("a decomposition could not be traced", exc_info=True)
        return None
    return module if is_pure(module) else None


def _apply(decomposition: Callable[..., object], node: Node) -> Callable[..., object]:
    def run(*values: object) -> object:
        result = apply_to_inputs(decomposition, node, *values)
        if result is NotImplemented:
            raise NotImplementedError
        return tuple(result) if isinstance(result, tuple) else result  # not a named tuple

    return run


def decomposed(op: OpOverload, node: Node) -> GraphModule | None:
    """Returns a graph that computes `node` from `node.all_input_nodes` without `op`, or None."""
    examples = [x.meta["val"] for x in node.all_input_nodes]
    is_complex, refusal = involves_complex(node), None
    for candidate in _candidates(op, is_complex):
        try:
            module = try_pure_graph(_apply(candidate, node), examples)
        except Unsupported as error:
            module, refusal = None, error
        if module is not None and not any(
            inner.target is op and involves_complex(inner) == is_complex
            for inner in module.graph.nodes
        ):
            return module
    if refusal:
        raise refusal
    return None
